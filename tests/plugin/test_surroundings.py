"""CI services and shells set variables that change what pytest prints. They change neither our report nor our tests."""

import re

import pytest

SURROUNDINGS = {
    "CI": "true",
    "BUILD_NUMBER": "7",
    "FORCE_COLOR": "1",
    "PY_COLORS": "1",
    "PYTHONASYNCIODEBUG": "1",
}
SUITE = """
    async def test_task():
        Pump().start()

    def test_thread():
        Spooler().start()
"""


def our_section(result):
    colourless = re.sub(r"\x1b\[[\d;]+m", "", result.output)
    return re.search(r"= leakguard =+\n(.+?)\n=+ short test summary", colourless, re.DOTALL)[1]


@pytest.mark.parametrize("variable", SURROUNDINGS)
def test_the_report_is_the_same(project, variable):
    project.tests(SUITE)
    plain, surrounded = project.run(), project.run(env={variable: SURROUNDINGS[variable]})
    assert surrounded.blamed == [("test_task", "Pump.drain"), ("test_thread", "Spooler.spool")]
    assert (surrounded.status, our_section(surrounded)) == (1, our_section(plain))


def test_our_tests_do_not_pass_their_own_surroundings_on(project, monkeypatch):
    for variable, value in SURROUNDINGS.items():
        monkeypatch.setenv(variable, value)
    seen = project.python("-c", "import os; print(*os.environ)").output.split()
    assert "PATH" in seen
    assert not SURROUNDINGS.keys() & seen
