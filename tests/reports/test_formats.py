"""What each report says, and that users' text stays text in all of them."""

import html
import re

import pytest

NAMES = [
    "two\nlines",
    "::error::forged",
    "a|b",
    "<img src=x>",
    "\x1b[31mred",
    "nul\x00",
    "`tick`",
    "##[error]x",
    "50%0A",
]

SERVICE = """
import asyncio

class Service{0}:
    def start(self):
        self.task = asyncio.create_task(self.work{0}())
    async def work{0}(self):
        await asyncio.Event().wait()
    def stop(self):
        self.task.cancel()
"""


@pytest.fixture
def awkward(project):
    project.tests(f"""
        async def test_it():
            for number, name in enumerate({NAMES!r}):
                async def wait():
                    await asyncio.sleep(99)
                coroutine = wait()
                coroutine.__qualname__ = name
                kept.append(asyncio.create_task(coroutine, name=name))
                threading.Thread(target=threading.Event().wait, name=name, daemon=True).start()
    """)
    return project.run("-v", "--leakguard-markdown=summary.md", env={"CI": "true", "GITHUB_ACTIONS": "true"})


def test_awkward_names(project, awkward):
    assert [leak["name"] for leak in awkward.leaks if leak["kind"] == "task"] == NAMES

    assert not re.search(r"[\x00\x1b]|##\[|^lines", awkward.output, re.MULTILINE)
    assert "two\\nlines" in awkward.output
    commands = [line for line in awkward.output.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == len(NAMES) + 1
    assert all(re.fullmatch(r"::error file=test_it\.py,line=\d+,title=[^:,]*::.*", line) for line in commands)
    assert any("50%250A" in line for line in commands)

    errors = [case.find("error").text for case in awkward.cases]  # the XML parsed
    assert [text[:10] for text in errors] == ["leakguard:"] * 2
    assert all(name in errors[0] for name in ["<img src=x>", "nul\\x00", "\\x1b[31mred"])

    markdown = (project.root / "summary.md").read_text()
    assert not re.search(r"[\x00\x1b]|<img|^lines", markdown, re.MULTILINE)
    rows = [line for line in markdown.splitlines() if line.startswith("|")]
    assert {row.count("|") for row in rows} == {6}
    assert all(name in html.unescape("".join(rows)) for name in ["a|b", "<img src=x>", "`tick`"])


def test_a_block_says_what_who_where_and_what_to_do(project):
    project.tests("async def test_it(): Pump().start()")
    output = project.run().output.partition("= leakguard =")[2]
    for text in [
        "1 leaked task: workers.Pump.drain",
        "blamed on   test_it.py::test_it",
        "asyncio.create_task(self.drain(), name=name)",
        "await self.inbox.get()",
        "workers.Pump.stop()",
        "--leakguard-baseline",
    ]:
        assert text in output
    verbose = project.run("-v").output
    for text in ["queues.py", "when its event loop closed", 'function = "workers.Pump.drain"']:
        assert (text in output, text in verbose) == (False, True)


@pytest.mark.parametrize(("flags", "env"), [([], {"CI": "true"}), (["-n", "2"], {}), (["--tb=no"], {})])
def test_ten_leaks_are_each_described_once_in_150_lines(project, flags, env):
    project.write("app.py", "".join(SERVICE.format(number) for number in range(10)))
    project.tests("import app\n" + "".join(f"async def test_{n}(): app.Service{n}().start()\n" for n in range(10)))
    result = project.run(*flags, "--show-capture=no", "-o", "asyncio_default_fixture_loop_scope=function", env=env)
    assert len(result.output.splitlines()) <= 150
    assert [result.output.count(f"create_task(self.work{n}())") for n in range(10)] == [1] * 10
    assert all("create_task(self.work" in case.find("error").text for case in result.cases)


def test_an_error_stays_whole_if_the_summary_has_no_room_for_it(project):
    project.write("app.py", "".join(SERVICE.format(number) for number in range(30)))
    project.tests("import app\n" + "".join(f"async def test_{n}(): app.Service{n}().start()\n" for n in range(30)))
    output = project.run().output
    assert [output.count(f"create_task(self.work{n}())") for n in range(30)] == [1] * 30


def test_ten_thousand_leaks_make_a_short_report(project):
    project.tests("""
        async def test_it():
            for number in range(10_000):
                coroutine = asyncio.sleep(99)
                coroutine.__qualname__ = f"job_{number % 200}"
                kept.append(asyncio.create_task(coroutine))
    """)
    result = project.run("-q")
    assert len(result.leaks) == 10_000
    assert len(result.output.splitlines()) < 300


@pytest.mark.parametrize("flag", ["-q", "--no-summary"])
def test_a_late_leak_has_its_own_junit_case_and_shows_in_the_last_line(project, flag):
    project.tests("def test_leaks(): Spooler().start()\ndef test_last(): pass")
    result = project.run(flag)
    assert result.marked("error") == ["leakguard[workers.Spooler.spool leaked by test_it.py::test_leaks]"]
    assert "2 passed, 1 leaked" in result.output
    assert "1 leaked thread" in result.output
    assert result.status == 1


def test_junit_has_an_error_for_the_leak_of_a_test_that_shows_no_failure(project):
    project.tests("""
        @pytest.mark.xfail
        async def test_xfails():
            Pump().start()
            assert False

        async def test_fails():
            Pump().start()
            assert False
    """)
    assert project.run().marked("error") == [
        "leakguard[workers.Pump.drain leaked by test_it.py::test_xfails, which failed first]"
    ]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests are new in pytest 9")
def test_junit_has_an_error_after_a_rerun_or_an_xfailed_subtest(project):
    pytest.importorskip("pytest_rerunfailures")
    project.tests("""
        @pytest.mark.flaky(reruns=1)
        def test_rerun():
            if not kept:
                kept.append(Spooler().start())
                assert False

        def test_subtest(subtests):
            Spooler().start()
            with subtests.test():
                pytest.xfail()
    """)
    result = project.run("-p", "rerunfailures")
    assert result.status == 1
    assert [re.search(r"::(\w+)", name)[1] for name in result.marked("error")] == ["test_rerun", "test_subtest"]


def test_probe_prints_the_table_and_fails_nothing(project):
    project.write("exemptions.toml", "[[exemption]]\nfunction = '*.drain'\nmax = 1\nreason = 'Known.'")
    project.tests("async def test_it(): Pump().start(), Spooler().start()", "mail/test_mail.py")
    project.tests("async def test_it(): Pump().start()", "web/test_web.py")
    result = project.run("--leakguard-probe")
    assert result.status == 0
    assert re.search(r" 2  task +workers.py:\d+  workers.Pump.drain\n +mail\n +web\n", result.output)
    assert re.search(r" 1  thread +workers.py:\d+  workers.Spooler.spool\n +mail\n", result.output)
    assert "exemption 1: over (2 matched, max 1)" in result.output


def test_markdown_is_appended_and_annotations_start_from_the_workspace(project):
    project.tests("async def test_it(): Pump().start()")
    summary = project.write("summary.md", "# Earlier step")
    env = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(project.root.parent)}
    result = project.run("--leakguard-markdown=summary.md", "--leakguard-mode=warn", "-n", "2", env=env)
    assert summary.read_text().startswith("# Earlier step\n\n## leakguard: 1 leak")
    assert result.output.count(f"\n::warning file={project.root.name}/workers.py,line=") == 1
