"""`check_growth`, called as a user's test calls it."""

import asyncio
import collections
import contextvars
import functools
import gc
import itertools
import logging
import sys
import threading
import types
import weakref
from unittest import mock

import anyio
import pytest

from leakguard import LeakError
from leakguard._holders import rounds, scene, walk
from leakguard.testing import check_growth

serial = itertools.count()
LISTENERS = []


class Request:
    pass


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Our own suite has imported a great deal, and each call would index it and collect it."""
    monkeypatch.setattr(scene, "is_library", lambda module: module == "library")
    monkeypatch.setattr(scene, "modules_in", lambda holds: frozenset([__name__]))
    monkeypatch.setattr(rounds, "_QUICK_PACE", 0)
    monkeypatch.setattr(rounds, "_SLOW_PACE", 0.01)
    gc.freeze()
    yield
    gc.unfreeze()


async def found(action, **options):
    with pytest.raises(LeakError) as caught:
        await check_growth(action, **options)
    return caught.value.leaks


def line_of(leak):
    with open(__file__, encoding="utf-8") as source:
        return source.readlines()[leak.origin.line - 1].strip()


async def test_it_names_the_holder_what_is_held_and_the_line():
    async def subscribe():
        request = Request()
        LISTENERS.append(lambda: request)

    with pytest.raises(LeakError) as caught:
        await check_growth(subscribe)
    LISTENERS.clear()
    (leak,) = caught.value.leaks
    assert (leak.kind, leak.held_by, leak.function) == ("growth", f"{__name__}.LISTENERS", f"{__name__}.LISTENERS")
    assert leak.left == f"each round adds 1 function: {leak.held_by}[…].<locals>.request → Request"
    assert leak.test.endswith("::test_it_names_the_holder_what_is_held_and_the_line")
    assert "LISTENERS.append(lambda: request)" in str(caught.value)


class Site:
    def __init__(self):
        self.seen, self.hooks, self.last, self.error = {}, (), None, ValueError()
        self.by_id, self.in_order, self.audited = {}, [], []
        self.recent, self.pinned = collections.deque(maxlen=10_000), weakref.WeakKeyDictionary()
        self.buckets = [[], [], []]
        self.lookup = functools.cache(lambda request: 1)

    def note(self):
        self.seen[next(serial)] = True

    def hook(self):
        self.hooks += ("name",)

    def link(self):
        request = Request()
        request.previous, self.last = self.last, request

    def reraise(self):
        try:
            raise self.error
        except ValueError:
            pass

    def pin(self):
        request = Request()
        self.pinned[request] = [request]

    def spread(self):
        self.buckets[next(serial) % 3].append(1)

    def cache(self):
        self.lookup(Request())

    def index(self):
        self.by_id[next(serial)] = request = Request()
        self.in_order.append(request)
        self.recent.append(request)
        return request

    def index_and_audit(self):
        self.audited.append(self.index())


@pytest.mark.parametrize(
    ("method", "path", "line"),
    [
        ("note", "site.seen", "self.seen[next(serial)] = True"),
        ("hook", "site.hooks", 'self.hooks += ("name",)'),
        ("link", "site.last", "request.previous, self.last = self.last, request"),
        ("reraise", "site.error.__traceback__", "raise self.error"),
        ("pin", "site.pinned", "self.pinned["),
        ("spread", "site.buckets[…]", "self.buckets["),
        ("cache", "site.lookup", "self.lookup(Request())"),
        ("index", "site.by_id", "self.by_id["),
    ],
)
async def test_each_way_to_grow_is_one_finding(method, path, line):
    site = Site()
    (leak,) = await found(lambda: getattr(site, method)())
    assert leak.held_by == path
    assert line_of(leak).startswith(line)


async def test_two_functions_that_keep_one_object_are_two_causes():
    leaks = await found(Site().index_and_audit)
    assert sorted(leak.held_by.rpartition("Site.")[2] for leak in leaks) == ["audited", "by_id"]
    assert any(leak.left.endswith("Site.in_order") for leak in leaks)


async def test_a_timers_copied_context_is_followed():
    current, timers = contextvars.ContextVar("current"), weakref.WeakSet()

    def serve():
        current.set(Request())
        timers.add(asyncio.get_running_loop().call_later(3600, print))

    (leak,) = await found(serve)
    assert leak.left.endswith("asyncio.get_running_loop()._scheduled[…]._context[current] → Request")
    for timer in timers:
        timer.cancel()


async def test_a_librarys_container_goes_by_its_shortest_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", library := types.ModuleType("library"))
    library.jobs, site = [], Site()
    site.last = types.SimpleNamespace(jobs=library.jobs)
    assert [leak.held_by for leak in await found(lambda: site.last.jobs.append(1))] == ["library.jobs"]


async def test_a_librarys_cache_is_a_finding_only_without_a_bound(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", library := types.ModuleType("library"))
    library.bounded, library.unbounded = functools.lru_cache(9999)(str), functools.cache(str)
    leaks = await found(lambda: library.bounded(next(serial)) + library.unbounded(next(serial)))
    assert [leak.held_by for leak in leaks] == ["library.unbounded"]


async def test_a_holder_that_timers_reach_by_changing_paths_is_found(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", library := types.ModuleType("library"))
    library.jobs, timers = [], weakref.WeakSet()

    def serve():
        library.jobs.append(1)
        for timer in timers:
            timer.cancel()
        way = types.SimpleNamespace(**{f"way{next(serial) % 7}": library.jobs})
        timers.add(asyncio.get_running_loop().call_later(3600, print, way))

    assert [leak.held_by for leak in await found(serve)] == ["library.jobs"]
    for timer in timers:
        timer.cancel()


async def test_work_in_flight_does_not_hide_a_leak_in_the_same_container():
    jobs, calls, finish = set(), itertools.count(1), asyncio.Event()

    def serve():
        for event in (asyncio.Event(), finish):
            jobs.add(job := asyncio.create_task(event.wait()))
            job.add_done_callback(jobs.discard)
        if next(calls) == 205:
            finish.set()

    assert [leak.held_by for leak in await found(serve)] == ["jobs"]
    for job in jobs:
        job.cancel()


async def test_the_line_is_found_on_another_thread():
    site, tracers = Site(), (sys.gettrace(), threading.gettrace())

    def serve():
        thread = threading.Thread(target=site.note)
        thread.start()
        thread.join()

    assert [leak.origin.function.rpartition(".")[2] for leak in await found(serve)] == ["note"]
    assert (sys.gettrace(), threading.gettrace()) == tracers


async def test_what_has_a_bound_or_is_not_the_products_is_no_finding(caplog):
    recent, by_hand, batch, queue = collections.deque(maxlen=9999), [], [], asyncio.Queue(9999)
    price, notify, jobs, by_id = functools.lru_cache(9999)(str), mock.Mock(), set(), {}
    notes, lru = weakref.WeakKeyDictionary(), type("Lru", (collections.OrderedDict,), {})()
    lru.maxsize = 9999

    async def serve():
        recent.append(request := Request())
        notes[request] = [price(next(serial))]
        by_hand.extend([Request()] * 3)
        del by_hand[:-600]
        batch[:] = [*batch, 1] if len(batch) < 150 else []
        queue.put_nowait(1)
        lru[next(serial)] = 1
        notify(request)
        logging.getLogger("shop").warning("%s", request)
        jobs.add(job := asyncio.create_task(asyncio.sleep(0.02)))
        job.add_done_callback(jobs.discard)
        cyclic = Request()
        cyclic.me = cyclic
        by_id[id(cyclic)] = weakref.finalize(cyclic, by_id.pop, id(cyclic))

    await check_growth(serve)
    await asyncio.gather(*jobs)


async def test_only_a_suspect_gets_many_rounds_and_nothing_is_kept():
    site, calls = Site(), itertools.count()
    await check_growth(lambda site=site: next(calls))
    assert next(calls) == 2
    with pytest.raises(LeakError) as caught:
        await check_growth(site.index)
    assert len(site.in_order) > 200
    gc.disable()
    try:
        alive = weakref.ref(site.in_order[-1])
        for holder in (site.by_id, site.in_order, site.recent):
            holder.clear()
        assert (alive(), len(caught.value.leaks)) == (None, 1)
    finally:
        gc.enable()


async def test_allow_excuses_a_path():
    site = Site()
    await check_growth(lambda: site.note(), allow=["site.se*"])
    assert 1 < len(site.seen) < 10


async def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(walk, "_MOST_LEFTOVERS", 100)
    large, site = [Request() for _ in range(5000)], Site()
    with pytest.warns(RuntimeWarning, match="cut short: the heap is too large"):
        await check_growth(lambda: large)
    monkeypatch.setattr(rounds, "_MOST_SECONDS", 0)
    with pytest.warns(RuntimeWarning, match="cut short: .* site.seen was still growing"):
        await check_growth(lambda: site.note())


async def test_an_error_of_the_action_is_passed_on():
    site, tracer = Site(), sys.gettrace()

    def serve():
        site.note()
        assert sys.gettrace() is tracer, "the traced round"

    with pytest.raises(AssertionError, match="the traced round"):
        await check_growth(serve)
    assert sys.gettrace() is tracer


async def test_what_cannot_be_repeated_is_refused():
    def generator():
        yield

    with pytest.raises(TypeError, match="a function to call again and again, not <coroutine"):
        await check_growth(asyncio.sleep(0))
    with pytest.raises(TypeError, match="is a generator function"):
        await check_growth(generator)


def test_it_works_under_trio():
    site = Site()
    assert [leak.held_by for leak in anyio.run(found, lambda: site.note(), backend="trio")] == ["site.seen"]
