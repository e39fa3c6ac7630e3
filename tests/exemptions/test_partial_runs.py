"""Pruning never removes an entry that a run merely did not reach."""

import pytest

FILE = "[[exemption]]\nfunction = '*.spool'\nmax = 1\nreason = 'Known.'\n"


@pytest.fixture
def suite(project):
    project.write("exemptions.toml", FILE)
    project.write("pytest.ini", "[pytest]\npythonpath = .\nmarkers = slow\n")
    project.tests(
        """
        def test_first():
            assert "FAIL" not in os.environ
            if "INTERRUPT" in os.environ:
                raise KeyboardInterrupt
        """,
        "test_a.py",
    )
    project.tests(
        """
        assert "BREAK" not in os.environ

        def test_tidy():
            assert "FAIL_LATE" not in os.environ

        @pytest.mark.slow
        def test_leaks():
            Spooler().start()
        """,
        "test_b.py",
    )
    return project


@pytest.mark.parametrize(
    ("arguments", "variable"),
    [
        (["-k", "not leaks"], "X"),
        (["-m", "not slow"], "X"),
        (["--ignore=test_b.py"], "X"),
        (["--deselect=test_b.py::test_leaks"], "X"),
        (["test_a.py", "test_b.py::test_tidy"], "X"),
        (["test_a.py", "test_b.py::test_tidy", "-n", "2"], "X"),
        (["--setup-only"], "X"),
        (["--leakguard-kinds=task"], "X"),
        (["-x"], "FAIL"),
        ([], "INTERRUPT"),
        (["--continue-on-collection-errors"], "BREAK"),
    ],
    ids=str,
)
def test_the_entry_stays(suite, arguments, variable):
    result = suite.run("--leakguard-prune", *arguments, env={variable: "1"})
    assert result.statuses == ["unjudged"]
    assert "left, unjudged" in result.output
    assert (suite.root / "exemptions.toml").read_text() == FILE


def test_last_failed_with_a_failure_in_every_file(suite):
    suite.run(env={"FAIL": "1", "FAIL_LATE": "1"})
    result = suite.run("--lf", "--leakguard-prune")
    assert ("2 passed" in result.last_line, result.statuses) == (True, ["unjudged"])


def test_files_that_pytest_would_not_select_do_not_count(suite):
    for ignored in ("build/test_old.py", "env/test_installed.py", "helpers.py"):
        suite.tests("def test_it(): pass", ignored)
    suite.write("env/pyvenv.cfg", "")
    suite.write("env/bin/activate", "")
    suite.tests("pytest.importorskip('no_such_module')", "test_b.py")
    assert suite.run().statuses == ["stale"]


def test_a_double_star_covers_files_at_any_depth(suite):
    suite.tests("def test_it(): pass", "deep/er/test_c.py")
    suite.write("pytest.ini", "[pytest]\npythonpath = .\ntestpaths = test_a.py\n")
    suite.write("exemptions.toml", FILE + "paths = '**/test_c.py'")
    assert [suite.run(*arguments).statuses for arguments in ([], ["deep"])] == [["unjudged"], ["stale"]]


def test_paths_start_from_the_file_and_may_lie_outside_testpaths(suite):
    suite.write("pytest.ini", "[pytest]\npythonpath = .\ntestpaths = test_a.py\nleakguard_exemptions = ci/known.toml\n")
    entry = "[[exemption]]\nfunction = '*.spool'\npaths = '{}'\nreason = 'Known.'\n"
    suite.write("ci/known.toml", entry.format("../test_b.py") + entry.format("../deleted"))
    assert suite.run().statuses == ["unjudged", "stale"]
    assert suite.run("../test_b.py", "--leakguard-json=b.json", cwd="ci").status == 0
    assert suite.cli("report", "ci/b.json").status == 0
    assert suite.cli("report", "b.json", "--exemptions", "known.toml", cwd="ci").status == 0
