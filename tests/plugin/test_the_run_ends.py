"""Whatever is leaked, the run ends with pytest's status. Plain pytest hangs on each of these."""

import pytest

IMPATIENT = "import leakguard._judge.shutdown as shutdown; shutdown.PATIENCE = 0.2"


@pytest.mark.parametrize("runner", ["asyncio", "uvloop"])
def test_a_stubborn_task_and_a_stuck_job_under_a_frozen_clock(project, runner):
    project.write("conftest.py", IMPATIENT)
    project.tests(f"""
        import freezegun, uvloop

        async def stubborn():
            while True:
                try:
                    await asyncio.sleep(99)
                except BaseException:
                    pass

        async def main():
            asyncio.create_task(stubborn())
            asyncio.get_running_loop().run_in_executor(None, threading.Event().wait)

        @freezegun.freeze_time("2020-01-01")
        def test_it():
            {runner}.run(main())

        def test_next():
            gc.collect()
    """)
    result = project.run("--leakguard-grace=0.1", "-W", "error::pytest.PytestUnraisableExceptionWarning")
    assert result.blamed == [("test_it", "Event.wait"), ("test_it", "stubborn")]
    assert "2 passed, 1 error" in result.output
    assert result.report["run"]["abandoned"] == ["test_it.stubborn", "threading.Event.wait"]


def test_a_cleanup_may_outlast_the_patience_for_a_task_that_goes_back_to_work(project):
    project.write("conftest.py", IMPATIENT)
    project.tests("""
        async def save():
            await asyncio.sleep(0.6)
            kept.append("saved")

        async def in_finally():
            try:
                await asyncio.sleep(99)
            finally:
                await save()

        async def after_except():
            try:
                while True:
                    await asyncio.sleep(99)
            except asyncio.CancelledError:
                pass
            await save()

        async def in_a_child():
            try:
                await asyncio.sleep(99)
            finally:
                await asyncio.gather(save())

        async def refuse():
            for seconds in range(99, 999):
                try:
                    await asyncio.sleep(seconds)
                except asyncio.CancelledError:
                    pass
                await asyncio.Event().wait()

        async def lead_a_refuser():
            async with asyncio.TaskGroup() as group:
                group.create_task(go_on())

        async def go_on():
            while True:
                try:
                    await asyncio.sleep(99)
                except asyncio.CancelledError:
                    pass

        @pytest.mark.parametrize("work", [in_finally, after_except, in_a_child, refuse, lead_a_refuser])
        def test_it(work):
            async def main():
                asyncio.create_task(work())
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            kept.clear()
            asyncio.run(main())
            assert (kept == ["saved"]) == ("refuse" not in work.__name__)
    """)
    result = project.run("--leakguard-mode=warn")
    assert result.status == 0
    assert result.report["run"]["abandoned"] == ["test_it.go_on", "test_it.lead_a_refuser", "test_it.refuse"]


def test_work_that_is_nearly_done_at_exit_is_finished_and_files_are_flushed(project):
    project.tests("""
        import pathlib

        log = open("log", "w")

        def save(name):
            time.sleep(1.5)
            pathlib.Path(name).touch()

        def hold(file):
            threading.Event().wait()

        def test_it():
            log.write("module")
            (held := open("held", "w")).write("thread")
            threading.Thread(target=hold, args=[held]).start()
            multiprocessing.Process(target=save, args=["child"]).start()
            threading.Thread(target=save, args=["thread"]).start()
            kept.append(pool := concurrent.futures.ThreadPoolExecutor(1))
            pool.submit(save, "job")
            kept.append(pool := concurrent.futures.ProcessPoolExecutor(1))
            pool.submit(save, "process job")
    """)
    result = project.run("--leakguard-mode=warn", "--leakguard-grace=0")
    assert [(project.root / name).read_text() for name in ("log", "held")] == ["module", "thread"]
    assert all((project.root / name).exists() for name in ("child", "thread", "job", "process job"))
    assert (result.status, result.last_line) == (0, "leakguard: abandoned at exit: thread test_it.hold")


@pytest.mark.parametrize("workers", [(), ("-n", "1")])
def test_threads_and_children_are_abandoned_after_the_atexit_hooks(project, workers):
    project.write("conftest.py", IMPATIENT)
    project.tests("""
        import atexit, pathlib, signal

        def serve():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)

        def test_it():
            child = multiprocessing.Process(target=serve, daemon=True)
            child.start()
            multiprocessing.Process(target=serve).start()
            atexit.register(lambda: pathlib.Path("hook").write_text(str(child.is_alive())))
            Spooler().start(daemon=False)
    """)
    result = project.run("--leakguard-mode=warn", *workers)
    assert (result.status, len(result.leaks)) == (0, 3)
    assert (project.root / "hook").read_text() == "True"
    assert "abandoned at exit: process test_it.serve, thread workers.Spooler.spool" in result.output


def test_a_thread_that_is_printing_does_not_abort_the_exit(project):
    project.write("conftest.py", IMPATIENT)
    project.tests("""
        def chatter():
            while True:
                sys.__stdout__.write("")
                sys.__stdout__.flush()

        def test_it():
            threading.Thread(target=chatter).start()
    """)
    assert project.run("--leakguard-grace=0").status == 1


def test_a_thread_that_never_lets_go_of_the_gil_does_not_hold_up_the_exit(project):
    project.write("conftest.py", IMPATIENT)
    project.tests("""
        def spin():
            while True:
                pass

        def test_it():
            threading.Thread(target=spin).start()
    """)
    result = project.run("--leakguard-grace=0")
    assert (result.status, result.last_line) == (1, "leakguard: abandoned at exit: thread test_it.spin")


def test_a_script_that_calls_pytest_keeps_its_own_status_and_threads(project):
    project.tests("def test_it(): Spooler().start(daemon=False)")
    project.write(
        "script.py",
        """
        import sys, threading, pytest

        def upload():
            threading.main_thread().join()
            print("uploaded")

        assert pytest.main(["-p", "leakguard"]) == 1
        threading.Thread(target=upload).start()
        sys.exit(42)
    """,
    )
    result = project.python("script.py")
    assert (result.status, "uploaded" in result.output) == (42, True)
