"""One verdict on the controller, whatever `-n` is."""

import pytest


@pytest.mark.parametrize("workers", ["0", "2"])
def test_what_every_worker_repeats_counts_once(project, workers):
    project.write("conftest.py", "from workers import Spooler\nSpooler().start('import')")
    project.write("exemptions.toml", "[[exemption]]\nfunction = '*.drain'\nmax = 3\nreason = 'Known.'")
    project.tests("""
        @pytest.fixture(scope="session", autouse=True)
        def shared():
            Spooler().start("fixture")

        @pytest.mark.parametrize("number", range(4))
        async def test_it(number):
            Pump().start(str(number))
    """)
    result = project.run("-n", workers)
    found = {leak["name"]: leak["exempt"] for leak in result.leaks}
    assert found == {"import": False, "fixture": False, "0": True, "1": True, "2": True, "3": False}
    assert (len(result.leaks), result.statuses, len(result.marked("error"))) == (6, ["over"], 3)


def test_a_crash_leaves_entries_unjudged(project):
    project.write("exemptions.toml", "[[exemption]]\nname = 'x'\npaths = 'test_it.py'\nreason = 'Known.'")
    project.tests("def test_it(): pass")
    project.tests("def test_crash(): os._exit(3)", "test_z.py")
    result = project.run("-n", "1", "--leakguard-prune")
    assert result.statuses == ["unjudged"]
    assert "incomplete: a worker crashed" in result.output
    assert "no leaks" not in result.output
    (project.root / "report.json").rename(project.root / "crashed.json")
    strict = project.cli("report", "--strict", "crashed.json")
    assert (strict.status, "incomplete" in strict.last_line) == (1, True)


def test_what_each_worker_starts_lazily_needs_per_process(project):
    entry = "[[exemption]]\nfunction = '*.spool'\nmax = 1\nreason = 'Lazy.'\n"
    project.tests("""
        @pytest.mark.parametrize("number", range(4))
        def test_it(number):
            if not kept:
                kept.append(Spooler().start())
    """)
    project.write("exemptions.toml", entry)
    over = project.run("-n", "2")
    assert (over.status, "add per_process = true" in over.output) == (1, True)
    project.write("exemptions.toml", entry + "per_process = true")
    assert project.run("-n", "2", "--leakguard-strict").status == 0
