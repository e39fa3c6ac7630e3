"""Product code for trials. A function is a finding if, and only if, its name has `leaks` in it."""

import asyncio
import collections
import contextlib
import dataclasses
import enum
import sys
import threading
from types import SimpleNamespace

import anyio

in_flight = attempts = 0
permits, mutex = asyncio.Semaphore(2), threading.Lock()


async def io():
    await asyncio.sleep(0.001)


async def forever():
    await asyncio.Event().wait()


def spawn(coroutine):
    return asyncio.create_task(coroutine)


async def counts_its_attempts():
    global attempts
    attempts += 1
    await io()
    attempts = 0


# Tasks and processes.


async def leaks_through_a_helper():
    task = spawn(forever())
    await io()
    await io()
    task.cancel()


async def leaks_what_it_waits_for():
    await asyncio.wait([spawn(io())])


async def leaks_a_child_process():
    child = await asyncio.create_subprocess_exec(sys.executable, "-IS", "-c", "import time; time.sleep(1)")
    await child.wait()


async def leaks_the_task_that_it_returns():
    task = spawn(forever())
    await io()
    return SimpleNamespace(task=task)


async def kills_its_child():
    child = await asyncio.create_subprocess_exec(sys.executable, "-IS", "-c", "import time; time.sleep(0.1)")
    try:
        await child.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()


async def fires_and_forgets():
    spawn(asyncio.sleep(0))
    await asyncio.sleep(0.01)


async def stops_by_a_flag():
    stop = asyncio.Event()
    task = spawn(stop.wait())
    try:
        await io()
    finally:
        stop.set()
    await task


async def waits_with_a_timeout():
    await asyncio.wait_for(io(), 5)


async def shields_a_task():
    task = spawn(io())
    await asyncio.shield(task)


async def shields_a_gather():
    await asyncio.shield(asyncio.gather(spawn(io()), spawn(io())))


async def awaits_cancelled_tasks():
    tasks = [spawn(forever()), spawn(forever())]
    for task in tasks:
        task.cancel()
    for task in tasks:
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def puts_the_cancellation_off():
    task, error = spawn(io()), None
    while not task.done():
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError as caught:
            error = caught
    if error:
        raise error


# State and locks.


async def leaks_a_global():
    global in_flight
    in_flight += 1
    await asyncio.sleep(0)
    in_flight -= 1


async def counts_in_a_closure():
    active = 0

    async def leaks_a_closures_counter():
        nonlocal active
        active += 1
        await asyncio.sleep(0)
        active -= 1

    await leaks_a_closures_counter()


async def leaks_a_thread_lock():
    mutex.acquire()
    await io()
    mutex.release()


async def leaks_an_anyio_lock(lock):
    await lock.acquire()
    await io()
    lock.release()


async def leaks_in_a_gather():
    await permits.acquire()
    await io()
    permits.release()


async def gathers():
    await asyncio.gather(leaks_in_a_gather(), leaks_in_a_gather(), leaks_in_a_gather())


async def shares_permits(semaphore):
    async def one():
        async with semaphore:
            await io()

    async with asyncio.TaskGroup() as group:
        for _ in range(3):
            group.create_task(one())


class Mode(enum.Enum):
    IDLE, BUSY, FAILED = range(3)


@dataclasses.dataclass(slots=True)
class Stats:
    free: int = 5


class Connection:
    pass


class Shop:
    def __init__(self):
        self.stats, self.mode, self.stage = Stats(), Mode.IDLE, "new"
        self.by_user, self.topics = collections.defaultdict(int), {}
        self.idle, self.tokens, self.slots = [Connection()], asyncio.Queue(), asyncio.Semaphore(1)
        self.tokens.put_nowait("token")
        self.active, self.cache, self.waiter, self.worker = 0, {}, None, None

    @property
    def untouchable(self):
        raise SystemExit("a trial ran a property")

    async def leaks_a_slot_attribute(self):
        self.stats.free -= 1
        await io()
        self.stats.free += 1

    async def leaks_a_mode(self):
        self.mode = Mode.BUSY
        await io()
        self.mode = Mode.IDLE

    async def leaks_a_count_in_a_dict(self, user):
        self.by_user[user] += 1
        await io()
        self.by_user[user] -= 1

    async def leaks_a_nested_entry(self, topic):
        self.topics.setdefault(topic, []).append(entry := object())
        await io()
        self.topics[topic].remove(entry)

    async def leaks_a_token(self):
        token = await self.tokens.get()
        await io()
        self.tokens.put_nowait(token)

    async def leaks_what_it_would_return(self):
        connection = self.idle.pop()
        await io()
        return connection

    async def leaks_the_permit_of_a_handle(self):
        await self.slots.acquire()
        await io()
        return Connection()

    async def leaks_unless_it_is_an_os_error(self):
        self.active += 1
        try:
            await asyncio.sleep(0)
        except OSError:
            self.active -= 1
            raise

    @contextlib.asynccontextmanager
    async def leaks_before_its_yield(self):
        self.active += 1
        await io()
        try:
            yield
        finally:
            self.active -= 1

    async def records_its_failure(self):
        self.mode = Mode.BUSY
        try:
            await io()
        except BaseException:
            self.mode = Mode.FAILED
            raise
        self.mode = Mode.IDLE

    async def moves_through_stages(self):
        self.stage = "connecting"
        await io()
        self.stage = "connected"

    async def fills_a_cache(self):
        self.cache["key"] = connection = Connection()
        await io()
        return connection

    async def _counts(self):
        self.active += 1
        await io()
        self.active -= 1

    async def resets_for_its_callee(self):
        try:
            await self._counts()
        finally:
            self.active = 0

    async def _release_later(self):
        await asyncio.sleep(0.02)
        self.active -= 1

    async def gives_back_from_a_task(self):
        self.active += 1
        try:
            await io()
        except asyncio.CancelledError:
            self.worker = spawn(self._release_later())
            raise
        self.active -= 1

    async def counts_in_an_anyio_shield(self):
        with anyio.CancelScope(shield=True):
            self.active += 1
            await asyncio.sleep(0.001)
            self.active -= 1

    async def _rows(self):
        self.active += 1
        try:
            yield 1
        finally:
            self.active -= 1

    async def drops_a_generator(self):
        rows = self._rows()
        async for _ in rows:
            await io()

    async def starts(self):
        self.worker = spawn(forever())
        await io()
        return self

    async def __aenter__(self):
        self.stats.free += 1
        await io()
        return self

    async def __aexit__(self, *error):
        await io()


async def serves(stop):
    await stop.wait()


async def join_the_queue(queue):
    queue.append("another thread's")


async def leave_the_queue(queue):
    queue.pop()


def in_a_thread(coroutine):
    (thread := threading.Thread(target=asyncio.run, args=[coroutine])).start()
    thread.join()


async def runs_beside_another_thread(queue):
    in_a_thread(join_the_queue(queue))
    await asyncio.sleep(0)
    in_a_thread(leave_the_queue(queue))


class Outbox:
    def __init__(self):
        self.unsent, self.locks = [], [asyncio.Lock(), asyncio.Lock()]

    async def flush(self):
        await io()
        self.collect()

    def collect(self):
        batch, self.unsent = self.unsent, []
        return batch

    async def buffers(self):
        self.unsent.append("message")
        await self.flush()

    async def leaks_in_its_second_pass(self):
        for lock in self.locks:
            await io()
            await lock.acquire()
        for lock in self.locks:
            lock.release()
