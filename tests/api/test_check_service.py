"""`check_service` passes sound services, and names the sequence that breaks a faulty one."""

import asyncio
import concurrent.futures
import contextlib
import gc
import threading

import anyio
import pytest

from leakguard.testing import check_service


class Tasked:
    def __init__(self):
        self.lock, self.task = asyncio.Lock(), None

    async def start(self):
        async with self.lock:
            if self.task is None:
                await self.launch()

    async def launch(self):
        await asyncio.sleep(0)
        self.renew()
        self.task = asyncio.create_task(self.work())

    def renew(self):
        self.stopping = asyncio.Event()

    async def work(self):
        await self.stopping.wait()

    async def stop(self):
        async with self.lock:
            if self.task is not None:
                self.stopping.set()
                await self.task
                self.task = None


class Threaded:
    def __init__(self):
        self.lock, self.thread = threading.Lock(), None

    def start(self):
        with self.lock:
            if self.thread is None:
                self.stopping = self.renew()
                self.thread = self.launch()

    def renew(self):
        events.append(threading.Event())
        return events[-1]

    def launch(self):
        thread = threading.Thread(target=self.stopping.wait)
        thread.start()
        return thread

    def stop(self):
        with self.lock:
            if self.thread is not None:
                self.stopping.set()
                self.thread.join()
                self.thread = None


events = []


@pytest.fixture(autouse=True)
def release_threads():
    yield
    while events:
        events.pop().set()


class PlainMethodsOnTheLoop:
    task = None

    def start(self):
        self.task = self.task or asyncio.create_task(asyncio.Event().wait())

    def stop(self):
        if self.task:
            self.task.cancel()
        self.task = None


class Refusing(Tasked):
    async def launch(self):
        await super().launch()
        await anyio.to_thread.run_sync(int)

    async def start(self):
        if self.task is not None:
            raise FileExistsError
        await super().start()


class DoubleStartLeaks(Tasked):
    async def start(self):
        await self.launch()


class RacyStart(Tasked):
    async def start(self):
        if self.task is None:
            await self.launch()


class RacyThreadedStart(Threaded):
    def __init__(self):
        super().__init__()
        self.lock, self.rivals = contextlib.nullcontext(), threading.Barrier(3)

    def renew(self):
        if threading.current_thread() is not threading.main_thread():
            with contextlib.suppress(threading.BrokenBarrierError):
                self.rivals.wait(3)
        return super().renew()


class SecondStopRaises(Tasked):
    async def stop(self):
        if self.task is None and hasattr(self, "stopping"):
            raise RuntimeError("already stopped")
        await super().stop()


class EventNotRenewed(Tasked):
    def renew(self):
        self.stopping = getattr(self, "stopping", None) or asyncio.Event()


class ThreadedEventNotRenewed(Threaded):
    def renew(self):
        return getattr(self, "stopping", None) or super().renew()


class StopHangs(Tasked):
    async def stop(self):
        await self.task


class StopBlocks(Threaded):
    def stop(self):
        self.stopping.wait()


class AsyncStopBlocks(Threaded):
    async def stop(self):
        self.stopping.wait()


class StopForgets(Tasked):
    async def stop(self):
        pass


@pytest.mark.parametrize("factory", [Tasked, Threaded, PlainMethodsOnTheLoop])
async def test_a_sound_service_passes_and_is_exercised_after_each_start(factory):
    exercised = []
    await check_service(factory, exercise=exercised.append)
    assert len(set(exercised)) == 9
    assert len(exercised) == 12


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (DoubleStartLeaks, "'double start': the number of workers is 2"),
        (RacyStart, "'concurrent starts': the number of workers is 3"),
        (RacyThreadedStart, "'concurrent starts': the number of workers is 3"),
        (SecondStopRaises, r"'double stop': stop\(\) raised RuntimeError: already stopped"),
        (EventNotRenewed, "'restart': the number of workers is 0"),
        (ThreadedEventNotRenewed, "'restart': the number of workers is 0"),
        (StopForgets, "'start and stop' leaked\n.*Tasked.work"),
        (Refusing, r"'double start': start\(\) raised FileExistsError"),
    ],
)
async def test_a_fault_is_named_with_its_sequence(factory, message):
    with pytest.raises(AssertionError, match=message):
        await check_service(factory)


class CollectedAfterDoubleStart(DoubleStartLeaks):
    async def start(self):
        await super().start()
        gc.collect()


class CollectedAfterStop(Tasked):
    async def stop(self):
        self.task = self.stopping = None
        gc.collect()


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (CollectedAfterDoubleStart, "'double start': the number of workers is 2"),
        (CollectedAfterStop, r"(?s)'start and stop' leaked\n.*Tasked.work.*asyncio.Event.wait"),
    ],
)
async def test_the_collector_has_no_say_in_what_becomes_of_a_forgotten_worker(factory, message, caplog):
    with pytest.raises(AssertionError, match=message):
        await check_service(factory)
    gc.collect()
    assert "destroyed" not in caplog.text


async def test_a_finished_task_does_not_keep_its_result_alive():
    class PoolFromATask:
        pool = None

        def __init__(self):
            self.lock = asyncio.Lock()

        async def connect(self):
            pool = concurrent.futures.ThreadPoolExecutor(1)
            await asyncio.wrap_future(pool.submit(int))
            return pool

        async def start(self):
            async with self.lock:
                self.pool = self.pool or await asyncio.create_task(self.connect())

        async def stop(self):
            async with self.lock:
                self.pool = None  # a dropped pool dismisses its workers

    exercised = []
    await check_service(PoolFromATask, exercise=lambda service: exercised.append(service.pool.submit(int).result()))
    assert len(exercised) == 12


@pytest.mark.parametrize("factory", [StopHangs, StopBlocks, AsyncStopBlocks])
async def test_a_stop_that_hangs(factory):
    with pytest.raises(AssertionError, match=r"'start and stop': stop\(\) hangs"):
        await check_service(factory, timeout=2)


async def test_off_the_main_thread_a_blocking_stop_is_caught_too():
    await asyncio.to_thread(asyncio.run, check_service(PlainMethodsOnTheLoop), debug=True)
    with pytest.raises(AssertionError, match="hangs"):
        await asyncio.to_thread(asyncio.run, check_service(StopBlocks, timeout=2))


async def test_refusals_excuse_only_needless_calls():
    await check_service(Refusing, refusals=(FileExistsError,))

    class NeverStarts(Tasked):
        async def start(self):
            raise FileExistsError

    with pytest.raises(AssertionError, match="'start and stop'"):
        await check_service(NeverStarts, refusals=(FileExistsError,))


async def test_a_failed_exercise_fails_the_check():
    async def exercise(service):
        raise ConnectionError("nobody home")

    with pytest.raises(AssertionError, match=r"exercise\(\) raised ConnectionError"):
        await check_service(Tasked, exercise)
