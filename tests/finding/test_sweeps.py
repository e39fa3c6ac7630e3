"""Leaks that something other than asyncio's runner would hide."""

import sys

import pytest

CATCH_ALL = """
    import asyncio, pytest

    @pytest.fixture(autouse=True)
    async def tidy():
        before = asyncio.all_tasks()
        yield
        rest = asyncio.all_tasks() - before - {asyncio.current_task()}
        [task.cancel() for task in rest]
        await asyncio.gather(*rest, return_exceptions=True)
"""
SUITE = """
    class App:
        async def shut_down(self):
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

    @pytest.fixture
    async def app():
        yield
        await App().shut_down()

    async def test_forgets():
        Pump().start()
        Pump().start()

    async def test_stops_without_waiting():
        Pump().start().task.cancel()

    async def test_has_a_real_shutdown(app):
        Pump().start()
"""


def test_a_catch_all_fixture_is_trusted_and_mentioned(project):
    project.write("conftest.py", CATCH_ALL)
    project.tests(SUITE)
    result = project.run()
    assert (result.status, result.report["run"]["swept"]) == (0, {"conftest.py:8": 2})


def test_a_catch_all_fixture_is_judged_on_request(project):
    project.write("conftest.py", CATCH_ALL)
    project.tests(
        SUITE + "\n    async def test_straggles():\n        kept.append(asyncio.create_task(asyncio.sleep(0.01)))"
    )
    result = project.run("--leakguard-sweeps=judge", "-k", "not real_shutdown", "--leakguard-grace=30")
    assert (result.blamed, result.marked("error")) == ([("test_forgets", "Pump.drain")] * 2, ["test_forgets"])


def test_a_tear_down_is_a_sweep_too(project):
    project.tests("""
        import unittest

        class Test(unittest.IsolatedAsyncioTestCase):
            async def asyncTearDown(self):
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()

            async def test_forgets(self):
                Pump().start()
    """)
    assert project.run("--leakguard-sweeps=judge").blamed == [("test_forgets", "Pump.drain")]


def test_tornado(project):
    project.tests("""
        from tornado import ioloop, testing

        def ping(): ...

        class Test(testing.AsyncTestCase):
            @testing.gen_test
            async def test_forgets(self):
                Pump().start()
                ioloop.PeriodicCallback(ping, 60_000).start()

            @testing.gen_test
            async def test_stops(self):
                Pump().start().task.cancel()
    """)
    result = project.run("--leakguard-kinds=task,timer")
    assert result.blamed == [("test_forgets", "Pump.drain"), ("test_forgets", "ping")]


def test_trios_system_tasks(project):
    project.tests("""
        import anyio, leakguard, trio

        async def watch():
            await trio.sleep_forever()

        def test_forgets():
            async def main():
                trio.lowlevel.spawn_system_task(watch)
                trio.lowlevel.spawn_system_task(trio.lowlevel.checkpoint)
                return "result"
            assert trio.run(main) == "result"

        def test_nurseries_are_only_listed():
            async def main():
                before = leakguard.snapshot()
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(watch)
                    await anyio.to_thread.run_sync(anyio.from_thread.run, trio.lowlevel.checkpoint)
                    (leak,) = [each for each in leakguard.snapshot() - before if each.kind == "task"]
                    assert (leak.function, leak.created_by.function.rpartition(".")[2]) == ("test_it.watch", "main")
                    nursery.cancel_scope.cancel()
            trio.run(main)
    """)
    result = project.run("--leakguard-grace=0")
    assert (result.blamed, result.marked("failure")) == ([("test_forgets", "watch")], [])


@pytest.mark.skipif(sys.platform != "linux", reason="orphans are found on Linux")
@pytest.mark.parametrize("scope", ["session", "test"])
def test_an_orphan_is_reported_once_against_its_ancestors_test(project, scope):
    project.tests("""
        def test_shell():
            assert subprocess.run("(sleep 60; true) & exit 3", shell=True, env={"PATH": os.defpath}).returncode == 3

        def test_system():
            os.system("tail -f /dev/null &")

        def test_child_with_a_child():
            kept.append(subprocess.Popen(["bash", "-c", "sleep 60 & echo; wait"], stdout=subprocess.PIPE))
            kept[0].stdout.readline()

        def test_innocent():
            assert subprocess.run(["env"], env={"A": "b"}, capture_output=True).stdout == b"A=b\\n"
    """)
    leaks = project.run(f"--leakguard-scope={scope}", "--leakguard-grace=0.1").leaks
    assert sorted(leak["created_by"]["function"] for leak in leaks) == [
        f"test_it.test_{name}" for name in ("child_with_a_child", "shell", "system")
    ]
    assert all(leak["test"].endswith(leak["created_by"]["function"].partition(".")[2]) for leak in leaks)
