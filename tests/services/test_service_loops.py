"""Service across threads and loops, and when its loop goes away under it."""

import asyncio
import inspect
import random
import subprocess
import sys
import textwrap
import threading
import time

import pytest

from leakguard.service import Service, State, StopTimeout
from leakguard.service._lifecycle import Lifecycle

pytestmark = pytest.mark.timeout(120)


class Recorder(Service):
    """Has no lasting worker unless it is given one, so that a test can abandon it without leaking."""

    def __init__(self, worker=None):
        self.worker = worker
        self.hooks = []

    async def on_start(self):
        self.hooks.append(("on_start", asyncio.get_running_loop()))
        if self.worker:
            self.task = self.spawn(self.worker())

    async def on_stop(self):
        self.hooks.append(("on_stop", asyncio.get_running_loop()))


async def forever():
    await asyncio.Event().wait()


async def test_stop_from_another_threads_loop_runs_on_the_services_own(in_thread):
    async def stop():
        return await service.stop(), service.task.done(), service.state

    loop = asyncio.get_running_loop()
    async with Recorder(forever) as service:
        assert await in_thread(stop()) == (True, True, State.STOPPED)
    assert service.hooks == [("on_start", loop), ("on_stop", loop)]


async def test_error_of_on_stop_reaches_another_thread(in_thread):
    class Broken(Service):
        async def on_stop(self):
            raise OSError("disk full")

    async with Broken() as service:
        with pytest.raises(OSError, match="disk full"):
            await in_thread(service.stop())


async def test_spawn_from_another_loop_is_refused(in_thread):
    async def spawn():
        service.spawn(coro)

    coro = forever()
    async with Recorder() as service:
        with pytest.raises(RuntimeError, match="on the event loop that started the service"):
            await in_thread(spawn())
    assert inspect.getcoroutinestate(coro) == inspect.CORO_CLOSED


@pytest.mark.parametrize("second", ["asyncio", "uvloop"])
def test_restart_on_another_loop(second):
    async def run():
        async with service:
            return service.task.get_loop() is asyncio.get_running_loop()

    service = Recorder(forever)
    for module in ("asyncio", second, "asyncio"):
        with asyncio.Runner(loop_factory=pytest.importorskip(module).new_event_loop) as runner:
            assert runner.run(run())
    assert len({loop for _, loop in service.hooks}) == 3


async def test_stop_after_its_loop_has_closed_runs_on_stop_here(in_thread):
    service = Recorder()
    await in_thread(service.start())
    assert await asyncio.gather(service.stop(), service.stop()) == [True, False]
    assert service.hooks[1:] == [("on_stop", asyncio.get_running_loop())]
    assert service.state is State.STOPPED


async def test_start_after_its_loop_has_closed_stops_it_first(in_thread):
    service = Recorder()
    await in_thread(service.start())
    assert await service.start() is True
    assert [hook for hook, _ in service.hooks] == ["on_start", "on_stop", "on_start"]
    await service.stop()


async def test_stop_takes_over_when_the_loop_closes_while_it_waits(in_thread, until):
    service = Recorder()
    loop = asyncio.new_event_loop()
    await in_thread(asyncio.to_thread(loop.run_until_complete, service.start()))
    stop = asyncio.create_task(service.stop())
    await until(lambda: service.state is State.STOPPING)
    loop.close()
    assert await stop is True
    assert service.hooks[1:] == [("on_stop", asyncio.get_running_loop())]


async def test_stop_after_its_loop_has_closed_skips_the_drain_and_stops_the_children(in_thread):
    class Parent(Recorder):
        async def on_start(self):
            self.child = await self.start_child(Recorder())

        async def on_drain(self):
            self.hooks.append("on_drain")

    service = Parent()
    await in_thread(service.start())
    await service.wait()
    assert service.hooks == service.child.hooks[1:] == [("on_stop", asyncio.get_running_loop())]
    assert service.state is service.child.state is State.STOPPED


async def test_timeout_on_another_thread_names_the_line_that_blocks_the_loop(in_thread):
    async def block():
        entered.set()
        released.wait(30)

    async def stop():
        entered.wait(30)
        try:
            await service.stop(timeout=0.01)
        finally:
            released.set()

    entered, released = threading.Event(), threading.Event()
    async with Recorder(block) as service:
        with pytest.raises(StopTimeout, match=rf"py:{block.__code__.co_firstlineno + 2} in .*block"):
            await in_thread(stop())


async def test_child_that_runs_on_another_loop_fails_its_parent(in_thread):
    async def host():
        await child.start()
        running.set()
        await asyncio.to_thread(adopted.wait, 30)
        child.spawn(Contested().crash())
        await asyncio.gather(child.wait(), return_exceptions=True)

    child, running, adopted = Recorder(), threading.Event(), threading.Event()
    hosted = in_thread(host())
    await asyncio.to_thread(running.wait, 30)
    async with Recorder() as parent:
        await parent.start_child(child)
        adopted.set()
        with pytest.raises(ValueError, match=r"^$"):
            await parent.wait()
    await hosted


def test_stop_on_a_paused_loop_says_so_and_completes_when_that_resumes(monkeypatch):
    monkeypatch.setattr("leakguard.service._run._POLL_SECONDS", 0.001)
    service = Recorder(forever)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as home:
        home.run(service.start())
        with (
            asyncio.Runner(loop_factory=asyncio.new_event_loop) as other,
            pytest.raises(RuntimeError, match="neither running nor closed"),
        ):
            other.run(service.stop())
        assert home.run(service.stop()) is False
    assert service.state is State.STOPPED


def test_runners_final_sweep_is_silent(environment):
    """In a process of its own, since these services are leaked on purpose."""
    program = """
        import asyncio, gc
        from leakguard.samples import Scheduler
        from leakguard.service import Service

        class Slow(Service):
            async def on_start(self):
                self.spawn(self.work())

            async def work(self):
                try:
                    await asyncio.Event().wait()
                finally:
                    await asyncio.sleep(0)

            async def on_stop(self):
                for _ in range(100):
                    await asyncio.sleep(0)
                print("on_stop")

        class StopsItself(Slow):
            async def work(self):
                try:
                    await asyncio.Event().wait()
                finally:
                    await self.stop()

        class Drains(Slow):
            async def on_drain(self):
                await asyncio.Event().wait()

        class Parent(Service):
            async def on_start(self):
                await self.start_child(Drains())

        async def leave_inside_the_block(service):
            async def hold():
                async with service:
                    await asyncio.Event().wait()

            asyncio.create_task(hold())
            await asyncio.sleep(0.001)

        async def forget(service):
            await service.start()

        async def leave_while_stopping(service, turns):
            await service.start()
            asyncio.create_task(service.stop())
            for _ in range(turns):
                await asyncio.sleep(0)

        async def leave_while_starting(service):
            async def on_start():
                service.spawn(service.work())
                await asyncio.Event().wait()

            service.on_start = on_start
            asyncio.create_task(service.start())

        for service in Slow(), Scheduler():
            asyncio.run(forget(service))
            asyncio.run(forget(service))
            print(asyncio.run(service.stop()), service.state.name)
        for turns in range(3):
            asyncio.run(leave_while_stopping(service := Slow(), turns))
            print(service.state.name)
        asyncio.run(leave_while_starting(service := Slow()))
        print(service.state.name)
        asyncio.run(forget(service := StopsItself()))
        print(service.state.name)
        for make in Drains, Parent:
            asyncio.run(leave_inside_the_block(service := make()))
            print(service.state.name)
            for turns in range(6):
                asyncio.run(leave_while_stopping(service := make(), turns))
                print(service.state.name)
        asyncio.run(forget(Scheduler()))
        gc.collect()
    """
    command = [sys.executable, "-X", "dev", "-W", "error", "-c", textwrap.dedent(program)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    # Development mode remarks on any step that a busy machine makes slow.
    complaints = [line for line in result.stderr.splitlines() if not line.startswith("Executing <")]
    assert (result.returncode, complaints) == (0, [])
    assert result.stdout.splitlines() == [
        *["on_stop", "on_stop", "True STOPPED", "True STOPPED"],
        *["on_stop", "STOPPED"] * 3,
        "STOPPED",
        *["on_stop", "STOPPED"] * 15,
    ]


class Contested(Service):
    """Notes every breach of "one set of workers, and hooks in turn"."""

    def __init__(self, child=None):
        self.child = child
        self.workers = []
        self.breaches = []
        self.up = False
        self.attempts = self.starts = self.stops = self.drains = self.crashes = 0

    @property
    def alive(self):
        return [worker for worker in self.workers if not worker.done()]

    async def on_start(self):
        if self.alive or self.up or (self.child and self.child.up):
            self.breaches.append("started over a live run")
        self.attempts += 1
        self.workers = [self.spawn(self.work(forever)), self.spawn(self.work(self.crash), critical=False)]
        self.supervise(self.flaky, restarts=[1, 1000, 1000][self.attempts % 3], backoff=0)
        if self.child:
            await self.start_child(self.child)
        fates = [forever, forever, self.crash, self.stop] if self.child else [forever] * 6 + [self.crash]
        self.workers.append(self.spawn(self.work(fates[self.attempts % len(fates)])))
        await asyncio.sleep(0)
        self.up = True
        self.starts += 1

    async def on_drain(self):
        self.drains += 1
        if not self.up or self.workers[0].done():
            self.breaches.append("on_drain out of turn")
        await asyncio.sleep(0)

    async def on_stop(self):
        if self.alive or not self.up or (self.child and not self.child.up and not self.child.error):
            self.breaches.append("on_stop out of turn")
        await asyncio.sleep(0)
        self.up = False
        self.stops += 1

    async def flaky(self):
        self.workers.append(asyncio.current_task())
        await self.crash()

    async def work(self, fate):
        try:
            await fate()
        finally:
            await asyncio.sleep(0)

    async def crash(self):
        self.crashes += 1
        raise ValueError


async def test_stress_across_threads(in_thread, caplog, monkeypatch):
    def late_swap(*arguments, swap=Lifecycle._swap):
        time.sleep(1e-5)  # hands over to another thread between deciding and swapping, where a race would be
        return swap(*arguments)

    monkeypatch.setattr(Lifecycle, "_swap", late_swap)
    service = Contested(Contested())
    threads = 4
    outcomes = []
    all_done = threading.Barrier(threads, timeout=60)

    async def storm(seed):
        rng = random.Random(seed)
        for _ in range(300):
            verb = rng.choice(["start", "start", "start", "stop", "stop", "wait"])
            options = {"timeout": rng.choice([None, 0, 0.001])} if verb == "stop" else {}
            call = asyncio.create_task(getattr(service, verb)(**options))
            if rng.random() < 0.3 or verb == "wait":
                for _ in range(rng.randrange(4)):
                    await asyncio.sleep(0)
                call.cancel()
            await asyncio.wait([call])
            if not call.cancelled():
                outcomes.append((verb, type(call.exception()) if call.exception() else call.result()))
        await asyncio.to_thread(all_done.wait)
        await service.stop()
        return asyncio.all_tasks() - {asyncio.current_task()}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        results = await asyncio.gather(*(in_thread(storm(seed)) for seed in range(threads)))
    finally:
        sys.setswitchinterval(interval)
    for each in service, service.child:
        assert (each.breaches, each.alive, each.starts) == ([], [], each.stops)
        assert min(each.crashes, each.drains) > 0
    assert results == [set()] * threads
    # A start whose on_start returned can still raise a crash, or be cancelled while it collects one.
    assert 0 < outcomes.count(("start", True)) <= service.starts
    assert ("stop", StopTimeout) in outcomes
    assert set(outcomes) <= {
        *(("start", outcome) for outcome in (True, False, ValueError)),
        *(("stop", outcome) for outcome in (True, False, StopTimeout)),
        *(("wait", outcome) for outcome in (None, ValueError)),
    }
    assert service.state in (State.STOPPED, State.FAILED)
    assert {type(record.exc_info[1]) for record in caplog.records} <= {ValueError}
