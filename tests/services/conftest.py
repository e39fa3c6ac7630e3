import asyncio
import concurrent.futures
import threading

import pytest


async def _settle():
    for _ in range(50):
        await asyncio.sleep(0)


@pytest.fixture
def settle():
    """Runs everything that is ready, to show that something is still blocked. No time has to pass."""
    return _settle


@pytest.fixture
def until():
    """Turns the loop until a condition holds, for changes that have no event to wait on."""

    async def until(condition):
        for _ in range(10_000):
            if condition():
                return
            await asyncio.sleep(0)
        pytest.fail("the condition never held")

    return until


@pytest.fixture(params=["lazy", "eager"] if hasattr(asyncio, "eager_task_factory") else ["lazy"])
async def task_factory(request):
    if request.param == "eager":
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)


class Clock:
    def __init__(self, now):
        self._now = now

    def __call__(self):
        return self._now

    async def advance(self, seconds):
        await _settle()
        self._now += seconds
        await _settle()


@pytest.fixture
async def clock():
    """Stops the loop's clock, so that a day passes only when, and as fast as, the test says."""
    loop = asyncio.get_running_loop()
    loop.time = clock = Clock(0.0)
    yield clock
    del loop.time


@pytest.fixture
def in_thread():
    """Runs a coroutine on a new loop in a new thread."""
    threads = []

    def in_thread(coro):
        result = concurrent.futures.Future()

        def run():
            try:
                result.set_result(asyncio.run(coro))
            except BaseException as error:
                result.set_exception(error)

        threads.append(threading.Thread(target=run, daemon=True))
        threads[-1].start()
        return asyncio.wrap_future(result)

    yield in_thread
    for thread in threads:
        thread.join(30)


@pytest.fixture
def in_main():
    """Calls a function as the main of a thread, where it can neither meet nor disturb the test run's event loop."""

    def in_main(function, *arguments, **options):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments, **options).result()

    return in_main
