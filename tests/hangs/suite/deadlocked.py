"""Each of these tests would hang for ever, apart from the last."""

import asyncio
import concurrent.futures
import contextlib
import pathlib
import subprocess
import threading

import anyio
import bank
import pytest
import trio
import uvloop


@pytest.fixture
def shared():
    return bank.Bank()


@pytest.fixture
async def poller(shared):
    task = asyncio.create_task(shared.audit())
    yield
    task.cancel()
    await asyncio.wait([task])
    pathlib.Path("torn-down").touch()


async def test_locks():
    its = bank.Bank()
    await asyncio.gather(its.save(), its.spend())


async def test_locks_of_a_fixture_beside_a_poller(shared, poller):
    async with asyncio.TaskGroup() as group:
        group.create_task(shared.save(), name="<b>\x1b[31m")
        group.create_task(shared.spend())


async def test_bare_acquires(poller):
    a, b = asyncio.Lock(), asyncio.Lock()
    await asyncio.wait([asyncio.create_task(bank.cross(a, b)), asyncio.create_task(bank.cross(b, a))])


async def test_crowd(poller):
    pool = asyncio.Semaphore(4)
    await asyncio.gather(*(bank.update(pool) for _ in range(1000)))


async def test_queues(poller):
    a, b = asyncio.Queue(), asyncio.Queue()
    await asyncio.gather(bank.relay(a, b), bank.relay(b, a))


async def test_tasks_that_await_each_other(poller):
    async def follow(index):
        await tasks[index]

    tasks = [asyncio.create_task(follow(1)), asyncio.create_task(follow(0))]
    await asyncio.gather(*tasks)


async def test_a_child_that_awaits_it():
    async def follow(task):
        await task

    await asyncio.create_task(follow(asyncio.current_task()))


async def test_sleeps_for_ever():
    await anyio.sleep_forever()


async def test_holder_has_ended():
    lock = asyncio.Lock()
    await asyncio.create_task(bank.forget(lock))
    await bank.forget(lock)


async def test_condition():
    await asyncio.to_thread(subprocess.run, ["true"])  # neither an idle worker nor an ended child wakes anybody
    await bank.notified(asyncio.Condition())


async def test_crash():
    event = asyncio.Event()
    asyncio.create_task(bank.deliver(event))
    await bank.wait_for(event)


async def test_swallowed():
    with contextlib.suppress(BaseException):
        await asyncio.Future()


@pytest.fixture
async def never_ready():
    await bank.wait_for(asyncio.Event())


def test_setup(never_ready):
    pass


async def test_blocked_step():
    lock = threading.Lock()
    await asyncio.gather(bank.hold(lock), bank.hold(lock))


def test_uvloop():
    uvloop.run(bank.wait_for(asyncio.Event()))


def test_plain_future():
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        its = bank.Bank()
        loop.run_until_complete(asyncio.gather(loop.create_task(its.save()), loop.create_task(its.spend())))


def test_trio():
    trio.run(bank.Bank(trio.Lock).both)


def test_trio_event():
    trio.run(bank.wait_for, trio.Event())


def test_portal():
    with anyio.from_thread.start_blocking_portal() as portal:
        portal.call(bank.Bank(anyio.Lock).both)


def test_client():
    from starlette.applications import Starlette
    from starlette.routing import Route
    from starlette.testclient import TestClient

    async def pay(request):
        await bank.Bank().both()

    with TestClient(Starlette(routes=[Route("/", pay)])) as client:
        client.get("/")


async def test_job():
    event = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            await asyncio.get_running_loop().run_in_executor(pool, lambda: event.wait())
        finally:
            event.set()


async def test_pool(poller):
    from sqlalchemy.ext.asyncio import create_async_engine

    engine = create_async_engine("sqlite+aiosqlite:///db", pool_size=1, max_overflow=0, pool_timeout=None)
    try:
        await bank.nest(engine)
    finally:
        await engine.dispose()


def test_threads():
    for thread in bank.start_transfers():
        thread.join()


async def test_afterwards():
    await bank.Bank().save()
