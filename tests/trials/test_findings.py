"""What a cancellation trial reports, and what it passes over."""

import re
from pathlib import Path

SUBJECTS = Path(__file__).parent / "subjects"


def copy(project, name, new_name=None):
    project.write(new_name or name, text := (SUBJECTS / name).read_text())
    return text


def by_name(result):
    return {leak["function"].rpartition(".")[2]: leak for leak in result.leaks}


def test_it_reports_the_calls_that_leave_something_and_no_others(project):
    source = copy(project, "once.py")
    copy(project, "once_suite.py", "test_once.py")
    result = project.run("--leakguard-cancel")
    leaks = by_name(result)
    assert sorted(leaks) == sorted(re.findall(r"def (leaks\w+)", source))
    assert (result.status, len(result.leaks), result.report["run"]["untried"]) == (1, len(leaks), {})

    lines = ["", *map(str.strip, source.splitlines())]
    helped = leaks["leaks_through_a_helper"]
    assert lines[helped["cancelled_at"]["line"]] == "await io()"
    assert lines[helped["origin"]["line"]] == "return asyncio.create_task(coroutine)"
    assert lines[helped["callers"][0]["line"]] == "task = spawn(forever())"
    assert helped["test"] == "test_once.py::test_function[leaks_through_a_helper]"
    assert lines[leaks["leaks_a_slot_attribute"]["origin"]["line"]] == "self.stats.free -= 1"
    assert {name: leaks[f"leaks_{name}"]["left"].partition(" at ")[0] for name in WORDS} == WORDS


WORDS = {
    "through_a_helper": "the task once.forever, started",
    "a_slot_attribute": "the counter self.stats.free, lowered",
    "a_mode": "the flag self.mode, set",
    "a_nested_entry": "an entry in self.topics, added",
    "a_token": "an entry of self.tokens, taken out",
    "in_a_gather": "a permit of permits, taken",
    "a_thread_lock": "the lock mutex, taken",
}


def test_only_repeated_cancels_the_cleanup(project):
    copy(project, "repeated.py")
    project.tests("""
        import repeated

        @pytest.mark.parametrize("name", [name for name in vars(repeated) if "_" in name.strip("_")])
        async def test_it(name):
            await getattr(repeated, name)()
    """)
    once = project.run("--leakguard-cancel=once")
    assert (once.status, once.report["run"]["trials"]) == (0, {"cancellation": 8})
    repeated = project.run("--leakguard-cancel=repeated")
    assert list(by_name(repeated)) == ["leaks_in_its_cleanup"]
    assert "shield that await" in repeated.output

    assert project.run("--leakguard-cancel=repeated", "--leakguard-baseline").status == 0
    pruned = project.run("--leakguard-cancel", "--leakguard-prune", "--leakguard-strict")
    assert (pruned.status, pruned.statuses) == (0, ["unjudged"])
    project.write("repeated.py", "import asyncio\nasync def is_fixed(): await asyncio.sleep(0.001)")
    assert project.run("--leakguard-cancel=repeated").statuses == ["stale"]


def test_it_works_under_every_runner_of_asyncio(project):
    names = ["anyio", "unittest", "run", "uvloop", "client", "thread", "fixture", "trio"]
    function = "async def under_{}(request=None):\n    busy.append(1)\n    await anyio.sleep(0.001)\n    busy.pop()\n"
    project.write("app.py", "import anyio\nbusy = []\n" + "".join(map(function.format, names)))
    project.write("pytest.ini", "[pytest]\npythonpath = .\n")
    project.tests("""
        import unittest, app, pytest_asyncio, uvloop
        from starlette.responses import Response
        from starlette.testclient import TestClient

        @pytest.mark.anyio
        @pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
        async def test_anyio(anyio_backend):
            await (app.under_trio if anyio_backend == "trio" else app.under_anyio)()

        class Case(unittest.IsolatedAsyncioTestCase):
            async def test_unittest(self):
                await app.under_unittest()

        def test_run():
            asyncio.run(app.under_run())

        def test_uvloop():
            uvloop.run(app.under_uvloop())

        def test_client():
            async def site(scope, receive, send):
                await app.under_client()
                await Response()(scope, receive, send)

            assert TestClient(site).get("/").status_code == 200

        @pytest.fixture(scope="session")
        def loop():
            loop = asyncio.new_event_loop()
            (thread := threading.Thread(target=loop.run_forever)).start()
            yield loop
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

        def test_thread(loop):
            asyncio.run_coroutine_threadsafe(app.under_thread(), loop).result()

        @pytest_asyncio.fixture
        async def prepared():
            await app.under_fixture()

        @pytest.mark.asyncio
        async def test_fixture(prepared):
            pass
    """)
    result = project.run("-p", "anyio", "--leakguard-cancel")
    assert sorted(by_name(result)) == sorted(f"under_{name}" for name in names if name != "trio")
    ((reason, tests),) = result.report["run"]["untried"].items()
    assert ("trio" in reason, tests) == (True, ["test_it.py::test_anyio[trio]"])


def test_the_manual_shows_a_real_report(project):
    page = (Path(__file__).parents[2] / "docs/cancellation.md").read_text()
    for name, text in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        project.write(name, f"# {name}\n{text}")
    command, *shown = re.findall(r"```console\n\$ pytest (.*?)```", page, re.DOTALL)[0].splitlines()
    assert "\n".join(shown) in project.run(*command.split()).output


def test_a_context_manager_answers_for_what_it_keeps_in_its_own_module(project):
    project.write(
        "gauges.py",
        """
        import contextlib
        busy, users = 0, set()

        @contextlib.contextmanager
        def timed():
            global busy
            busy += 1
            yield
            busy -= 1

        @contextlib.asynccontextmanager
        async def online():
            users.add("ann")
            yield
            users.remove("ann")

        @contextlib.contextmanager
        def guarded():
            users.add("bob")
            try:
                yield
            finally:
                users.remove("bob")
        """,
    )
    project.write(
        "app.py",
        """
        import asyncio
        from gauges import guarded, online, timed

        async def serve():
            with timed(), guarded():
                async with online():
                    await asyncio.sleep(0.001)
        """,
    )
    project.tests("import app\nasync def test_it(): await app.serve()")
    result = project.run("--leakguard-cancel")
    found = {(leak["function"], leak["origin"]["line"], leak["cancelled_at"]["function"]) for leak in result.leaks}
    assert found == {("gauges.timed", 8, "app.serve"), ("gauges.online", 14, "app.serve")}
    assert "put its yield in a try and finally" in result.output
