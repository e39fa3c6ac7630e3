"""Tests cannot tell that leakguard is on, and nothing happens when it is off."""

import sys

import pytest


def test_installed_but_off(project):
    project.write("pytest.ini", "[pytest]\nasyncio_mode = auto\nleakguard_scope = test\n")
    project.tests("""
        @pytest.mark.leakguard(scope="test")
        async def test_it():
            Pump().start()
            assert not [name for name in sys.modules if name.startswith(("leakguard._core", "psutil", "tomlkit"))]
            assert threading.Thread.start.__code__.co_filename == threading.__file__
    """)
    arguments = ["-m", "pytest", "-q", "--strict-markers", "--strict-config"]
    result = project.python(*arguments, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""})
    assert result.status == 0
    assert "leakguard" not in result.output
    flagged = project.python(*arguments, "--leakguard-grace=0", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""})
    assert "1 leaked task" in flagged.output


def test_a_conftest_can_turn_it_on(project):
    project.write("conftest.py", "pytest_plugins = ['leakguard']")
    project.tests("def test_it(): Spooler().start()")
    assert "1 leaked thread" in project.python("-m", "pytest").output


def test_no_footprint(project):
    project.tests("""
        import contextvars, weakref

        class Payload:
            pass

        async def test_nothing_is_added():
            assert (len(asyncio.all_tasks()), threading.active_count()) == (1, 1)
            assert asyncio.get_running_loop().get_task_factory() is None
            task = asyncio.create_task(asyncio.sleep(0))
            assert "cb=" not in repr(task) and not getattr(task, "__dict__", None)
            assert not [var for var in contextvars.copy_context() if "leakguard" in var.name]
            await task

        def test_nothing_is_kept():
            gc.disable()
            payload = Payload()
            alive = weakref.ref(payload)
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(id, payload).result()
            (thread := threading.Thread(target=id, args=[payload])).start()
            thread.join()
            async def use(payload):
                await asyncio.create_task(asyncio.sleep(0, payload))
            asyncio.run(use(payload))
            del payload
            assert alive() is None

        def test_debug_mode_names_the_real_creator():
            async def main():
                task = asyncio.get_running_loop().create_task(asyncio.sleep(0))
                assert f"created at {__file__}" in repr(task)
                await task
            asyncio.run(main(), debug=True)
    """)
    result = project.run()
    assert result.status == 0
    assert result.output.count("leakguard:") == 1


def test_an_inner_run_has_its_own_verdict_and_restores_the_outer(project):
    project.tests("def test_inner(): Spooler().start('inner')", "inner/check_inner.py")
    project.tests("""
        def test_it():
            Spooler().start("before")
            assert pytest.main(["-p", "leakguard", "inner/check_inner.py"]) == 1
            Spooler().start("after")
    """)
    result = project.run()
    assert [(leak["name"], leak["test"]) for leak in result.leaks] == [
        ("before", "test_it.py::test_it"),
        ("after", "test_it.py::test_it"),
    ]


def test_our_own_bug_fails_the_run_but_not_the_users_call(project):
    project.tests("""
        from leakguard._core.origins import Origins

        def test_it(monkeypatch):
            monkeypatch.setattr(Origins, "trace", lambda *args, **kwargs: 1 / 0)
            Spooler().start().close()
            assert asyncio.run(asyncio.sleep(0, "fine")) == "fine"
    """)
    result = project.run()
    assert (result.status, result.marked("failure")) == (1, [])
    assert "bug in leakguard itself" in result.output
    assert "1 passed, 1 leakguard failed" in result.last_line


def test_mocked_asyncio_classes_do_not_trip_the_judge(project):
    project.tests("""
        from unittest import mock

        async def outer():
            await Pump().start().task

        async def main():
            kept.append(asyncio.create_task(outer()))

        def test_it():
            with mock.patch("asyncio.Task"), mock.patch("asyncio.BaseEventLoop"), mock.patch("asyncio.Future"):
                asyncio.run(main())
    """)
    result = project.run()
    assert (result.blamed, result.report["run"]["faults"]) == ([("test_it", "Pump.drain"), ("test_it", "outer")], [])


def test_a_test_that_hits_the_recursion_limit_is_not_our_bug(project):
    project.tests("""
        def dive():
            try:
                dive()
            except RecursionError:
                pass
            threading.Thread(target=int).start()

        def test_it():
            dive()
    """)
    assert project.run().status == 0


def test_it_works_without_the_calls_that_only_posix_has(project):
    project.write(
        "windows.py",
        """
        import os, signal, sys, time
        import pytest
        for module, name in [(os, "waitid"), (os, "posix_spawnp"), (time, "clock_gettime"), (signal, "pthread_kill")]:
            delattr(module, name)
        sys.exit(pytest.main(sys.argv[3:]))
    """,
    )
    project.tests("""
        def test_it():
            subprocess.run(["true"])
            kept.append(subprocess.Popen(["sleep", "60"]))
    """)
    result = project.python("windows.py", *project.pytest_arguments())
    assert ([leak["function"] for leak in result.leaks], result.report["run"]["faults"]) == (["sleep"], [])


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="reading an object's `__dict__` no longer slows it")
def test_a_loop_keeps_its_fast_attributes(project):
    """Once an object's `__dict__` is read, its attributes move there, and each use of them is slower."""
    project.tests("""
        async def test_it():
            await asyncio.create_task(asyncio.sleep(0))
            assert not [part for part in gc.get_referents(asyncio.get_running_loop()) if type(part) is dict and part]
    """)
    assert project.run().status == 0


def test_a_patched_built_in_pickles_and_does_not_bind(project):
    project.tests("""
        import atexit, pickle

        @pytest.mark.parametrize("function", [os.system, os.posix_spawn, atexit.register])
        def test_it(function):
            assert pickle.loads(pickle.dumps(function)).__name__ == function.__name__
            assert type("Holder", (), {"call": function})().call is function
    """)
    assert project.run().status == 0
