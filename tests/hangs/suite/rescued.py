"""Each case looks like a deadlock for a while, and then ends."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import anyio
import bank
import pytest
import trio
import uvloop

WAIT = 1.2
GLOBAL, LOCK = {}, contextvars.ContextVar("lock")


def cycle():
    a, b = asyncio.Semaphore(), asyncio.Semaphore()
    return a, [asyncio.create_task(bank.cross(a, b)), asyncio.create_task(bank.cross(b, a))]


async def finish(tasks, *others):
    await asyncio.gather(*tasks, return_exceptions=True)
    for other in others:
        await other


async def later(action):
    await asyncio.sleep(WAIT)
    action()


async def by_a_task_that_holds_one():
    async def watchdog(task):
        await asyncio.sleep(WAIT)
        getattr(task, "lecnac"[::-1])()

    _, tasks = cycle()
    await finish(tasks, asyncio.create_task(watchdog(tasks[0])))


async def by_a_task_that_holds_a_list():
    _, tasks = cycle()
    await finish(tasks, asyncio.create_task(later(lambda: [task.cancel() for task in tasks])))


async def by_a_release():
    lock, tasks = cycle()
    await finish(tasks, asyncio.create_task(later(lock.release)))


class Janitor:
    async def run(self):
        await asyncio.sleep(WAIT)
        self.sweep()

    def sweep(self):
        GLOBAL["lock"].release()


async def by_a_release_through_a_global():
    GLOBAL["lock"], tasks = cycle()
    await finish(tasks, asyncio.create_task(Janitor().run()))


async def by_a_task_that_is_handed_the_lock():
    async def releaser():
        (await mail.get()).release()

    (lock, tasks), mail = cycle(), asyncio.Queue()
    await finish(tasks, asyncio.create_task(releaser()), asyncio.create_task(later(lambda: mail.put_nowait(lock))))


async def by_a_release_through_a_context_variable():
    lock, tasks = cycle()
    LOCK.set(lock)
    await finish(tasks, asyncio.create_task(later(lambda: LOCK.get().release())))


async def by_all_tasks():
    async def reaper():
        await asyncio.sleep(WAIT)
        for task in asyncio.all_tasks():
            if task.get_coro().__name__ == "cross":
                task.cancel()

    await finish(cycle()[1], asyncio.create_task(reaper()))


async def by_a_timer():
    lock, tasks = cycle()
    asyncio.get_running_loop().call_later(WAIT, lock.release)
    await finish(tasks)


async def by_a_thread():
    def release(loop):
        time.sleep(WAIT)
        loop.call_soon_threadsafe(lock.release)

    lock, tasks = cycle()
    threading.Thread(target=release, args=[asyncio.get_running_loop()]).start()
    await finish(tasks)


async def by_a_timer_thread():
    _, tasks = cycle()
    threading.Timer(WAIT, asyncio.get_running_loop().call_soon_threadsafe, [tasks[0].cancel]).start()
    await finish(tasks)


async def by_a_done_callback():
    lock, tasks = cycle()
    (sleeper := asyncio.create_task(asyncio.sleep(WAIT))).add_done_callback(lambda _: lock.release())
    await finish(tasks, sleeper)


async def by_a_protocol():
    class Releaser(asyncio.Protocol):
        def data_received(self, data):
            lock.release()

    lock, tasks = cycle()
    ours, theirs = socket.socketpair()
    transport, _ = await asyncio.get_running_loop().create_connection(Releaser, sock=ours)
    threading.Timer(WAIT, theirs.send, [b"x"]).start()
    with theirs, contextlib.closing(transport):
        await finish(tasks)


async def by_a_timeout():
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(WAIT):
            await asyncio.gather(*cycle()[1])


async def by_wait_for():
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(bank.Bank().both(), WAIT)


async def by_a_deadline():
    with anyio.move_on_after(WAIT):
        await bank.Bank(anyio.Lock).both()


async def by_a_cancel_scope():
    with anyio.CancelScope() as scope:
        task = asyncio.create_task(later(scope.cancel))
        await bank.Bank().both()
    await task


async def by_a_failing_sibling():
    with contextlib.suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(later(lambda: 1 / 0))
            await bank.Bank().both()


async def by_an_exit_stack():
    async def borrow(stack):
        await asyncio.sleep(WAIT)
        await stack.aclose()

    pool, stack = asyncio.Semaphore(2), contextlib.AsyncExitStack()
    await stack.enter_async_context(pool)
    await finish([asyncio.create_task(bank.update(pool))], asyncio.create_task(borrow(stack)))


async def by_a_feeder():
    a, b = asyncio.Queue(), asyncio.Queue()
    feeder = asyncio.create_task(later(lambda: a.put_nowait(1)))
    await finish([bank.relay(a, b), bank.relay(b, a)], feeder)


async def by_a_worker_that_is_slow_to_start():
    with concurrent.futures.ThreadPoolExecutor(initializer=time.sleep, initargs=[WAIT]) as pool:
        await asyncio.get_running_loop().run_in_executor(pool, int)


async def by_the_timeout_of_anyios_job():
    await anyio.to_thread.run_sync(threading.Event().wait, WAIT)


async def by_an_alarm():
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGALRM, event.set)
    signal.setitimer(signal.ITIMER_REAL, WAIT)
    await event.wait()
    loop.remove_signal_handler(signal.SIGALRM)


@pytest.mark.leakguard(allow=["*"])
def test_the_loop_is_stopped():
    async def main():
        asyncio.get_running_loop().call_later(WAIT, asyncio.get_running_loop().stop)
        await finish(cycle()[1])

    with pytest.raises(RuntimeError, match="stopped before"):
        asyncio.run(main())


@pytest.mark.parametrize("case", [case for name, case in list(globals().items()) if name.startswith("by_")])
def test_it_ends(case):
    asyncio.run(case())


@pytest.mark.parametrize("case", [by_a_timer, by_a_protocol, by_a_timeout])
def test_it_ends_on_uvloop(case):
    uvloop.run(case())


def test_an_idle_worker_of_trios_retires(monkeypatch):
    monkeypatch.setattr(trio._core._thread_cache, "IDLE_TIMEOUT", WAIT + 1)
    trio.run(trio.to_thread.run_sync, threading.current_thread).join()


@pytest.mark.skipif(sys.platform != "linux", reason="orphans are found only there")
def test_an_orphan_sends_ctrl_c():
    subprocess.run(f"(sleep {WAIT}; kill -INT {os.getpid()}) &", shell=True, check=True)
    with pytest.raises(KeyboardInterrupt):
        threading.Event().wait()
