"""What trials and hangs record reaches every format, and is judged across shards."""

import dataclasses
import tomllib
from pathlib import Path

import pytest

from leakguard._exempt.file import Exemptions
from leakguard._frontends.cli import main
from leakguard._model import KINDS, Frame, Hang, Leak, Record, Rules
from leakguard._model import TestFile as File
from leakguard._report import json, terminal

TESTS = ("a/test_a.py::test_send", "b/test_b.py::test_send")
RUN = Record(
    kinds=frozenset(KINDS),
    files={test.partition("::")[0]: File("whole", {test: "passed"}) for test in TESTS},
    searched=frozenset("."),
    trials={"cancellation": 4, "growth": 1},
    sources={"shop/upload.py:13": "await storage.put(blob)"},
)
TAKEN = Frame("shop.upload.send", "shop/upload.py", 12)
BLAME = {"test": TESTS[0], "test_file": "a/test_a.py", "origin": TAKEN}
CANCELLATION = Leak(
    kind="cancellation",
    function="shop.upload.send",
    cancelled_at=Frame("shop.upload.send", "shop/upload.py", 13),
    left="the task shop.upload.beat, started at shop/upload.py:12",
    replay="pytest a/test_a.py::test_send --leakguard-cancel",
    **BLAME,
)
GROWTH = Leak(
    kind="growth", function="shop.listeners", held_by="shop.listeners", left="1 Request in each round", **BLAME
)
WAITS = "leakguard: deadlock\n  Bank.save waits at bank.py:11\n::error::forged\n```\n<img src=x>"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)


@pytest.fixture
def report(capsys):
    """Stores each record as a shard, and returns the lines of `leakguard report` and its annotations."""

    def run(*records, flags=()):
        for number, record in enumerate(records):
            Path(f"{number}.json").write_text(json.dumps(record))
        main(["report", *flags, *(f"{number}.json" for number in range(len(records)))])
        lines = capsys.readouterr().out.splitlines()
        return [line for line in lines if line[:2] != "::"], [line for line in lines if line[:2] == "::"]

    return run


def test_a_cancellation_is_told_in_four_steps(report):
    lines, (annotation,) = report(RUN._replace(leaks=(CANCELLATION,)))
    assert lines[1:7] == [
        "  cancelled at  shop/upload.py:13 in shop.upload.send",
        "                  await storage.put(blob)",
        "  left behind   the task shop.upload.beat, started at shop/upload.py:12",
        "  blamed on     a/test_a.py::test_send",
        "  next step     give it back in a finally, or start it in a TaskGroup",
        "  replay        pytest a/test_a.py::test_send --leakguard-cancel",
    ]
    assert annotation.startswith("::error file=shop/upload.py,line=12,")


@pytest.mark.parametrize("leak", [dataclasses.replace(CANCELLATION, left="a permit"), GROWTH], ids=lambda x: x.kind)
def test_every_format_has_a_trials_facts(report, leak):
    record = RUN._replace(leaks=(leak,))
    (text, annotations), (markdown, _) = report(record), report(record, flags=["--format=markdown"])
    for lines in (text, annotations, markdown, [terminal.error_text([leak], {})]):
        wanted = filter(None, ["shop/upload.py:12", leak.left, leak.held_by, leak.replay])
        assert [words for words in wanted if words not in "\n".join(lines)] == []


def test_the_summary_counts_trials_and_what_was_not_tried(report):
    lines, _ = report(*(RUN._replace(untried={"it runs under trio": (test,)}) for test in TESTS))
    assert lines == [
        "leakguard: ran 8 cancellation trials and 2 growth trials",
        "leakguard: 2 tests not tried: it runs under trio",
        *(f"  {test}" for test in TESTS),
        "leakguard: no leaks (2 tests not tried)",
    ]


@pytest.mark.parametrize("leak", [CANCELLATION, GROWTH], ids=lambda leak: leak.kind)
def test_shards_that_blame_different_tests_for_one_fault_count_it_once(report, leak):
    shards = [RUN._replace(leaks=(dataclasses.replace(leak, test=test),)) for test in TESTS]
    assert report(*shards)[0][-1] == "leakguard: 1 leak"


@pytest.mark.parametrize(
    "leak",
    [CANCELLATION, GROWTH, *(Leak(kind=kind, function="shop.upload.send", **BLAME) for kind in ("lock", "file"))],
    ids=lambda leak: leak.kind,
)
def test_baseline_and_prune(leak):
    exemptions = Exemptions(Path("exemptions.toml"), ".", required=False)

    def update(action, **fields):
        verdict, _ = exemptions.update(action, exemptions.decide(RUN._replace(**fields), Rules()))
        return [standing.status for standing in verdict.standings]

    assert update("baseline-paths", leaks=(leak,)) == ["live"]
    (entry,) = tomllib.loads(exemptions.path.read_text())["exemption"]
    assert (entry["kind"], entry["function"], entry["max"]) == (leak.kind, leak.function, 1)
    assert update("prune", kinds=RUN.kinds - {leak.kind}) == ["unjudged"]
    assert update("prune", hangs=(Hang("timeout", TESTS[0], "", None),)) == ["unjudged"]
    if leak.kind in RUN.trials:
        assert "paths" not in entry  # another order of the tests would blame another file
        assert update("prune", trials={**RUN.trials, leak.kind: 0}) == ["unjudged"]
        assert update("prune", untried={"it runs under trio": (TESTS[0],)}) == ["unjudged"]
        assert update("prune") == []
    else:
        assert update("prune", trials={}, untried={"it runs under trio": TESTS}) == []


@pytest.mark.parametrize("cause", ["deadlock", "timeout", "signal"])
def test_a_hang_reaches_every_format_and_is_no_all_clear(report, cause):
    record = RUN._replace(hangs=(Hang(cause, TESTS[0], WAITS, Frame("Bank.save", "bank.py", 11)),))
    (text, (annotation,)), (markdown, _) = report(RUN, record), report(RUN, record, flags=["--format=markdown"])
    assert annotation.startswith("::error file=bank.py,line=11,")
    assert "waits at bank.py:11" in annotation
    assert "    Bank.save waits at bank.py:11" in text
    assert "      Bank.save waits at bank.py:11" in markdown
    assert all(line.startswith("    ") for line in markdown if "<img" in line or "```" in line)
    assert "leaks" not in text[-1] + markdown[0]
    assert not any(line.lstrip().startswith("::") for line in text + markdown)


@pytest.mark.parametrize("flags", [["--strict"], ["--format=markdown"]])
def test_a_slow_test_changes_nothing(report, flags):
    assert report(RUN._replace(hangs=(Hang("slow", TESTS[0], WAITS, TAKEN),)), flags=flags) == report(RUN, flags=flags)


@pytest.mark.parametrize("kinds", [{"task", "thread", "process"}, set(KINDS)])
def test_an_entry_with_no_kind_is_judged_once_the_basic_kinds_are_watched(kinds):
    Path("exemptions.toml").write_text("[[exemption]]\nfunction = 'shop.*'\nreason = 'r'")
    exemptions = Exemptions(Path("exemptions.toml"), ".", required=True)

    def status(**fields):
        return exemptions.decide(RUN._replace(trials={}, **fields), Rules()).standings[0].status

    assert status(kinds=kinds) == "stale"
    assert status(kinds=kinds - {"thread"}) == "unjudged"
    assert status(kinds=kinds, leaks=(Leak(kind="resource", function="shop.Pool"),)) == "live"
