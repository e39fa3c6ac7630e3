"""Counts that hold on any machine, and baselines that a new offender fails."""

import dataclasses
import tomllib
from pathlib import Path

import pytest

from leakguard._exempt.file import Exemptions
from leakguard._frontends.cli import main
from leakguard._model import KINDS, Frame, Leak, Passing, Record, Rules
from leakguard._model import TestFile as File
from leakguard._report import json, terminal

RUN = Record(kinds=frozenset(KINDS), files={"t.py": File("whole", {"t.py::a": "passed"})}, searched=frozenset("."))
LAZY = "[[exemption]]\nfunction = 'app.*'\nreason = 'r'\n"


def own(function):
    return Frame(function, "app.py", 1)


def library(function):
    return Frame(function, ".venv/lib/site-packages/lib.py", 1)


def leak(test="t.py::a", **fields):
    return Leak(**{"kind": "thread", "function": "app.run", **fields}, test=test, test_file=test.partition("::")[0])


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)


def load(text=""):
    Path("exemptions.toml").write_text(text)
    return Exemptions(Path("exemptions.toml"), ".", required=True)


def judge(exemptions, *leaks, **fields):
    return exemptions.decide(RUN._replace(leaks=leaks, **fields), Rules())


def text_of(verdict):
    return "\n".join(line.text for line in terminal.report(verdict))


def test_per_process_allows_its_max_in_each_worker_of_each_shard():
    load(LAZY + "max = 1\nper_process = true")
    for shard in "ab":
        leaks = tuple(leak(f"t.py::{shard}{worker}", worker=worker) for worker in ("gw0", "gw1"))
        Path(f"{shard}.json").write_text(json.dumps(RUN._replace(leaks=leaks)))
    assert main(["report", "a.json", "b.json"]) == 0
    Path("c.json").write_text(json.dumps(RUN._replace(leaks=(leak("t.py::c"), leak("t.py::d")))))
    assert main(["report", "a.json", "b.json", "c.json"]) == 1


def test_baseline_and_prune_count_per_process():
    exemptions = load(LAZY + "max = 1\nper_process = true")
    exemptions.update("baseline", judge(exemptions, *(leak(worker=worker) for worker in "aaabb")))
    assert exemptions.entries[0].max == 3
    exemptions.update("prune", judge(exemptions, leak(worker="a"), leak(worker="b", function="app.poll")))
    assert exemptions.entries[0].max == 2  # a serial run starts both
    exemptions.update("prune", judge(exemptions, leak(worker="a"), leak(worker="b")))
    assert exemptions.entries[0].max == 1


def test_an_overflow_lists_every_test():
    tests = [f"t.py::test_{number}_" for number in range(30)]
    text = text_of(judge(load(LAZY + "max = 29"), *map(leak, tests)))
    assert all(test in text.partition("may be the new one")[2] for test in tests)
    assert "per_process" not in text


@pytest.mark.parametrize(
    ("fields", "has_max"),
    [({"generic": True}, True), ({"stack": (library("app.run"),)}, True), ({"stack": (own("app.run"),)}, False)],
)
def test_only_the_projects_own_function_goes_without_a_max(fields, has_max):
    exemptions = load()
    exemptions.update("baseline", judge(exemptions, leak(**fields), passing={Passing("thread", "app.run", None)}))
    assert (exemptions.entries[0].max is not None) is has_max


@pytest.mark.parametrize(
    ("fields", "paths"),
    [
        ({}, ["../a/t.py", "../b/t.py"]),
        ({"shared": "b/t.py::db[0]"}, ["../a/t.py", "../b/t.py"]),
        ({"shared": "::db[0]"}, None),
    ],
)
def test_baseline_paths_start_from_the_file_and_skip_what_any_test_may_be_blamed_for(fields, paths):
    exemptions = Exemptions(Path("ci/known.toml"), "ci", required=False)
    verdict, _ = exemptions.update("baseline-paths", judge(exemptions, leak("b/t.py::x", **fields), leak("a/t.py::x")))
    assert tomllib.loads(exemptions.path.read_text())["exemption"][0].get("paths") == paths
    assert not verdict.failed


def test_baseline_paths_in_a_file_above_the_root(tmp_path):
    exemptions = Exemptions(Path("known.toml"), "..", required=False, root=tmp_path / "service")
    assert not exemptions.update("baseline-paths", judge(exemptions, leak()))[0].failed
    assert 'paths = ["service/t.py"]' in exemptions.path.read_text()


@pytest.mark.parametrize(
    ("known", "change"),
    [
        (leak(kind="resource", created_by=own("app.a")), {"created_by": own("app.b")}),
        (leak(kind="resource", created_by=library("db.open"), origin=own("app.a")), {"origin": own("app.b")}),
        (leak(kind="unawaited", created_by=own("app.a")), {"created_by": own("app.b")}),
        (
            leak(kind="exception", stack=(own("app.a"),), top_function="app.a"),
            {"stack": (own("app.b"),), "top_function": "app.b"},
        ),
        (
            leak(kind="blocking", stack=(own("app.a"), library("http.get")), top_function="http.get", seconds=0.3),
            {"stack": (own("app.b"), library("http.get"))},
        ),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_a_new_offender_cannot_take_the_place_of_a_baselined_one(known, change):
    exemptions = load()
    verdict, _ = exemptions.update("baseline", judge(exemptions, known))
    assert not verdict.failed
    assert judge(exemptions, dataclasses.replace(known, **change)).failed

    for shard, leaks in (("a", (known,)), ("b", ())):
        Path(f"{shard}.json").write_text(json.dumps(RUN._replace(leaks=leaks)))
    assert main(["report", "--strict", "a.json", "b.json", "a.json"]) == 0
    exemptions.update("prune", judge(exemptions, kinds=frozenset({"task", "thread", "process"})))
    assert len(exemptions.entries) == 1
    exemptions.update("prune", judge(exemptions))
    assert exemptions.entries == []


def test_a_baseline_and_a_prune_replace_an_entry_that_names_a_tracers_wrapper():
    exemptions = load("[[exemption]]\nfunction = 'threading.Thread.run'\ncreated_by = 'tracer.start'\nreason = 'r'")
    for action in ("baseline", "prune"):
        exemptions.update(action, judge(exemptions, leak(created_by=own("app.start"))))
    assert [entry.title for entry in exemptions.entries] == ["app.run"]


def test_no_test_run_judges_an_entry_for_the_monitors_own_kind():
    assert judge(load(LAZY + "kind = 'object'")).standings[0].status == "unjudged"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"unwatched": frozenset({"forked children"})}, "not watched: forked children"),
        ({"crashed": True}, "incomplete: a worker crashed"),
        ({"incomplete": True}, "incomplete: the run did not finish"),
        ({"faults": frozenset({"Traceback"})}, "incomplete: leakguard hit a bug"),
    ],
)
def test_a_run_that_may_have_missed_leaks_vouches_for_nothing(capsys, fields, words):
    load(LAZY)
    Path("a.json").write_text(json.dumps(RUN))
    Path("b.json").write_text(json.dumps(RUN._replace(**fields)))
    main(["prune", "a.json", "b.json"])
    assert Path("exemptions.toml").read_text() == LAZY
    assert main(["report", "--strict", "a.json", "b.json"]) == 1
    assert words in capsys.readouterr().out.splitlines()[-1]
    main(["report", "--format", "markdown", "a.json", "b.json"])
    markdown = capsys.readouterr().out
    assert (words in markdown, "no leaks" in markdown, "stale" in markdown) == (True, False, False)
