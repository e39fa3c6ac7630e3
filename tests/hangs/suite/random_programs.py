"""Random programs of locks, queues, events, timers and threads.

Each runs until it is parked, with its timers far off, and gets its verdict. Then the timers are made to fire, which
shows whether it would really have ended.
"""

import asyncio
import collections
import contextlib
import functools
import random
import threading

from leakguard._core import session
from leakguard._cpython.own_threads import OwnThread
from leakguard._waits.deadlocks import DeadlockDetector

LONG = 1000


async def inside(lock, body):
    async with lock:
        await asyncio.sleep(0)
        await body()


async def in_turn(steps):
    for step in steps:
        await step()


async def timed(step):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(LONG):
            await step()


async def call(function):
    function()


async def poll():
    while True:
        await asyncio.sleep(LONG)


def from_a_thread(go, loop, function):
    go.wait(LONG)
    loop.call_soon_threadsafe(function)


def make_step(pick, locks, queues, events, depth=0):
    sort = pick.choices(["lock", "get", "put", "wait", "set", "sleep", "timed"], [14, 1, 1, 1, 1, 0.4, 0.4])[0]
    if sort == "lock" and locks and depth < 2:
        lock = pick.choice(locks)
        others = [each for each in locks if each is not lock]
        return functools.partial(inside, lock, make_step(pick, others, queues, events, depth + 1))
    if sort == "timed":
        return functools.partial(timed, make_step(pick, locks, queues, events, depth))
    return {
        "get": pick.choice(queues).get,
        "put": functools.partial(pick.choice(queues).put, None),
        "wait": pick.choice(events).wait,
        "set": functools.partial(call, pick.choice(events).set),
        "sleep": functools.partial(asyncio.sleep, LONG),
    }.get(sort, functools.partial(asyncio.sleep, 0))


async def program(seed, go, threads):
    pick, loop = random.Random(seed), asyncio.get_running_loop()
    locks = [pick.choice([asyncio.Lock, asyncio.Semaphore])() for _ in range(pick.randint(2, 3))]
    queues, events = [asyncio.Queue() for _ in range(2)], [asyncio.Event() for _ in range(2)]
    scripts = [[make_step(pick, locks, queues, events) for _ in range(2)] for _ in range(pick.randint(2, 4))]
    tasks = [asyncio.create_task(in_turn(script)) for script in scripts]
    helpers = [asyncio.create_task(poll())] if pick.random() < 0.5 else []
    for _ in range(pick.choice([0, 0, 1, 2])):
        lock = pick.choice(locks)
        action = pick.choice(
            [
                pick.choice(tasks).cancel,
                pick.choice(events).set,
                functools.partial(pick.choice(queues).put_nowait, None),
                lambda lock=lock: lock.locked() and lock.release(),
            ]
        )
        if (actor := pick.choice(["timer", "task", "thread"])) == "timer":
            loop.call_later(LONG, action)
        elif actor == "task":
            steps = [functools.partial(asyncio.sleep, LONG), functools.partial(call, action)]
            helpers.append(asyncio.create_task(in_turn(steps)))
        else:
            threads.append(threading.Thread(target=from_a_thread, args=(go, loop, action)))
            threads[-1].start()
    await asyncio.gather(*tasks, return_exceptions=True)


def try_one(seed):
    """Whether it was called a deadlock, and whether it ended."""
    go, threads, verdicts = threading.Event(), [], []
    loop, ident = asyncio.new_event_loop(), threading.get_ident()

    def judge(thread):
        detector = DeadlockDetector(session.current(), ident, since=float("inf"))
        while len(verdicts) < 8 and thread.sleep(0.002):
            verdicts.append(detector.check() is not None)
        if not thread.stopping:
            loop.call_soon_threadsafe(loop.stop)

    async def let_time_pass():
        go.set()
        for thread in threads:
            thread.join()
        for _ in range(200):
            loop.time = functools.partial(float, loop.time() + LONG)
            await asyncio.sleep(0)

    main = loop.create_task(program(seed, go, threads))
    faults = []
    watcher = OwnThread(judge, faults.append)
    watcher.start()
    with contextlib.suppress(RuntimeError):  # it was stopped
        loop.run_until_complete(main)
    watcher.stop()
    loop.call_soon(loop.stop)
    loop.run_forever()  # uses up a stop that came too late
    loop.run_until_complete(let_time_pass())
    has_ended = main.done()
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.set_exception_handler(lambda *_: None)
    assert not faults
    return any(verdicts), has_ended


def test_the_verdict_agrees():
    outcomes = {seed: try_one(seed) for seed in range(150)}
    assert [seed for seed, outcome in outcomes.items() if outcome == (True, True)] == []
    counts = collections.Counter(outcomes.values())

    assert counts[False, True] > 40
    assert counts[True, False] > 25
