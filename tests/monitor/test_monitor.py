"""`Monitor`, as a service uses it."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import gc
import logging
import subprocess
import sys
import sysconfig
import threading
import time
import weakref

import anyio
import pytest
import trio
import uvloop

import leakguard
from leakguard import Monitor
from leakguard._monitor.census import Population

proves = pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="nothing is proved without the GIL"
)


async def poll():
    await asyncio.sleep(1000)


async def read(queue=None):
    await (queue or asyncio.Queue()).get()


async def job(*held):
    pass


def park(event):
    event.wait()


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def site_of(function, sites):
    (site,) = [site for site in sites if site.function == f"{function.__module__}.{function.__qualname__}"]
    return site


@pytest.fixture
async def spawn():
    """Starts tasks from one line, and keeps their handles until they end."""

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
    with Monitor(interval=None, window=5, on_finding=found.append) as monitor:
        yield monitor
    assert not any("internal error" in record.getMessage() for record in caplog.get_records("call"))


async def test_a_site_says_what_how_many_and_where(monitor, spawn):
    before = time.monotonic()
    tasks = [spawn(poll()) for _ in range(3)]
    for _ in range(1000):
        await spawn(job())
    tasks.pop().cancel()
    await settle()
    least, sites = time.monotonic(), monitor.sample()
    site = site_of(poll, sites)
    assert (site.kind, site.alive, site.started, site.verdict, site.exempt) == ("task", 2, 3, None, False)
    assert (site.waiting_on, site.stack[0].function) == ("asyncio.sleep", site.function)
    assert site.origin == site.created_by
    assert site.created_by.function.endswith("spawn.<locals>.spawn")
    assert site.callers[0].function.endswith("test_a_site_says_what_how_many_and_where")
    assert (least - before) / 2 < site.oldest < time.monotonic() - before
    assert (site_of(job, sites).alive, site_of(job, sites).started) == (0, 1000)
    with pytest.raises(dataclasses.FrozenInstanceError):
        site.alive = 0


async def test_each_line_is_a_site_and_what_is_older_has_no_creator(spawn):
    spawn(poll())
    async with Monitor(interval=None) as monitor:
        spawn(poll())
        other = asyncio.create_task(poll())
        sites = [site for site in monitor.sample() if site.function.endswith(".poll")]
        other.cancel()
    assert sorted((site.alive, site.started, bool(site.created_by)) for site in sites) == [
        (1, 0, False),
        (1, 1, True),
        (1, 1, True),
    ]


async def test_growing_is_reported_once(monitor, spawn, found, caplog):
    verdicts = []
    for _ in range(8):
        spawn(poll())
        await settle()
        verdicts.append(site_of(poll, monitor.sample()).verdict)
    assert verdicts == [None] * 4 + ["growing"] * 4
    assert [(site.verdict, site.alive) for site in found] == [("growing", 5)]
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("leakguard.monitor", logging.WARNING)
    assert f"growing: 5 tasks of {found[0].function}" in record.getMessage()


async def test_load_that_rises_with_turnover_is_not_growing(monitor, spawn, found):
    for load in range(1, 20):
        tasks = [spawn(poll()) for _ in range(load)]
        await settle()
        monitor.sample()
        for task in tasks:
            task.cancel()
    assert found == []


@proves
async def test_stuck_follows_what_can_be_reached(monitor, spawn, found):
    queues = [asyncio.Queue() for _ in range(3)]
    tasks = [spawn(read(queue)) for queue in queues]
    await settle()
    assert site_of(read, monitor.sample()).verdict is None
    del queues[1:]
    site = site_of(read, monitor.sample())
    assert (site.verdict, site.stuck, site.alive, site.waiting_on) == ("stuck", 2, 3, "asyncio.Queue.get")
    tasks[1].cancel()
    await settle()
    assert site_of(read, monitor.sample()).stuck == 1
    assert found == [site]


@proves
async def test_a_deadlock_that_is_broken_is_no_longer_stuck(monitor, spawn):
    async def cross(first, second):
        async with first:
            await asyncio.sleep(0)
            with contextlib.suppress(asyncio.CancelledError):
                await second.acquire()
            await poll()

    a, b = asyncio.Lock(), asyncio.Lock()
    tasks = spawn(cross(a, b)), spawn(cross(b, a))
    del a, b
    await settle()
    assert site_of(cross, monitor.sample()).stuck == 2
    tasks[0].cancel()
    await settle()
    assert site_of(cross, monitor.sample()).stuck == 0
    tasks[1].cancel()
    await settle()


@proves
async def test_background_samples_get_round_to_every_task(spawn):
    loop, found = asyncio.get_running_loop(), asyncio.Queue()
    async with Monitor(interval=0.01, on_finding=lambda site: loop.call_soon_threadsafe(found.put_nowait, site)):
        shared = asyncio.Queue()
        for number in range(1500):
            spawn(read(None if number == 1400 else shared))
        site = await asyncio.wait_for(found.get(), 60)
    assert (site.verdict, site.stuck, site.alive) == ("stuck", 1, 1500)


def test_a_main_task_that_waits_for_ever_is_not_stuck(monitor):
    async def main():
        asyncio.get_running_loop().call_soon(look, {asyncio.current_task()})
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    def look(tasks):
        sites.extend(monitor.sample())
        tasks.pop().cancel()

    sites = []
    asyncio.run(main())
    assert (site_of(main, sites).alive, site_of(main, sites).verdict) == (1, None)


@pytest.mark.parametrize(("room", "verdicts"), [(1000, ["retained"]), (6, [])])
async def test_retained(monitor, spawn, found, room, verdicts):
    kept = []
    for _ in range(12):
        kept = [*kept, *(spawn(job()) for _ in range(3))][-room:]
        await settle()
        site = site_of(job, monitor.sample())
    assert ([site.verdict for site in found], site.retained, site.alive) == (verdicts, min(room, 36), 0)


async def test_garbage_that_awaits_the_collector_is_not_retained(monitor, spawn, found):
    thresholds = gc.get_threshold()
    gc.set_threshold(10**9)
    try:
        for _ in range(12):
            cycle = [spawn(job())]
            cycle.append(cycle)
            await settle()
            monitor.sample()
    finally:
        gc.set_threshold(*thresholds)
    assert found == []


def test_threads_jobs_and_processes(monitor):
    def blocked():
        began.set()
        leave.wait()

    began, leave = threading.Event(), threading.Event()
    threads = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool, subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        pool.submit(blocked), pool.submit(park, leave)
        began.wait()
        for _ in range(5):
            threads.append(threading.Thread(target=leave.wait))
            threads[-1].start()
            sites = monitor.sample()
        leave.set()
    for thread in threads:
        thread.join()
    seen = {
        (site.kind, site.function.rpartition(".")[2], site.alive, site.verdict) for site in sites if site.created_by
    }
    assert seen == {
        ("thread", "wait", 5, "growing"),
        ("thread", "blocked", 1, None),
        ("thread", "park", 0, None),
        ("thread", "_worker", 0, None),
        ("process", "cat", 1, None),
    }
    assert [site for site in monitor.sample() if site.alive and site.created_by] == []


@pytest.mark.parametrize("backend", ["asyncio", "uvloop", "trio"])
def test_tasks_of_a_loop_on_another_thread(monitor, backend):
    async def child():
        await anyio.sleep(1000)

    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(child)
            await anyio.wait_all_tasks_blocked()
            ready.set()
            leave.wait()  # the loop is blocked
            group.cancel_scope.cancel()

    ready, leave = threading.Event(), threading.Event()
    runners = {"asyncio": lambda: asyncio.run(main()), "uvloop": lambda: uvloop.run(main())}
    thread = threading.Thread(target=runners.get(backend, lambda: trio.run(main)))
    thread.start()
    ready.wait()
    sites = monitor.sample()
    leave.set()
    thread.join()
    assert (site_of(child, sites).alive, site_of(child, sites).created_by.function[-4:]) == (3, "main")
    assert (site_of(child, monitor.sample()).alive, site_of(child, sites).started) == (0, 3)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="no eager tasks")
async def test_eager_tasks(monitor):
    tasks = [asyncio.Task(poll(), loop=asyncio.get_running_loop(), eager_start=True) for _ in range(2)]
    site = site_of(poll, monitor.sample())
    for task in tasks:
        task.cancel()
    assert (site.alive, site.started) == (2, 2)


async def test_a_tracers_wrapper_hides_no_function(monitor, spawn):
    def factory(loop, coroutine, **options):
        async def traced():
            return await coroutine

        return asyncio.Task(traced(), loop=loop, **options)

    loop = asyncio.get_running_loop()
    loop.set_task_factory(factory)
    for _ in range(2):
        spawn(poll())
        await spawn(job())
    loop.set_task_factory(None)
    sites = monitor.sample()
    assert (site_of(poll, sites).alive, site_of(job, sites).started) == (2, 2)
    assert site_of(poll, sites).created_by.function.endswith(".spawn")


async def test_an_exemption_holds_while_its_sites_together_are_within_max(tmp_path, spawn, found):
    file = tmp_path / "exemptions.toml"
    file.write_text("[[exemption]]\nfunction = '*.poll'\nmax = 6\nreason = 'One for each shard.'")
    async with Monitor(interval=None, window=3, exemptions=file, on_finding=found.append) as monitor:
        other, seen = asyncio.create_task(poll()), []
        for _ in range(6):
            spawn(poll())
            await settle()
            site = next(site for site in monitor.sample() if site.function.endswith("poll") and site.callers)
            seen.append((site.verdict, site.exempt, len(found)))
        other.cancel()
    assert seen[-2:] == [("growing", True, 0), ("growing", False, 1)]


@proves
async def test_nothing_is_kept_alive(monitor, spawn):
    class Owner:
        async def read(self):
            await read()

    owner = Owner()
    task = spawn(owner.read())
    await settle()
    assert site_of(Owner.read, monitor.sample()).stuck == 1
    task.cancel()
    await settle()
    references = weakref.ref(owner), weakref.ref(task)
    del owner, task
    gc.collect()
    assert [reference() for reference in references] == [None, None]


async def test_a_callback_that_raises_stops_nothing(spawn, caplog):
    async with Monitor(interval=None, window=2, on_finding=lambda site: 1 / 0) as monitor:
        for _ in range(3):
            spawn(poll())
            sites = monitor.sample()
    assert site_of(poll, sites).verdict == "growing"
    assert "ZeroDivisionError" in caplog.text


def test_its_own_bug_is_logged_once_and_not_raised(monkeypatch, caplog):
    with Monitor(interval=None) as monitor:
        monkeypatch.setattr(Population, "count", lambda *args, **options: 1 / 0)
        assert monitor.sample() == monitor.sample() == []
    assert caplog.text.count("bug in leakguard itself") == 1


async def test_it_restarts_afresh_and_leaves_no_thread(spawn):
    monitor, before = Monitor(), threading.enumerate()
    for _ in range(2):
        monitor.start()
        monitor.start()
        await spawn(job())
        assert site_of(job, monitor.sample()).started == 1
        monitor.stop()
        monitor.stop()
        assert threading.enumerate() == before
    with pytest.raises(RuntimeError, match="not running"):
        monitor.sample()


async def test_two_monitors_and_a_block_at_once(monitor, spawn):
    spawn(poll())
    async with Monitor(interval=None) as inner, leakguard.find_leaks(grace=0) as leaks:
        spawn(poll())
        assert sum(site.started for site in inner.sample()) == 1
    spawn(poll())
    assert (site_of(poll, monitor.sample()).started, len(leaks)) == (3, 1)


@pytest.mark.parametrize(
    "setting",
    [{"interval": 0}, {"interval": "soon"}, {"window": 1}, {"window": 2.5}, {"on_finding": job}, {"exemptions": "nil"}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=r"interval|window|on_finding|nil"):
        Monitor(**setting)


def test_alone_in_a_program(project):
    """No session is open before it, as one is in these tests."""
    project.write(
        "service.py",
        """
        import asyncio, subprocess, sys, threading, leakguard, tqdm

        async def poll():
            try:
                await asyncio.sleep(1000)
            finally:
                print("cancelled as usual")

        async def main():
            older = asyncio.create_task(poll())
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
                monitor.start()
                newer = asyncio.create_task(poll())
                tqdm.tqdm(disable=True)
                await asyncio.sleep(0)
                for site in monitor.sample():
                    print(site.function, site.alive, site.created_by and site.created_by.line, site.exempt)

        monitor = leakguard.Monitor()
        asyncio.run(main())
        assert "pytest" not in sys.modules
        """,
    )
    result = project.python("service.py")
    lines = result.output.splitlines()
    assert result.status == 0
    assert lines.count("cancelled as usual") == 2
    assert {"__main__.poll 1 None False", "__main__.poll 1 15 False", "__main__.main 1 None False"} <= set(lines)
    assert {"threading.Event.wait 1 None False", "cat 1 None False"} <= set(lines)
    assert [line.split()[-1] for line in lines if line.startswith("tqdm")] == ["True"]
    assert len(lines) == 8
