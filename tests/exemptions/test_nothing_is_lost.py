"""No slip, race or early end costs a file or an entry."""

import dataclasses
import json
import os
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from leakguard._exempt import document, rewrite
from leakguard._exempt.file import Exemptions
from leakguard._frontends import outputs
from leakguard._frontends.cli import main
from leakguard._model import InputError, Leak, Record, Rules
from leakguard._model import TestFile as File
from leakguard._report import json as report

RUN = Record(files={"test_a.py": File("whole", {"test_a.py::test": "passed"})}, searched=frozenset("."))
BEAT = Leak(kind="task", function="test_a.beat", test="test_a.py::test", test_file="test_a.py")
STALE = "[[exemption]]\nfunction = 'gone.poll'\nreason = 'r'\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
        monkeypatch.delenv(name, raising=False)


def load(text=None):
    if text is not None:
        Path("exemptions.toml").write_text(text)
    return Exemptions(Path("exemptions.toml"), ".", required=True)


def update(exemptions, action, *leaks):
    return "\n".join(exemptions.update(action, exemptions.decide(RUN._replace(leaks=leaks), Rules()))[1])


def claim(flag, name):
    known = Path("known")
    return outputs.claim_json(Path(name), known) if flag == "json" else outputs.check_markdown(Path(name), known, None)


@pytest.mark.parametrize("flag", ["json", "markdown"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test_f.py", "def test(): pass"),
        ("__init__.py", ""),
        ("pyproject.toml", "[project]"),
        ("package.json", '{"version": "1.0.0"}'),
        ("Makefile", "all:"),
        ("test_doc.txt", ">>> 1"),
        ("README.md", "# Shop"),
        ("known", ""),
    ],
)
def test_a_report_never_goes_into_another_file(flag, name, content):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: cannot write the report"):
        claim(flag, name)
    assert Path(name).read_text() == content


@pytest.mark.parametrize("flag", ["json", "markdown"])
def test_nor_through_a_link_or_a_node_id(flag):
    Path("conftest.py").touch()
    Path("out").symlink_to("conftest.py")
    for name in ("out", "test_f.py::test_it[a.b]"):
        with pytest.raises(InputError, match="source or configuration"):
            claim(flag, name)


@pytest.mark.parametrize(
    "content",
    ["", report.dumps(RUN), report.dumps(RUN)[:40], json.dumps(json.loads(report.dumps(RUN)), sort_keys=True)],
)
def test_an_earlier_report_is_marked_incomplete(content):
    Path("r.json").write_text(content)
    claim("json", "r.json")
    assert report.read(Path("r.json")).incomplete


@pytest.mark.parametrize(
    ("name", "content"), [("step_1", "Built."), ("summary.md", "Built."), ("out", "a\n## leakguard: 1 leak"), ("e", "")]
)
def test_summaries_are_appended_to(monkeypatch, name, content):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step_1")
    Path(name).write_text(content)
    claim("markdown", name)
    outputs.append_markdown(Path(name), load("").decide(RUN, Rules()))
    assert Path(name).read_text().startswith(content + ("\n\n" if content else "") + "## leakguard: no leaks")


def test_a_forgotten_value_stops_every_front_end(project):
    source = project.tests("def test_it(): open('ran', 'w').close()").read_text()
    project.write("__init__.py", "")
    assert project.run("--leakguard-json", "test_it.py").status == 4
    assert project.run("--leakguard-baseline", "--leakguard-exemptions", "__init__.py").status == 4
    assert main(["run", "--json", "test_it.py", "test_it.py"]) == 4
    assert (Path("test_it.py").read_text(), Path("ran").exists()) == (source, False)


@pytest.mark.skipif(sys.platform != "linux", reason="/proc is a folder that not even root can write to")
@pytest.mark.parametrize(
    "flags", ["json=/proc/r.json", "markdown=/proc/r.md", "exemptions=/proc/e --leakguard-baseline"]
)
def test_a_folder_that_is_not_writable_is_noticed_before_any_test(project, flags):
    project.tests("def test_it(): open('ran', 'w').close()")
    result = project.run(*f"--leakguard-{flags}".split())
    assert (result.status, "cannot write" in result.output, Path("ran").exists()) == (4, True, False)


@pytest.mark.parametrize("ending", ["--leakguard-scope=bad", "--no-such-flag", "missing.py", "-k kill"])
def test_a_run_that_is_refused_or_killed_leaves_no_earlier_report(project, capsys, ending):
    load(STALE)
    Path("r.json").write_text(report.dumps(RUN))
    project.tests("def test_kill(): os._exit(9)")
    assert project.run("--leakguard-json=r.json", *ending.split()).status in (4, 9)
    main(["prune", "r.json"])
    assert Path("exemptions.toml").read_text() == STALE
    assert main(["report", "--strict", "r.json"]) == 1
    assert "incomplete: the run did not finish" in capsys.readouterr().out.splitlines()[-1]


def test_so_does_a_program_that_is_refused():
    Path("r.json").write_text(report.dumps(RUN))
    assert main(["run", "--json", "r.json", "--kinds", "fiber", "app.py"]) == 4
    assert report.read(Path("r.json")).incomplete


def test_asking_for_help_keeps_the_report(project):
    Path("r.json").write_text(report.dumps(RUN))
    project.run("--leakguard-json=r.json", "--help")
    assert report.read(Path("r.json")) == RUN


def test_two_baselines_at_once_both_land(tmp_path):
    first, second = load(STALE), load()
    runs = [
        threading.Thread(target=update, args=[each, "baseline", Leak(kind="task", function=function)])
        for each, function in ((first, "a.run"), (second, "b.run"))
    ]
    for run in runs:
        run.start()
    for run in runs:
        run.join()
    assert sorted(entry.title for entry in load().entries) == ["a.run", "b.run", "gone.poll"]
    assert [path.name for path in tmp_path.iterdir()] == ["exemptions.toml"]


def test_a_rewrite_removes_what_a_killed_one_left_and_nothing_else(project):
    load(STALE)
    Path("run.json").write_text(report.dumps(RUN))
    killed = "import os; os.replace = lambda *paths: os._exit(9); import leakguard._frontends.cli as cli; cli.main()"
    assert project.python("-c", killed, "prune", "run.json").status == 9
    assert (len(list(Path().glob(".leakguard-*"))), Path("exemptions.toml").read_text()) == (1, STALE)
    others = [Path(".leakguard-notes.tmp"), Path(f".leakguard-report-{'0' * 16}.tmp")]  # a shard may be writing that
    for path in others:
        path.touch()
    assert main(["prune", "run.json"]) == 0
    assert sorted(Path().glob(".leakguard-*")) == others


def test_an_edit_made_while_the_rewrite_is_worked_out_stays(monkeypatch):
    def slowly(*arguments, original=rewrite.rewrite):
        Path("exemptions.toml").write_text("# edited")
        return original(*arguments)

    monkeypatch.setattr(rewrite, "rewrite", slowly)
    with pytest.raises(InputError, match="changed during the run"):
        update(load(STALE), "prune")
    assert Path("exemptions.toml").read_text() == "# edited"


def test_a_lock_that_cannot_be_taken_is_a_clear_refusal(monkeypatch):
    Path("file").touch()
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("file"))
    with pytest.raises(InputError, match="left alone"):
        update(load(STALE), "prune")


@pytest.mark.parametrize(
    "matchers",
    [
        "function = 'test_a.baet'",
        "function = 'Test_A.beat'",
        "function = 'test_a:beat()'",
        "function = 'tests.test_a.beat'",
        "function = 'test_a.beat'\npaths = 'test_a.py test_b.py'",
        "function = 'test_a.beat'\nkind = 'thread'\ndaemon = true",
    ],
)
def test_an_entry_that_nearly_matches_a_live_leak_is_never_pruned(matchers):
    entry = f"[[exemption]]\n{matchers}\nreason = 'r'\n"
    crowd = [dataclasses.replace(BEAT, function=f"other.f{number}") for number in range(60)]
    assert "left, it may be meant for test_a.beat" in update(load(f"{entry}\n{STALE}"), "prune", *crowd, BEAT)
    assert Path("exemptions.toml").read_text() == entry


def test_but_one_that_only_resembles_an_excused_leak_is():
    entry = "[[exemption]]\nfunction = '{}'\nreason = 'r'\n"
    update(load(entry.format("test_a.beats") + entry.format("test_a.beat")), "prune", BEAT)
    assert [entry.title for entry in load().entries] == ["test_a.beat"]


def test_pruning_looks_at_each_line_a_bounded_number_of_times():
    class Counted(set):
        looks = 0

        def __contains__(self, item):
            Counted.looks += 1
            return super().__contains__(item)

    lines = (STALE + "\n").splitlines(keepends=True) * 500
    spans = [range(start, start + 3) for start in range(0, len(lines), 4)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewrite, "set", Counted, raising=False)
        assert rewrite._without(lines, spans, set(range(500))) == []
    assert len(lines) <= Counted.looks < 3 * len(lines)


def test_a_baseline_never_takes_the_file_past_its_limit(monkeypatch):
    monkeypatch.setattr(document, "SIZE_LIMIT", 1000)
    text = "#" * 980
    with pytest.raises(InputError, match="would grow too large"):
        update(load(text), "baseline", BEAT)
    assert Path("exemptions.toml").read_text() == text


@pytest.mark.skipif(not hasattr(os, "getuid") or os.getuid() != 0, reason="only root can give a file away")
def test_the_owner_stays():
    exemptions = load(STALE)
    os.chown("exemptions.toml", 1234, 5678)
    update(exemptions, "prune")
    status = os.stat("exemptions.toml")
    assert (status.st_size, status.st_uid, status.st_gid) == (0, 1234, 5678)


def test_a_report_past_the_limit_is_refused(capsys):
    with open("r.json", "wb") as file:
        file.truncate(report.SIZE_LIMIT + 1)
    assert main(["report", "r.json"]) == 4
    assert "256 MiB at most" in capsys.readouterr().err
