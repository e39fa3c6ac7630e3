"""What `threading`, anyio and trio keep private about threads."""

import sys
import threading
from collections.abc import Callable
from contextvars import Context
from types import FrameType
from typing import Any

from leakguard._cpython import anyio, names, stacks, tracers
from leakguard._cpython.places import USER, Place, role_of, variables

_INTERNALS: dict[str, Any] = vars(threading)
# Found through another class, since tests may have replaced `threading.Thread` by a mock.
Thread, _Timer = type(threading.main_thread()).__mro__[-2], _INTERNALS["Timer"]
everywhere, MAIN = threading.enumerate, threading.main_thread()  # bound now, since tests mock them
Event = threading.Event
_CONDITION_WAIT = threading.Condition.wait.__code__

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
CACHE_WORKERS = (anyio.WORKER, "trio._core._thread_cache.WorkerThread._work")
POOL_WORKER = "concurrent.futures.thread._worker"


def with_ident(ident: int) -> Any:
    return _INTERNALS["_active"].get(ident)


def ident_of(thread: object) -> Any:
    """None until it runs. Like `names.stored`, which is too slow to call at every change of test or fixture."""
    return object.__getattribute__(thread, "__dict__").get("_ident")


def name_of(thread: object) -> str:
    return str(names.stored(thread, "_name"))


def is_daemon(thread: object) -> bool:
    return bool(names.stored(thread, "_daemonic"))


def is_foreign(thread: object) -> bool:
    """Whether `threading` only made this object for a thread that it did not start."""
    return type(thread).__name__ == "_DummyThread"


def foreign_idents() -> set[int]:
    return stacks.of_other_threads().keys() - {ident_of(each) for each in everywhere() if not is_foreign(each)}


def is_timer(thread: object) -> bool:
    return names.is_a(thread, _Timer)


def starting() -> list[Any]:
    return list(_INTERNALS["_limbo"].copy())


def is_running(thread: object) -> bool:
    """Not `is_alive`, which subclasses override, or break with an attribute called `_stop`."""
    if thread is None:
        return False
    return any(each is thread for each in starting()) or with_ident(ident_of(thread)) is thread


def frames_of(thread: object) -> list[FrameType]:
    return stacks.of_thread(ident_of(thread))


def target_of(thread: object) -> names.Target:
    if is_timer(thread) and (callback := names.stored(thread, "function")) is not None:
        return names.of_callable(callback)
    return tracers.target_of_runnable(thread, Thread, tracers.installed())


def arguments_of(thread: object) -> list[object]:
    arguments = names.stored(thread, "_args")
    return list(arguments) if type(arguments) in (tuple, list) else []


def on_error(thread: object, hook: Callable[[BaseException], None]) -> None:
    """Call `hook` if the thread raises, and then `threading.excepthook` as usual."""
    report = names.stored(thread, "_invoke_excepthook")

    def raised(thread: object) -> None:
        hook(sys.exception())  # type: ignore[arg-type]
        report(thread)

    object.__setattr__(thread, "_invoke_excepthook", raised)


def waits_for_job(frame: FrameType) -> bool:
    """Whether a pool's worker, whose innermost frame this is, has nothing to do."""
    return frame.f_code.co_name == "_worker"


def condition_wait(frame: FrameType) -> tuple[object, Callable[[], bool]] | None:
    """If a thread's innermost frame waits on a `Condition`: the timeout, and a check that nobody has notified it."""
    known = dict(variables(frame)) if frame.f_code is _CONDITION_WAIT else {}
    if "waiter" not in known:
        return None
    waiter, waiters = known["waiter"], names.stored(known["self"], "_waiters")
    return known["timeout"], lambda: waiter in waiters


def is_busy_cache_worker(thread: Any, function: str) -> bool:
    """anyio and trio keep idle threads for reuse. Only one that is still in a job can be a leak."""
    if function == anyio.WORKER:
        return anyio.is_busy(thread)
    worker = getattr(getattr(thread, "_target", None), "__self__", None)
    if worker is None or worker in getattr(getattr(worker, "_thread_cache", None), "_idle_workers", ()):
        return False
    handed_over = getattr(worker, "_job", None) is not None
    # Not all of `_handle_job`: the worker is still in there for a moment after its caller has the result.
    return handed_over or any(frame.f_code.co_name == "capture" for frame in frames_of(thread))


def job_of_cache_worker(frames: list[FrameType]) -> names.Target | None:
    if (job := anyio.job_in(frames).get("func")) is not None:
        return names.of_callable(job)
    for frame in frames:
        if frame.f_code.co_name in ("run", "worker_fn") and (job := variables(frame).get("sync_fn")) is not None:
            return names.of_callable(job)
        if role_of(frame) == USER:
            return names.Target(Place.of(frame).function, False)
    return None


def context_of_cache_worker(thread: object) -> Context | None:
    """The context of the task that gave anyio's worker its job."""
    return anyio.job_in(frames_of(thread)).get("context")
