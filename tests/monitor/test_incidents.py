"""Incidents that must get one verdict at the right line, and healthy services that must get none."""

import asyncio
import concurrent.futures
import contextlib
import gc
import inspect
import json
import os
import socket
import sysconfig
import threading
import time

import aiohttp
import pytest
import trio
import uvloop

from leakguard import Monitor
from leakguard._monitor import ps, sampler, text

WINDOW = 5
needs_gil = pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="it reads other threads")


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def poll():
    await asyncio.sleep(1000)


def name(site):
    return site.function.rpartition(".")[2]


def verdicts(sites):
    return [(site.verdict, name(site)) for site in sites if site.verdict]


def source(frame):
    return inspect.getsource(inspect.getmodule(source)).splitlines()[frame.line - 1].strip()


@pytest.fixture(autouse=True)
def no_garbage():
    """A monitor sees the whole process, and so any crashed task that an earlier test has left in a cycle."""
    gc.collect()


@pytest.fixture
async def spawn():
    def spawn(coroutine):
        tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(tasks.discard)
        return task

    tasks = set()
    yield spawn
    for task in tasks:
        task.cancel()
    await settle()


@pytest.fixture
def found():
    return []


@pytest.fixture
def monitor(found, caplog):
    with Monitor(interval=None, window=WINDOW, blocking=None, on_finding=found.append) as monitor:
        yield monitor
    assert not any("internal error" in record.getMessage() for record in caplog.get_records("call"))


async def rounds(monitor, action, number=2 * WINDOW):
    for _ in range(number):
        await action()
        await settle()
        sites = monitor.sample()
    return sites


@pytest.fixture
async def serve(monitor):
    """Starts a server with this handler. Gives a function that connects a client, and returns once it is handled."""

    async def serve(handler):
        async def handle(reader, writer):
            handlers.put_nowait(None)
            tasks.append(asyncio.current_task())
            with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
                await handler(reader)

        async def connect(*, stay=True):
            clients.append(socket.create_connection(server.sockets[0].getsockname()))
            await handlers.get()
            if not stay:
                clients.pop().close()
            return clients[-1] if stay else None

        servers.append(server := await asyncio.start_server(handle, "127.0.0.1", 0))
        return connect

    servers, clients, tasks, handlers = [], [], [], asyncio.Queue()
    yield serve
    for each in (*clients, *servers):
        each.close()
    for task in tasks:
        task.cancel()
    await settle()


async def test_the_line_is_where_most_wait_and_not_where_the_oldest_does(monitor, serve, found):
    async def handler(reader):
        if next(is_long_poll, False):
            await reader.read()
        await never.wait()

    is_long_poll, never = iter([True]), asyncio.Event()
    connect = await serve(handler)
    await connect()
    site = (await rounds(monitor, lambda: connect(stay=False)))[0]
    assert (site.verdict, site.alive, site.waiting_on) == ("growing", 11, "asyncio.Event.wait")
    assert [(source(wait.at), wait.count) for wait in site.waits] == [
        ("await never.wait()", 10),
        ("await reader.read()", 1),
    ]
    assert site.waits[0].at in site.stack
    assert len(found) == 1


async def test_clients_that_arrive_and_stay_are_not_growing_and_nor_is_what_they_start(monitor, serve, spawn, found):
    async def handler(reader):
        async with asyncio.TaskGroup() as group:
            for _ in range(6):
                group.create_task(poll())

    async def arrive():
        for _ in range(3):
            await connect()

    connect = await serve(handler)
    await rounds(monitor, arrive, 4 * WINDOW)
    assert found == []


async def test_a_leak_is_found_beside_clients_that_stay_and_on_one_connection(monitor, serve, spawn, found):
    async def handler(reader):
        while await reader.read(1):
            spawn(poll())
            leaked.put_nowait(None)

    async def traffic():
        await connect()
        for _ in range(3):
            first.send(b"x")
            await leaked.get()

    connect, leaked = await serve(handler), asyncio.Queue()
    first = await connect()
    assert verdicts(await rounds(monitor, traffic)) == [("growing", "poll")]


@needs_gil
async def test_an_exhausted_pool_is_growing_though_its_clients_wait_and_its_holders_are_named(monitor, serve, spawn):
    async def hog():
        async with permits:
            await poll()

    async def forget():
        await permits.acquire()

    async def handler(reader):
        async with permits:
            pass

    permits = asyncio.Semaphore(3)
    await spawn(forget())
    spawn(hog()), spawn(hog())
    site = (await rounds(monitor, await serve(handler)))[0]
    assert (site.verdict, name(site)) == ("growing", "handle")
    first, second = site.waits[0].holders
    assert (name(first), first.count, source(first.taken_at)) == ("hog", 2, "async with permits:")
    assert source(first.at) == "await asyncio.sleep(1000)"
    assert (second.function, second.count, source(second.taken_at)) == (None, 1, "await permits.acquire()")


async def test_a_verdict_stays_while_traffic_has_stopped_and_goes_with_its_tasks(monitor, spawn):
    async def leak():
        tasks.append(spawn(poll()))

    tasks = []
    await rounds(monitor, leak)
    assert verdicts(await rounds(monitor, settle, 3 * WINDOW)) == [("growing", "poll")]
    for task in tasks[1:]:
        task.cancel()
    assert verdicts(await rounds(monitor, settle, 1)) == []


async def test_a_periodic_job_that_leaks_in_bursts(monitor, spawn):
    for _ in range(4):
        for _ in range(5):
            spawn(poll())
        sites = await rounds(monitor, settle)
    assert verdicts(sites) == [("growing", "poll")]


def test_a_pool_that_adds_workers_in_steps_is_not_growing(monitor, found):
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        for size in range(3, 16, 3):
            barrier = threading.Barrier(size)
            concurrent.futures.wait([pool.submit(barrier.wait, 60) for _ in range(size)])
            for _ in range(WINDOW):
                monitor.sample()
    assert found == []


async def test_children_and_their_sessions_stand_under_the_task_that_started_them(monitor, spawn, found):
    async def parent():
        async with aiohttp.ClientSession(), asyncio.TaskGroup() as group:
            group.create_task(child())

    async def child():
        await asyncio.gather(poll(), poll())

    async def leak():
        spawn(parent())

    sites = await rounds(monitor, leak)
    assert verdicts(sites) == verdicts(found) == [("growing", "parent")]
    assert {name(site) for site in sites if site.parent == sites[0].function} == {"child", "poll", "ClientSession"}


async def test_sessions_that_nobody_closes(monitor):
    async def leak():
        sessions.append(aiohttp.ClientSession())
        await aiohttp.ClientSession().close()

    sessions = []
    sites = await rounds(monitor, leak)
    for session in sessions:
        await session.close()
    assert verdicts(sites) == [("growing", "ClientSession")]
    assert (sites[0].kind, sites[0].alive) == ("resource", 10)
    assert source(sites[0].origin) == "sessions.append(aiohttp.ClientSession())"
    assert verdicts(monitor.sample()) == []


DEATHS = """
import asyncio, json, logging, leakguard

logging.disable()

async def parse():
    raise KeyError("price")

async def kept(): await parse()
async def older(): await go.wait(); await parse()
async def dropped(): await parse()
async def gathered(): await parse()
async def retrieved(): await parse()
async def cancelled(): await asyncio.sleep(1000)
async def flaky(fails): fails and 1 / 0

async def died():
    for _ in range(5):
        await asyncio.sleep(0)
    found = [site for site in monitor.sample() if site.verdict == "died"]
    print(json.dumps({site.function[9:]: [site.error, site.stack[-1].function[9:]] for site in found}))

async def main():
    old = asyncio.create_task(older())
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
    monitor.start()
    go.set()
    task = asyncio.create_task(kept())
    asyncio.create_task(dropped())
    asyncio.gather(gathered())
    await asyncio.gather(retrieved(), return_exceptions=True)
    asyncio.create_task(cancelled()).cancel()
    for fails in (True, False, False, False):
        asyncio.create_task(flaky(fails))
        await died()
    task.exception(), old.exception()
    await died()

go, monitor = asyncio.Event(), leakguard.Monitor(interval=None, window=3)
asyncio.run(main())
"""


def test_died(project):
    project.write("service.py", DEATHS)
    first, *_, later, last = map(json.loads, project.python("service.py").output.splitlines())
    lost = ["KeyError: 'price'", "parse"]
    assert first == {
        **dict.fromkeys(["kept", "older", "dropped", "gathered"], lost),
        "flaky": ["ZeroDivisionError: division by zero", "flaky"],
    }
    assert later.keys() == {"kept", "older", "dropped", "gathered"}
    assert last.keys() == {"dropped", "gathered"}


async def test_a_background_sample_leaves_a_failed_task_time_to_be_awaited():
    async def fail():
        raise ValueError

    async with Monitor(interval=None) as monitor:
        task, monitoring = asyncio.create_task(fail()), monitor._monitoring
        await settle()
        request = sampler.Occasion(monitoring._effort, is_sample=True, is_background=True)
        seen = [verdicts(monitoring._sampler.take(request, lambda: None).sites) for _ in range(2)]
        task.exception()
    assert seen == [[], [("died", "fail")]]


def hold_with_sleep():
    time.sleep(0.4)


def hold_the_gil():
    """One compiled call, which never lets another thread run."""
    any(map((time.monotonic() + 0.5).__lt__, iter(time.monotonic, None)))


@needs_gil
@pytest.mark.parametrize(
    ("run", "hold"), [(asyncio.run, hold_with_sleep), (uvloop.run, hold_with_sleep), (asyncio.run, hold_the_gil)]
)
def test_blocked_within_the_window(run, hold):
    async def handler():
        hold()

    async def main():
        async with Monitor(interval=None, window=3, blocking=0.3) as monitor:
            await asyncio.create_task(handler())
            await asyncio.sleep(0.05)
            return [monitor.sample() for _ in range(4)]

    for _ in range(3):  # on a busy machine, a call that keeps the GIL can begin in the middle of a check, unseen
        samples = run(main())
        if verdicts(samples[0]) == [("blocked", "handler")]:
            break
    assert [*map(verdicts, samples)] == [[("blocked", "handler")]] * 2 + [[]] * 2
    site = samples[0][0]
    assert (site.kind, site.alive, site.started, name(site.stack[-1])) == ("blocking", 0, 1, hold.__name__)
    assert site.seconds >= 0.3


@needs_gil
def test_blocked_under_trio():
    async def handler():
        hold_with_sleep()

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(handler)
        for _ in range(10):
            time.sleep(0.04)
            await trio.sleep(0)

    with Monitor(interval=None, blocking=0.3) as monitor:
        trio.run(main)
        site, *others = monitor.sample()
    assert (verdicts([site, *others]), site.started, name(site.at)) == ([("blocked", "handler")], 1, "hold_with_sleep")


@needs_gil
def test_blocked_now_in_a_callback_of_a_loop_that_is_older():
    def callback():
        assert leave.wait(60)

    async def main():
        started.set()
        await asyncio.to_thread(leave.wait)

    started, leave, found = threading.Event(), threading.Event(), []
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_until_complete, args=[main()])
    thread.start()
    started.wait()
    try:
        with Monitor(interval=0.01, blocking=0.1, on_finding=lambda site: (found.append(site), leave.set())):
            loop.call_soon_threadsafe(callback)
            thread.join()
    finally:
        leave.set()
        loop.run_until_complete(loop.shutdown_default_executor())
        loop.close()
    assert [(site.verdict, name(site), site.alive) for site in found] == [("blocked", "callback", 1)]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_many_short_steps_are_not_blocked(run):
    async def step():
        time.sleep(0.02)

    async def main():
        async with Monitor(interval=None, blocking=0.4) as monitor:
            await asyncio.gather(*(step() for _ in range(30)))
            for _ in range(30):
                asyncio.get_running_loop().call_soon(time.sleep, 0.02)
            for _ in range(3):
                await asyncio.sleep(0)
                time.sleep(0.15)
            return monitor.sample()

    assert verdicts(run(main())) == []


HOLDINGS = """
import asyncio, collections, functools, leakguard

cache, recent, background, finished, counts = {}, collections.deque(maxlen=10**6), set(), [], []

class Bus:
    def __init__(self):
        self.listeners, self.queues = [], []

@functools.lru_cache(maxsize=10**6)
def bounded(key):
    return b"x" * 10_000

async def job():
    pass

async def follow(queue):
    await queue.get()

async def main():
    bus = Bus()
    with leakguard.Monitor(interval=None, window=5, blocking=None) as monitor:
        for number in range(300):
            cache[number] = b"x" * 10_000
            bus.listeners.append(lambda number=number: number)
            bus.queues.append(asyncio.Queue())
            background.add(asyncio.create_task(follow(bus.queues[-1])))
            finished.append(asyncio.create_task(job()))
            recent.append(bounded(number))
            await asyncio.sleep(0)
            if number % 25 == 0:
                counts.append(number)
                sites = monitor.sample()
    for site in sites:
        if site.verdict:
            print("!", site.verdict, site.kind, site.function, site.held_by)

asyncio.run(main())
"""


@needs_gil
def test_containers_that_grow_with_memory_and_the_holder_of_finished_tasks(project):
    project.write("service.py", HOLDINGS)
    result = project.python("service.py")
    listeners = "__main__.main.<locals>.bus.listeners"
    assert {line for line in result.output.splitlines() if line.startswith("!")} == {
        "! growing object __main__.cache __main__.cache",
        f"! growing object {listeners} {listeners}",
        "! growing task __main__.follow None",
        "! retained task __main__.job __main__.finished",
    }


def test_a_container_that_grows_while_memory_does_not(project):
    project.write(
        "service.py",
        """
        import leakguard

        seen = []
        with leakguard.Monitor(interval=None, window=5) as monitor:
            for _ in range(12):
                seen += [None] * 50
                assert not any(site.verdict for site in monitor.sample())
        """,
    )
    assert project.python("service.py").status == 0


@needs_gil
async def test_ps_shows_a_large_sites_lines_a_librarys_line_and_with_v_every_stack(monitor, spawn):
    async def many():
        await event.wait()

    event, library = asyncio.Event(), {"__name__": "library"}
    exec(compile("async def follow(event): await event.wait()", "/opt/site-packages/library.py", "exec"), library)
    for coroutine in (poll(), *(each for _ in range(10) for each in (many(), library["follow"](event)))):
        spawn(coroutine)
    await settle()
    overview = await asyncio.to_thread(ps.read, os.getpid())
    brief, verbose = ("\n".join(text.report(overview, verbose=each)) for each in (False, True))
    assert "await event.wait()" in brief
    assert "now at      site-packages/library.py:1 in library.follow\n  waiting on  asyncio.Event.wait" in brief
    assert ("await asyncio.sleep(1000)" in brief, "await asyncio.sleep(1000)" in verbose) == (False, True)


def test_what_a_service_keeps_for_each_client_that_stays_is_not_growing(project):
    project.write(
        "service.py",
        """
        import socket, leakguard

        class Client:
            def __init__(self, connection):
                self.connection, self.buffer, self.headers = connection, b"x" * 100_000, dict.fromkeys(range(50))

        listener, clients, peers = socket.create_server(("127.0.0.1", 0)), [], []
        with leakguard.Monitor(interval=None, window=5) as monitor:
            for number in range(120):
                peers.append(socket.create_connection(listener.getsockname()))
                clients.append(Client(listener.accept()[0]))
                assert number % 10 or not any(site.verdict for site in monitor.sample())
        """,
    )
    assert project.python("service.py").status == 0


def test_a_containers_verdict_stays_while_it_is_idle_and_ends_once_it_only_replaces_items(project):
    project.write(
        "service.py",
        """
        import leakguard

        def after(additions):
            for _ in range(12):
                for _ in range(additions):
                    cache.append(b"x" * 10_000 + b"%d" % len(cache))
                del cache[:-240]
                sites = monitor.sample()
            print([site.function for site in sites if site.verdict])

        cache = []
        with leakguard.Monitor(interval=None, window=5) as monitor:
            after(20), after(0), after(20)
        """,
    )
    lines = [line for line in project.python("service.py").output.splitlines() if line.startswith("[")]
    assert lines == ["['__main__.cache']", "['__main__.cache']", "[]"]
