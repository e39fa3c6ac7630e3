"""The grace costs no time where the verdict is known. These graces are so long that a real wait would hang the test."""

import pytest

POLL = """
    async def poll(ready, pause):
        while not ready():
            await asyncio.sleep(pause)
"""


@pytest.mark.parametrize("coverage", [[], ["-p", "pytest_cov", "--cov=."]])
def test_a_poller_is_judged_by_its_loops_clock(project, coverage):
    project.tests(
        POLL
        + """
    class Cache:
        async def refresh(self):
            self.rounds = [str(each) for each in range(3)]

        async def run(self):
            while True:
                await self.refresh()
                async with asyncio.timeout(100):
                    await asyncio.sleep(10)

    async def test_polls_for_ever():
        kept.append(asyncio.create_task(Cache().run()))

    @pytest.mark.parametrize("seconds", [900, 1100])
    async def test_polls_until(seconds):
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        kept.append(asyncio.create_task(poll(lambda: loop.time() > deadline, 10)))
    """
    )
    result = project.run("--leakguard-grace=1000", *coverage)
    assert result.blamed == [("test_polls_for_ever", "Cache.run"), ("test_polls_until[1100]", "poll")]


def test_a_poller_that_can_see_real_time_gets_real_time(project):
    project.tests(
        POLL
        + """
    import datetime, functools

    class Holder:
        clock = staticmethod(functools.partial(time.monotonic))

    CLOCKS = {
        "built-in": time.monotonic,
        "partial": functools.partial(time.monotonic),
        "attribute": lambda: Holder().clock(),
        "subscript": lambda clocks=[Holder.clock]: clocks[0](),
        "datetime": lambda: datetime.datetime.now().timestamp(),
        "system": lambda: os.times().elapsed,
        "iterator": lambda: next(iter(time.monotonic, None)),
    }

    @pytest.mark.parametrize("clock", CLOCKS)
    async def test_it(clock):
        now = CLOCKS[clock]
        deadline = now() + 0.1
        kept.append(asyncio.create_task(poll(lambda: now() > deadline, 0.05)))

    async def test_looks_only_after_a_while():
        async def late():
            began = time.monotonic()
            await asyncio.sleep(0.1)
            await asyncio.sleep(0.1)
            if time.monotonic() - began < 0.2:
                await asyncio.Event().wait()
        kept.append(asyncio.create_task(late()))
    """
    )
    result = project.run("--leakguard-grace=5")
    assert (result.status, result.leaks) == (0, [])


def test_a_profiler_is_left_in_place(project):
    project.tests("""
        def test_it():
            async def main():
                kept.append(asyncio.create_task(asyncio.sleep(0.02)))
            sys.setprofile(profiler := lambda *args: None)
            asyncio.run(main())
            assert sys.getprofile() is profiler
    """)
    assert project.run("--leakguard-grace=30").status == 0


def test_uvloop_is_quiet_only_if_nothing_can_wake_it(project):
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
