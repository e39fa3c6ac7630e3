"""Threads of the `threading` module, the workers of thread pools among them."""

import sys
import threading
from _thread import get_ident
from concurrent.futures import Future
from types import FrameType
from typing import Any, NamedTuple

from leakguard._observe import names, stacks
from leakguard._observe.kinds.base import Kind, Sighting
from leakguard._observe.kinds.pools import Pool, Pools
from leakguard._observe.ledger import Origin, Table, Tag, next_serial
from leakguard._observe.lineage import BLOCKS, Lineage
from leakguard._observe.originals import Real
from leakguard._observe.patches import Patches
from leakguard._observe.places import USER, Place, module_of, role_of

_INTERNALS: dict[str, Any] = vars(threading)
# Found by name, since tests may have replaced `threading.Thread` by a mock.
_Thread, _Timer = _INTERNALS["_MainThread"].__base__, _INTERNALS["Timer"]

HELPERS = frozenset(
    {  # Each serves a loop, pool, queue or process, and ends with it. If that leaked, it is reported instead.
        "asyncio.base_events.BaseEventLoop._do_shutdown",
        "asyncio.unix_events.ThreadedChildWatcher._do_waitpid",
        "asyncio.unix_events._ThreadedChildWatcher._do_waitpid",
        "concurrent.futures.process._ExecutorManagerThread.run",
        "multiprocessing.pool.Pool._handle_results",
        "multiprocessing.pool.Pool._handle_tasks",
        "multiprocessing.pool.Pool._handle_workers",
        "multiprocessing.queues.Queue._feed",
        "multiprocessing.resource_sharer._ResourceSharer._serve",
        "subprocess.Popen._readerthread",
        "uvloop.loop.Loop._do_shutdown",
    }
)
ANYIO_WORKER = "anyio._backends._asyncio.WorkerThread.run"
TRIO_WORKER = "trio._core._thread_cache.WorkerThread._work"
POOL_WORKER = "concurrent.futures.thread._worker"


class Started(NamedTuple):
    """The `detail` of a thread's origin."""

    at: float
    function: str
    pool: Pool | None
    is_plugins: bool


everywhere = threading.enumerate  # bound now, since tests mock it


def with_ident(ident: int) -> Any:
    return _INTERNALS["_active"].get(ident)


def _ident_of(thread: object) -> Any:
    """Like `names.stored`, which is too slow for a look at every change of test or fixture."""
    return object.__getattribute__(thread, "__dict__").get("_ident")


def starting() -> list[Any]:
    return list(_INTERNALS["_limbo"])


def is_running(thread: object) -> bool:
    """Not `is_alive`, which subclasses override, or break with an attribute called `_stop`."""
    return any(each is thread for each in starting()) or with_ident(_ident_of(thread)) is thread


def frames_of(thread: object) -> list[FrameType]:
    return stacks.of_thread(_ident_of(thread))


def target_of(thread: object) -> names.Target:
    if names.is_a(thread, _Timer) and (callback := names.stored(thread, "function")) is not None:
        return names.of_callable(callback)
    return names.of_runnable(thread, _Thread)


def job_in(frames: list[FrameType]) -> Any:
    """The work item that an executor's worker is running, if it is."""
    for frame in frames:
        if frame.f_code.co_qualname == "_WorkItem.run" and module_of(frame) == "concurrent.futures.thread":
            return frame.f_locals.get("self")
    return None


def job_target(item: Any) -> names.Target:
    function, args = item.task[:2] if hasattr(item, "task") else (item.fn, item.args)  # `task` from Python 3.14
    return names.of_callable(function, args)


def is_busy_cache_worker(thread: Any, function: str) -> bool:
    """anyio and trio keep idle threads for reuse. Only one that is still in a job can be a leak."""
    if function == ANYIO_WORKER:
        return bool(thread.queue.unfinished_tasks > thread.stopping)  # the order to stop is in the queue too
    worker = getattr(getattr(thread, "_target", None), "__self__", None)
    if worker is None or worker in getattr(getattr(worker, "_thread_cache", None), "_idle_workers", ()):
        return False
    handed_over = getattr(worker, "_job", None) is not None
    # Not all of `_handle_job`: the worker is still in there for a moment after its caller has the result.
    return handed_over or any(frame.f_code.co_name == "capture" for frame in frames_of(thread))


def describe(thread: object, target: names.Target | None = None) -> Sighting | None:
    frames = frames_of(thread)
    target = target or target_of(thread)
    if target.function in (ANYIO_WORKER, TRIO_WORKER, "multiprocessing.pool.worker"):
        job = _job_of_cache_worker(frames)
        if job is None and target.function != "multiprocessing.pool.worker":
            return None
        target = job or target
    shown = stacks.from_entry(frames, target.function)
    waiting_on = None
    if names.is_a(thread, _Timer) and not shown:
        waiting_on = "threading.Timer"
    elif shown and target.function != POOL_WORKER:
        waiting_on = stacks.library_call(shown) or stacks.builtin_call(shown[-1])
    return Sighting(
        target,
        str(names.stored(thread, "_name")),
        [Place.of(frame) for frame in shown],
        waiting_on,
        stacks.stop_method(target, shown),
        daemon=bool(names.stored(thread, "_daemonic")),
    )


def _job_of_cache_worker(frames: list[FrameType]) -> names.Target | None:
    for frame in frames:
        if Place.of(frame).function == ANYIO_WORKER and (job := frame.f_locals.get("func")) is not None:
            return names.of_callable(job)
        if frame.f_code.co_name == "worker_fn" and (job := frame.f_locals.get("sync_fn")) is not None:
            return names.of_callable(job)
        if role_of(frame) == USER:
            return names.Target(Place.of(frame).function, False)
    return None


class Threads(Kind):
    name = "thread"

    def __init__(self, patches: Patches, lineage: Lineage, pools: Pools) -> None:
        self.table = Table()
        self._lineage, self._pools = lineage, pools
        self.cache_workers: dict[int, Origin] = {}  # by their first serial
        lineage.thread_origin = self._current_origin
        patches.before(_Thread, "start", self._starting)

    def is_live(self, origin: Origin, thing: Any) -> bool:
        started: Started = origin.detail
        if not is_running(thing) or (started.pool is not None and started.pool.is_default):
            return False
        return started.function not in (ANYIO_WORKER, TRIO_WORKER) or is_busy_cache_worker(thing, started.function)

    def target(self, origin: Origin, thing: Any) -> names.Target:
        return names.Target(origin.detail.function, False)

    def describe(self, origin: Origin, thing: Any) -> Sighting | None:
        if origin.detail.pool is None:
            return describe(thing)
        job = job_in(frames_of(thing))
        if job is not None and not job.future.done():
            return None  # it is judged when that job is
        sighting = describe(thing, names.Target(POOL_WORKER, True))
        return sighting and sighting._replace(likely_fix="concurrent.futures.ThreadPoolExecutor.shutdown")

    def future_of(self, thing: Any) -> "Future[None]":
        """It is done only if the thread raises. The hook that `threading` calls then is still called."""
        future: Future[None] = Future()
        report = names.stored(thing, "_invoke_excepthook")

        def raised(thread: object) -> None:
            future.set_exception(sys.exception())
            report(thread)

        object.__setattr__(thing, "_invoke_excepthook", raised)
        return future

    def describe_job(self, origin: Origin, item: object, target: names.Target) -> Sighting | None:
        for thread in list(_INTERNALS["_active"].values()):
            if job_in(frames_of(thread)) is item and (sighting := describe(thread, target)) is not None:
                return sighting._replace(stands_for=self.table.of(thread))
        return None

    def census(self, tag: Tag) -> None:
        """A cached worker serves many tests, so it is put down to the one that left it busy."""
        for key, origin in self.cache_workers.copy().items():  # other threads add to it meanwhile
            thread = origin()
            if thread is None or (_ident_of(thread) is not None and not is_running(thread)):
                self.cache_workers.pop(key, None)
            elif not is_busy_cache_worker(thread, origin.detail.function):
                origin.tag = None
            elif origin.tag is None:
                origin.tag, origin.serial = self._without_bystanders(tag, thread), next_serial()
                self.table.add(id(thread), origin)

    @staticmethod
    def _without_bystanders(tag: Tag, thread: object) -> Tag:
        """A block does not answer for a job that another task handed to anyio meanwhile."""
        if all(blame.watch.whole_run for blame in tag):
            return tag
        for frame in frames_of(thread):
            if Place.of(frame).function == ANYIO_WORKER and (context := frame.f_locals.get("context")) is not None:
                return tuple(blame for blame in tag if blame.watch.whole_run or blame in context.get(BLOCKS, ()))
        return tag

    def _starting(self, thread: object) -> None:
        if _ident_of(thread) is not None:
            return  # a second start, which is about to raise
        origin = self._lineage.trace(thread)
        function = target_of(thread).function
        pool = self._pools.enlist(origin) if function == POOL_WORKER else None
        origin.detail = Started(Real.clock(), function, pool, is_plugins=origin.tag is None)
        if function in (ANYIO_WORKER, TRIO_WORKER):
            self.cache_workers[origin.serial] = origin
            origin.tag = None
        elif function in HELPERS:
            origin.tag = None
        self.table.add(id(thread), origin)

    def _current_origin(self) -> Origin | None:
        """The origin that this thread passes on: its job's, if it is running one."""
        thread = with_ident(get_ident())
        origin = None if thread is None else self.table.of(thread)
        if origin is None or origin.detail.pool is not None:
            job = job_in(stacks.of_thread(get_ident()))
            if job is not None:
                return self._pools.thread_jobs.of(job)
        return origin
