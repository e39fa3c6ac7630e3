"""Trials change nothing of the run, spoil no other trial, and end."""

import contextlib
import json
import os
import shlex
import signal
import socket
import time

import psutil
import pytest

APP = """
    import asyncio

    permit, busy = asyncio.Semaphore(1), []

    async def upload():
        await permit.acquire()
        await asyncio.sleep(0)
        permit.release()

    async def download():
        async with permit:
            busy.append(1)
            await asyncio.sleep(0)
            busy.pop()

    async def tidy():
        await asyncio.sleep(0)
"""
TESTS = """
    import app

    IS_TRIAL = "LEAKGUARD_TRIAL" in os.environ

    def log(text):
        with open("log", "a") as file:
            print(text, file=file)

    @pytest.fixture(scope="session", autouse=True)
    def database():
        log("up")
        yield
        log("down")

    async def test_upload():
        print("uploading")
        await app.upload()

    async def test_download():
        await app.download()
"""
BOTH = [("test_download", "download"), ("test_upload", "upload")]


@pytest.fixture
def shop(project):
    project.write("app.py", APP)
    project.tests(TESTS)
    return project


def assert_torn_down(project):
    events = (project.root / "log").read_text().split()
    assert events.count("up") == events.count("down") > 1


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def untried(result):
    return {test.rpartition("::")[2]: why for why, tests in result.report["run"]["untried"].items() for test in tests}


def test_they_change_no_outcome_output_or_coverage(shop):
    shop.write("app.py", APP + "\n    def in_trials():\n        return 1\n")
    shop.tests(TESTS + "        if IS_TRIAL:\n            app.in_trials()\n")
    flags = ["-s", "-W", "error::pytest.PytestAssertRewriteWarning", "--log-file=run.log", "--basetemp=base"]
    shop.write("conftest.py", "import logging\ndef pytest_runtest_call(): logging.warning('called')")
    result = shop.run("-p", "pytest_cov", "--cov=app", "--cov-report=json", *flags, "--leakguard-cancel", "test_it.py")
    assert (result.status, result.blamed) == (1, BOTH)
    assert "2 passed, 2 leaked" in result.last_line
    assert result.output.count("uploading") == 1
    assert (shop.root / "run.log").read_text().count("called") == 2
    assert [case.get("name") for case in result.cases if not len(case)] == ["test_upload", "test_download"]
    assert len(json.loads((shop.root / "coverage.json").read_text())["files"]["app.py"]["missing_lines"]) == 2
    assert_torn_down(shop)


def test_a_finding_is_replayed_by_its_command_and_can_be_exempted(shop):
    found = shop.run("--leakguard-kinds=default,cancellation", "--leakguard-baseline", "-n", "2")
    assert (found.status, found.blamed) == (0, BOTH)
    assert shop.run("--leakguard-strict").statuses == ["unjudged", "unjudged"]
    (shop.root / "exemptions.toml").unlink()
    program, *arguments = shlex.split(found.leaks[0]["replay"])
    replayed = shop.run(*arguments)
    assert (program, replayed.status, replayed.blamed) == ("pytest", 1, BOTH[1:])
    assert replayed.report["run"]["trials"] == {"cancellation": 1}


def test_a_process_whose_imports_start_a_thread_is_replaced_and_not_forked(shop):
    shop.write(
        "conftest.py",
        """
        import asyncio, threading, pytest
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()

        def pytest_sessionfinish():
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
        """,
    )
    shop.tests(
        """
        import app, conftest

        def test_upload():
            asyncio.run_coroutine_threadsafe(app.upload(), conftest.loop).result()
        """
    )
    assert shop.run("--leakguard-cancel").blamed == BOTH[1:]


def test_a_test_that_cannot_be_tried_is_named_and_spoils_no_other(shop):
    troubles = """
    @pytest.mark.leakguard(trials=False)
    async def test_marked():
        log("marked")
        await app.tidy()

    async def test_fails():
        assert not IS_TRIAL

    async def test_crashes():
        if IS_TRIAL:
            log("down")
            os._exit(1)

    async def test_hangs():
        if IS_TRIAL:
            sleeper = [sys.executable, "-IS", "-c", "import time; time.sleep(100)"]
            log(subprocess.Popen(sleeper, start_new_session=True).pid)
            await app.permit.acquire()
            await asyncio.Event().wait()

    async def test_flaky():
        await app.flaky(open("log").read().count("flaky") < 4)
        log("flaky")
    """
    flaky = """
    async def flaky(is_careless):
        busy.append(1)
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            print("flaky", file=open("log", "a"))
            if not is_careless:
                busy.pop()
            raise
        busy.pop()
    """
    shop.write("app.py", APP + flaky)
    shop.tests(TESTS.replace("    async def test_upload", troubles + "\n    async def test_upload"))
    result = shop.run("--leakguard-cancel", "--leakguard-kinds=task")
    assert result.blamed == BOTH
    assert untried(result) == {
        "test_marked": "left out by the marker",
        "test_fails": "failed when run again",
        "test_crashes": "the process died when run again",
        "test_hangs": "took too long when run again",
        "test_flaky": "flaky, since what a trial found did not show a second time",
    }
    assert_torn_down(shop)
    log = (shop.root / "log").read_text().split()
    assert log.count("marked") == 1
    assert (children := [int(word) for word in log if word.isdigit()])
    assert not any(map(is_running, children))


@contextlib.contextmanager
def stalled_in_a_trial(shop):
    """Gives the run, and a socket whose other end is the trial's."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        stalls = f"""
    async def test_stalls():
        try:
            await app.tidy()
        except asyncio.CancelledError:
            import socket
            with socket.create_connection({server.getsockname()}):
                time.sleep(100)
        """
        shop.tests(TESTS + stalls)
        child = shop.start(*shop.pytest_arguments("--leakguard-cancel"))
        with server.accept()[0] as connection:
            yield child, connection


def test_a_killed_run_leaves_no_trial_process(shop):
    with stalled_in_a_trial(shop) as (child, connection):
        descendants = psutil.Process(child.pid).children(recursive=True)
        child.kill()
        shop.finish(child)
        assert connection.recv(1) == b""
    deadline = time.monotonic() + 60
    while any(is_running(each.pid) for each in descendants):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert descendants
    assert_torn_down(shop)


def test_ctrl_c_ends_the_trials_and_keeps_the_report(shop):
    with stalled_in_a_trial(shop) as (child, _):
        os.kill(child.pid, signal.SIGINT)
        result = shop.finish(child)
    assert (result.status, result.blamed, result.report["run"]["incomplete"]) == (2, BOTH, True)
    assert "left behind" in result.output
    assert_torn_down(shop)


def test_a_test_that_leaks_is_still_tried(shop):
    shop.tests("import app\nasync def test_upload():\n    Pump().start()\n    await app.upload()")
    assert [leak["kind"] for leak in shop.run("--leakguard-cancel").leaks] == ["task", "cancellation"]


def test_none_run_after_exitfirst_has_stopped_the_run(shop):
    shop.tests(TESTS + "    def test_fails():\n        assert False")
    result = shop.run("--leakguard-cancel", "-x")
    assert (result.leaks, set(untried(result).values())) == ([], {"the run was stopped by -x or --maxfail"})


def test_a_process_that_cannot_start_is_no_all_clear(shop):
    shop.write("conftest.py", "import os\nif 'LEAKGUARD_TRIAL' in os.environ: raise OSError('the port is taken')")
    result = shop.run("--leakguard-cancel", "--leakguard-strict")
    assert {"the port is taken" in reason for reason in untried(result).values()} == {True}
    assert "2 tests not tried" in result.output


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--leakguard-cancel=twice", "'twice'"),
        ("--leakguard-replay=task:1", "'task' is not one of cancellation, growth"),
        ("--override-ini=leakguard_cancel=yes", "'yes' is not one of once, repeated"),
    ],
)
def test_a_bad_value_is_refused(shop, flag, message):
    result = shop.run(flag)
    assert (result.status, message in result.output) == (4, True)
