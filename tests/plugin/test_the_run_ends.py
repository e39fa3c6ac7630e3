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
    assert "2 passed, 1 error" in result.last_line


def test_slow_cleanup_in_the_sweep_still_runs(project):
    project.tests("""
        async def flush():
            try:
                await asyncio.sleep(99)
            finally:
                await asyncio.sleep(0.1)
                kept.append("flushed")

        @pytest.mark.leakguard(enabled=False)
        def test_it():
            async def main():
                asyncio.create_task(flush())
                await asyncio.sleep(0)
            asyncio.run(main())
            assert kept == ["flushed"]
    """)
    assert project.run().status == 0


@pytest.mark.parametrize("workers", [(), ("-n", "1")])
def test_threads_and_children_are_abandoned_after_the_atexit_hooks(project, workers):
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


def test_a_thread_that_is_printing_does_not_abort_the_exit(project):
    project.tests("""
        def chatter():
            while True:
                sys.__stdout__.write("")
                sys.__stdout__.flush()

        def test_it():
            threading.Thread(target=chatter).start()
    """)
    assert project.run("--leakguard-grace=0").status == 1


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
    assert (result.status, result.last_line) == (42, "uploaded")
