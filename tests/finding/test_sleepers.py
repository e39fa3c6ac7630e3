"""The grace is for what is already ending. It wakes no sleeper unless the user gave it."""

import pytest

SUITE = """
    import socket, uvloop

    ran = []

    def leave(*coroutines, cancel=()):
        async def main():
            tasks = [asyncio.create_task(each) for each in (*coroutines, *cancel)]
            kept.extend(tasks)
            await asyncio.sleep(0)
            for task in tasks[len(coroutines):]:
                task.cancel()
        ran.clear()
        LIBRARY.run(main())

    async def remind(seconds=0.05):
        await asyncio.sleep(seconds)
        ran.append("reminder")

    async def expire():
        try:
            async with asyncio.timeout(0.05):
                await asyncio.Event().wait()
        except TimeoutError:
            ran.append("timeout")

    async def flush():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            await asyncio.wait_for(asyncio.gather(asyncio.sleep(0.01)), 5)
            ran.append("flushed")

    async def poll_in_a_thread():
        while True:
            await asyncio.to_thread(time.sleep, 0.05)
            await asyncio.sleep(0.01)
            ran.append("polled")

    async def finish_after_a_thread():
        await asyncio.to_thread(time.sleep, 0.05)
        await asyncio.sleep(0.01)
        ran.append("finished")

    async def set_a_timer():
        asyncio.get_running_loop().call_later(0.05, ran.append, "timer")

    def test_sleepers_beside_a_cleanup():
        leave(remind(), expire(), set_a_timer(), cancel=[flush()])
        assert ran == ["flushed"]

    def test_only_what_is_on_its_way_out_goes_on():
        leave(poll_in_a_thread(), finish_after_a_thread())
        assert ran == ["finished"]

    @pytest.mark.leakguard(grace=30)
    def test_a_given_grace():
        leave(remind(), expire())
        assert sorted(ran) == ["reminder", "timeout"]

    def test_a_loop_that_never_ran():
        ran.clear()
        loop = LIBRARY.new_event_loop()
        kept.append(loop.create_task(remind(0)))
        loop.create_task(expire()).cancel()
        loop.close()
        assert ran == []
"""


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_on_a_loop_that_closes(project, library):
    project.tests(SUITE.replace("LIBRARY", library))
    result = project.run("--leakguard-kinds=task", "--leakguard-mode=warn")
    assert (result.status, result.blamed) == (
        0,
        [
            ("test_a_loop_that_never_ran", "remind"),
            ("test_only_what_is_on_its_way_out_goes_on", "poll_in_a_thread"),
            ("test_sleepers_beside_a_cleanup", "expire"),
            ("test_sleepers_beside_a_cleanup", "remind"),
        ],
    )


def test_a_poller_does_not_run_once_its_mocks_are_gone(project):
    project.tests("""
        import pathlib, trio
        from unittest import mock

        def charge():
            pathlib.Path("charged").touch()

        async def poll(sleep):
            while True:
                await sleep(0.2)
                charge()

        async def test_asyncio():
            with mock.patch(f"{__name__}.charge"):
                kept.append(asyncio.create_task(poll(asyncio.sleep)))
                await asyncio.sleep(0)

        def test_trio():
            async def main():
                trio.lowlevel.spawn_system_task(poll, trio.sleep)
            trio.run(main)

        def test_open_loop_beside_a_busy_thread():
            async def main():
                kept.append(asyncio.create_task(poll(asyncio.sleep)))
            threading.Thread(target=time.sleep, args=[60], daemon=True).start()
            kept.append(loop := asyncio.new_event_loop())
            loop.run_until_complete(main())
    """)
    result = project.run("--leakguard-kinds=task,thread")
    assert [function for _, function in result.blamed] == ["poll", "poll", "sleep", "poll"]
    assert not (project.root / "charged").exists()


def test_a_stubbed_sleep_does_not_spin_and_coverage_goes_on(project):
    project.tests("""
        async def beat():
            while True:
                await asyncio.sleep(0.2)

        async def instantly(seconds): ...

        def test_it(monkeypatch):
            async def main():
                kept.append(asyncio.create_task(beat()))
                await asyncio.sleep(0)
                monkeypatch.setattr(asyncio, "sleep", instantly)
            asyncio.run(main())
            kept.clear()
    """)
    result = project.run("-p", "pytest_cov", "--cov=test_it", "--cov-fail-under=100", "--leakguard-mode=warn")
    assert (result.status, result.blamed) == (0, [("test_it", "beat")])


def test_a_busy_poller_that_dies_of_a_closed_fixture_is_still_the_leak(project):
    project.tests("""
        import io

        async def poll(source):
            while not source.read():
                await asyncio.sleep(0)

        async def serve(source):
            await asyncio.gather(poll(source))

        def test_it():
            async def main(source):
                kept.append(asyncio.create_task(serve(source)))
                await asyncio.sleep(0.01)
            with asyncio.Runner() as runner, io.StringIO() as source:
                runner.run(main(source))
    """)
    found = [(leak["kind"], leak["function"]) for leak in project.run().leaks]
    assert found == [("task", "test_it.serve"), ("task", "test_it.poll")]


def test_a_loop_that_stays_in_use_wakes_its_sleepers(project):
    project.tests("""
        @pytest.fixture(scope="module")
        def loop():
            yield (loop := asyncio.new_event_loop())
            loop.close()

        def test_it(loop):
            async def main():
                kept.append(asyncio.create_task(asyncio.sleep(0.02)))
            loop.run_until_complete(main())

        def test_next(loop): ...
    """)
    assert project.run("--leakguard-scope=test").status == 0


def test_uvloop_is_quiet_only_if_nothing_can_wake_it(project):
    """The grace is so long that a real wait would hang the test."""
    project.tests("""
        import socket, uvloop

        def leave(coroutine):
            async def main():
                kept.append(asyncio.create_task(coroutine))
            uvloop.run(main())

        async def blocked():
            await asyncio.Event().wait()

        def test_blocked():
            leave(blocked())

        def test_sleeps_past_the_grace():
            leave(asyncio.sleep(2000))

        def test_sleeps_briefly():
            leave(asyncio.sleep(0.05))

        def test_reads():
            ours, theirs = socket.socketpair()
            ours.setblocking(False)
            with ours, theirs, subprocess.Popen("sleep 0.1; echo", shell=True, stdout=theirs):
                async def read():
                    await asyncio.get_running_loop().sock_recv(ours, 1)
                leave(read())
    """)
    assert [test for test, _ in project.run("--leakguard-grace=1000").blamed] == [
        "test_blocked",
        "test_sleeps_past_the_grace",
    ]
