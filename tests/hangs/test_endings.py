"""A hang that is no deadlock is explained when the test is slow, times out, or is ended by a signal."""

import re
import signal
import sysconfig
import time

import pytest

WAITING = """
    import pathlib, signal
    import anyio, trio
    import bank

    async def wait():
        async with anyio.create_task_group() as group:
            group.start_soon(bank.wait_for, anyio.Event())
            await anyio.sleep(0.5)
            pathlib.Path("waiting").touch()
            await anyio.sleep(600)

    async def test_asyncio():
        await wait()

    def test_run():
        asyncio.run(wait())

    def test_trio():
        trio.run(wait)

    def test_portal():
        with anyio.from_thread.start_blocking_portal() as portal:
            portal.call(wait)

    def test_thread():
        try:
            pathlib.Path("waiting").touch()
            bank.spin(threading.Event())
        finally:
            print()

    async def test_spins():
        await asyncio.sleep(0.5)
        pathlib.Path("waiting").touch()
        bank.spin(threading.Event())
"""


def send(project, number, *arguments):
    child = project.start(*project.pytest_arguments(*arguments))
    while not (project.root / "waiting").exists() and child.poll() is None:
        time.sleep(0.05)
    time.sleep(0.2)  # from the file to the wait
    child.send_signal(number)
    return project.finish(child)


@pytest.mark.parametrize("test", ["asyncio", "trio", "portal", "thread"])
def test_ctrl_c(project, line, test):
    project.tests(WAITING)
    result = send(project, signal.SIGINT, f"test_it.py::test_{test}")
    (hang,) = result.report["run"]["hangs"]
    assert (result.status, hang["cause"]) == (1 if test == "trio" else 2, "signal")  # trio wraps it in a group
    assert line("spins" if test == "thread" else "event waits") in hang["report"]
    assert hang["report"] in result.output
    assert "no leaks" not in result.output


def test_ctrl_c_under_anyios_plugin(project, line):
    project.tests(WAITING + "\n    pytestmark = pytest.mark.anyio")
    result = send(project, signal.SIGINT, "-p", "no:asyncio", "-p", "anyio", "test_it.py::test_asyncio[asyncio]")
    assert f"waits at {line('event waits')} for an event" in result.output


def test_sigterm_is_explained_and_still_kills(project, line):
    project.tests(WAITING)
    result = send(project, signal.SIGTERM, "test_it.py::test_spins")
    assert result.status == -signal.SIGTERM
    assert re.search(f"SIGTERM in test_it.py::test_spins\n .* holds .* loop at {line('spins')}", result.output)


def test_sigterm_kills_a_call_that_keeps_the_gil(project):
    project.tests("""
        import re

        def test_it():
            open("waiting", "w").close(); re.match("(a+)+$", "a" * 99 + "b")
    """)
    assert send(project, signal.SIGTERM).status == -signal.SIGTERM


def test_a_timeout_by_signal(project, line):
    project.tests(WAITING)
    result = project.run("-p", "timeout", "--timeout=1.5", "-k", "test_asyncio or test_run or test_spins")
    failures = [case.find("failure").text for case in result.cases if case.get("name").startswith("test_")]
    assert [line("event waits") in text for text in failures] == [True, True, False]
    assert f"holds the loop at {line('spins')}" in failures[2]
    assert [hang["cause"] for hang in result.report["run"]["hangs"]] == ["timeout"] * 3
    assert "own_threads.py" not in result.output
    assert "no leaks" not in result.output


def test_a_timeout_by_thread(project, line):
    project.tests(WAITING)
    result = project.run("-p", "timeout", "--timeout=1.5", "--timeout-method=thread", "test_it.py::test_asyncio")
    assert result.status == 1
    assert f"waits at {line('event waits')} for an event" in result.output.partition("leakguard: timeout in")[2]


def test_a_slow_test_is_explained_at_once_under_xdist_and_goes_on(project, line):
    project.tests("""
        import bank

        async def test_it():
            event = asyncio.Event()
            task = asyncio.create_task(bank.wait_for(event))
            while not os.path.exists("seen"):
                await asyncio.sleep(0.05)
            event.set()
            await task
    """)
    child = project.start(*project.pytest_arguments("-n", "1", "--leakguard-hang=0.5"))
    assert any(line("event waits") in each for each in child.stdout)
    (project.root / "seen").touch()
    result = project.finish(child)
    assert (result.status, [hang["cause"] for hang in result.report["run"]["hangs"]]) == (0, ["slow"])


@pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="the verdict needs the GIL")
def test_under_warn_a_deadlock_is_only_printed(project):
    project.tests("async def test_it(): await asyncio.Future()")
    child = project.start(*project.pytest_arguments("--leakguard-mode=warn"))
    assert any("is left waiting" in each for each in child.stdout)
    child.send_signal(signal.SIGINT)
    assert project.finish(child).marked("failure") == []


def test_a_debuggers_pause_is_no_hang(project):
    project.tests("async def test_it(): breakpoint()")
    child = project.start(*project.pytest_arguments("--leakguard-hang=1"))
    assert any("PDB set_trace" in each for each in child.stdout)
    time.sleep(2)
    result = project.finish(child, typed="continue\n")
    assert (result.status, result.report["run"]["hangs"]) == (0, [])


def test_a_slow_test_notices_nothing(project):
    project.tests("""
        import signal, warnings, weakref

        class Payload:
            pass

        async def test_it():
            payload = Payload()
            alive = weakref.ref(payload)
            await asyncio.sleep(0.6)
            del payload
            assert alive() is None
            assert (threading.active_count(), signal.getsignal(signal.SIGTERM)) == (1, signal.SIG_DFL)
            with warnings.catch_warnings(action="error"):
                if (child := os.fork()) == 0:
                    os.kill(os.getpid(), signal.SIGTERM)
                    os._exit(0)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM

        received = []

        def test_sets_a_handler():
            time.sleep(0.6)
            signal.signal(signal.SIGTERM, lambda *_: received.append(1))

        def test_keeps_it():
            time.sleep(0.6)
            signal.raise_signal(signal.SIGTERM)
            assert received == [1]
    """)
    result = project.run("--leakguard-hang=0")
    assert (result.status, result.report["run"]["hangs"]) == (0, [])


def test_a_bad_limit_is_refused(project):
    result = project.run("--leakguard-hang=soon")
    assert result.status == 4
    assert "--leakguard-hang" in result.output
