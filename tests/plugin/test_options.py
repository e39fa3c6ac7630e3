"""Flags, ini keys and the marker."""

import pytest

from leakguard import _values as values


def test_default_and_all_stand_for_lists_of_kinds():
    default = {"task", "thread", "process", "resource", "exception", "unawaited", "lock"}
    assert values.kinds("kinds", "default, timer") == default | {"timer"}
    everything = default | {"blocking", "file"}
    assert values.kinds("kinds", "all") == everything
    assert values.kinds("kinds", ["all", "socket"]) == everything | {"socket"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--leakguard-scope=suite"], "'suite' is not one of session, package, module, class, test"),
        (["--leakguard-kinds=task,fiber"], "'fiber' is not one of task, thread, process, timer"),
        (["--leakguard-grace=nan"], "'nan' is not a number of seconds"),
        (["--leakguard-blocking=0"], "'0' is not a number of seconds above 0"),
        (["--leakguard-resources=Pool"], "'Pool' is not a class spelled as module.qualname"),
        (["--leakguard-sweeps=never"], "'never' is not one of trust, judge"),
        (["-o", "leakguard_mode=loud"], "leakguard_mode: 'loud' is not one of fail, warn"),
        (["-o", "leakguard_strict=perhaps"], "leakguard_strict"),
        (["--leakguard-probe", "--leakguard-prune"], "exclude one another"),
        (["--leakguard-markdown=."], "it is a folder"),
        (["--leakguard-exemptions=gone.toml"], "gone.toml: cannot read"),
    ],
)
def test_a_bad_value_is_a_usage_error(project, arguments, message):
    project.tests("def test_it(): pass")
    result = project.run(*arguments)
    assert result.status == 4
    assert message in result.output


@pytest.mark.parametrize(
    ("marker", "message"),
    [("scope='suite'", "not one of session"), ("alow=[]", "'alow' is not one of"), ("False", "only the keywords")],
)
def test_a_bad_marker_names_its_test(project, marker, message):
    project.tests(f"@pytest.mark.leakguard({marker})\ndef test_it(): pass")
    result = project.run()
    assert result.status == 4
    assert "test_it.py::test_it" in result.output
    assert message in result.output


def test_flags_beat_ini_keys_and_warn_beats_strict(project):
    project.write("pytest.ini", "[pytest]\nleakguard_mode = warn\nleakguard_strict = true\n")
    project.write("exemptions.toml", "[[exemption]]\nname = 'gone'\nreason = 'Fixed.'")
    project.tests("def test_it(): pass")
    assert project.run().status == 0
    failed = project.run("--leakguard-mode=fail")
    assert failed.status == 1
    assert failed.marked("error") == ["leakguard[exemption 1]"]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML tables are new in pytest 9")
@pytest.mark.parametrize("values", [("0.1", "['task', 'timer']"), ("'0.1'", "'task, timer'"), ("0", "'timer task'")])
def test_a_native_toml_table_takes_strings_or_typed_values(project, values):
    (project.root / "pytest.ini").unlink()
    table = "[tool.pytest]\nleakguard_callers = 2\nleakguard_grace = {}\nleakguard_kinds = {}\n"
    project.write("pyproject.toml", table.format(*values))
    project.tests("def test_it(): pass")
    assert project.run().report["run"]["kinds"] == ["task", "timer"]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML tables are new in pytest 9")
@pytest.mark.parametrize(
    ("line", "message"),
    [("leakguard_json = ['a.json']", "takes one value, not the list"), ("leakguard_markdown = 3", "is not a path")],
)
def test_a_native_toml_value_of_the_wrong_type_is_refused(project, line, message):
    (project.root / "pytest.ini").unlink()
    project.write("pyproject.toml", f"[tool.pytest]\n{line}\n")
    result = project.python("-m", "pytest", "-p", "leakguard")
    assert (result.status, message in result.output) == (4, True)


def test_lists_in_ini_options_draw_no_warning(project):
    (project.root / "pytest.ini").unlink()
    table = "[tool.pytest.ini_options]\nleakguard_kinds = ['task', 'timer']\nleakguard_resources = ['shelve.Shelf']\n"
    project.write("pyproject.toml", table)
    project.write("test_it.py", "def test_it(): pass")
    assert "(off: thread, process, " in project.python("-W", "error", "-m", "pytest", "-p", "leakguard").output


@pytest.mark.parametrize(("arguments", "listed"), [([], 0), (["-p", "leakguard"], 1), (["--leakguard-strict"], 1)])
def test_the_header_lists_it_only_when_it_is_on(project, arguments, listed):
    output = project.python("-m", "pytest", *arguments, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""}).output
    (line,) = (line for line in output.splitlines() if line.startswith("plugins: "))
    assert (line.count("leakguard-"), "anyio-" in line) == (listed, True)


def test_collect_only_judges_nothing(project):
    project.write("exemptions.toml", "[[exemption]]\nname = 'gone'\nreason = 'Fixed.'")
    project.tests("Spooler().start(daemon=False)\ndef test_it(): pass")
    result = project.run("--collect-only", "--leakguard-prune")
    assert (result.status, result.leaks, result.statuses) == (0, [], ["unjudged"])


def test_an_option_for_a_kind_turns_that_kind_on(project):
    project.tests("def test_it(): pass")
    result = project.run("--leakguard-kinds=task", "--leakguard-blocking=1", "--leakguard-resources=shelve.Shelf")
    assert result.report["run"]["kinds"] == ["blocking", "resource", "task"]
