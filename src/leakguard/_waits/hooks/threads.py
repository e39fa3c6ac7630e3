"""What a thread is waiting on, as far as its frames show it."""

import _queue
import _thread
import re
import threading
from asyncio import AbstractEventLoop
from types import FrameType
from typing import Any

from leakguard._cpython import anyio, names, stacks
from leakguard._cpython.places import USER, module_of, role_of, variables
from leakguard._waits import wait
from leakguard._waits.hooks.frames import attributes_on_line, called_at
from leakguard._waits.hooks.tasks import is_future, wait_on_future
from leakguard._waits.wait import CurrentWait

_ACTIVE: dict[int, Any] = vars(threading)["_active"]
_Thread = type(threading.main_thread()).__mro__[-2]  # tests may have replaced `threading.Thread` by a mock
MAIN_IDENT = threading.main_thread().ident
# What waits on a `Condition`, by qualified name.
_PRIMITIVES = {
    "Condition.wait": wait.CONDITION,
    "Event.wait": wait.EVENT,
    "Semaphore.acquire": wait.PERMIT,
    "Barrier.wait": wait.BARRIER,
    "Queue.get": wait.ITEM,
    "Queue.put": wait.ROOM,
    "Queue.join": wait.DRAINED,
    "Future.result": wait.FUTURE,
    "Future.exception": wait.FUTURE,
}
_TRIO_WORKER = ("trio._core._thread_cache", "WorkerThread._work")
_TEST_TOOLS = ("execnet", "xdist", "pytest_timeout", "pytest_rerunfailures")
_HANDLERS = {("pytest_timeout", "handler"), ("asyncio.runners", "_on_sigint"), ("trio._core._ki", "handler")}
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle", "_pydev_bundle", "debugpy", "pudb")


def is_thread(thing: object) -> bool:
    return names.is_a(thing, _Thread)


def with_ident(ident: int) -> Any:
    """Its `Thread`, or else the ident itself."""
    return _ACTIVE.get(ident, ident)


def ident_of(thread: Any) -> int | None:
    """None if it is not running."""
    if type(thread) is int:
        return thread
    ident: int | None = names.stored(thread, "_ident")
    return ident if _ACTIVE.get(ident or 0) is thread else None


def name_of(thread: object) -> str | None:
    """The name that its starter gave it, if any."""
    name = names.stored(thread, "_name")
    return (
        name
        if type(name) is str and not re.match(r"(Main)?Thread(-\d|$)|Dummy-|ThreadPoolExecutor-|asyncio_\d", name)
        else None
    )


def is_any_starting() -> bool:
    return bool(vars(threading)["_limbo"])


def timer_function(thread: object) -> Any:
    return names.stored(thread, "function") if type(thread).__name__ == "Timer" else None


def serves_test_runner(thread: object, frames: list[FrameType]) -> bool:
    """Whether it only carries xdist's messages or counts down for pytest-timeout, and so wakes no test."""
    function = timer_function(thread)
    modules = [module_of(frame) for frame in frames if role_of(frame) == USER]
    modules += [] if function is None else [names.of_callable(function).function]
    return bool(modules) and all(module.partition(".")[0] in _TEST_TOOLS for module in modules)


def inside_test_runner(frames: list[FrameType]) -> list[FrameType]:
    """Without pytest and whatever started it."""
    outer = [index for index, frame in enumerate(frames) if module_of(frame).startswith(("pluggy.", "_pytest."))]
    return frames[outer[-1] + 1 :] if outer else frames


def before_signal(frames: list[FrameType]) -> list[FrameType]:
    """Without the handler of a timeout or of Ctrl-C that is running on top of them."""
    handlers = (index for index, frame in enumerate(frames) if (module_of(frame), frame.f_code.co_name) in _HANDLERS)
    kept = frames[: next(handlers, None)]
    while kept and module_of(kept[-1]) == "leakguard._cpython.patches":  # our hook on that handler
        kept.pop()
    return kept


def is_in_debugger(frames: list[FrameType]) -> bool:
    return any(module_of(frame).partition(".")[0] in _DEBUGGERS for frame in frames)


def loop_in(frames: list[FrameType]) -> Any:
    """The asyncio loop that these frames are running. uvloop has no frames, so there it is our hook or a runner."""
    for frame in reversed(frames):
        if frame.f_code.co_name in ("_run_once", "run_forever") or _is(frame, "asyncio.runners", "Runner.run"):
            known = variables(frame)
            for loop in (known.get("loop"), known.get("self"), names.stored(known.get("self"), "_loop")):
                if names.is_a(loop, AbstractEventLoop):
                    return loop
    return None


def main_future_in(frames: list[FrameType]) -> Any:
    """What the innermost loop is being run until, if its frames show that."""
    for frame in reversed(frames):
        if frame.f_code.co_name == "run_until_complete" or _is(frame, "asyncio.runners", "Runner.run"):
            known = variables(frame)
            return next((each for name in ("f", "future", "task") if is_future(each := known.get(name))), None)
    return None


def is_in_trio(frames: list[FrameType]) -> bool:
    return any(_is(frame, "trio._core._run", "unrolled_run") for frame in frames)


def hosts_trio(frames: list[FrameType]) -> bool:
    """anyio's test runner makes trio a guest of the test's thread."""
    return any(_is(frame, "anyio._backends._trio", "TestRunner._call_in_runner_task") for frame in frames)


def job_future_in(frames: list[FrameType]) -> Any:
    """The future of the job that a pool's worker is running."""
    jobs = (
        variables(frame).get("self") for frame in frames if _is(frame, "concurrent.futures.thread", "_WorkItem.run")
    )
    return names.stored(next(jobs, None), "future")


def owner_of(lock: object) -> int | None:
    """The ident of the thread that holds an `RLock`."""
    found = re.search(r"owner=(\d+)", repr(lock)) if type(lock) is _thread.RLock else None
    return int(found[1]) or None if found else None


def is_threads_lock(thing: object) -> bool:
    return type(thing) in (_thread.LockType, _thread.RLock) or type(thing).__module__ == "threading"


def wait_of(ident: int, frames: list[FrameType]) -> CurrentWait:
    """`frames` are outermost first. A wait for a loop or for trio's I/O has that loop or manager as its `on`."""
    top = frames[-1]
    if (polled := _polled_by(frames)) is not None:
        return CurrentWait(wait.POLL, polled, polled, (), True)
    is_idle_worker = _is(top, "concurrent.futures.thread", "_worker") and "get" in attributes_on_line(top)
    if is_idle_worker or _is(top, *_TRIO_WORKER):
        return CurrentWait(wait.JOB, None, None, (), True)
    if _is(top, "threading", "Condition.wait"):
        return _on_condition(frames)
    for frame in frames[-2:]:
        if _is(frame, "threading", "Thread.join") and module_of(top) == "threading":
            known = variables(frame)
            is_blocked = known.get("timeout", 0) is None and _stays(ident_of(known.get("self")))
            return CurrentWait(wait.OTHERS, None, known.get("self"), (known.get("self"),), is_blocked)
    if type(lock := called_at(top, "__enter__", "acquire")) is _thread.LockType:
        return CurrentWait(wait.LOCK, lock, lock, (), lock.locked())
    if type(lock) is _thread.RLock:
        return CurrentWait(wait.LOCK, lock, lock, (), owner_of(lock) not in (None, ident))
    if type(queue := called_at(top, "get")) is _queue.SimpleQueue:
        return CurrentWait(wait.ITEM, queue, queue, (), queue.empty())
    return CurrentWait(wait.UNKNOWN)


def _stays(ident: int | None) -> bool:
    """Whether the thread is running, and is none of the workers that anyio and trio retire once they are idle."""
    frames = stacks.of_thread(ident) if ident is not None else []
    return bool(frames) and not any(anyio.is_worker_frame(frame) or _is(frame, *_TRIO_WORKER) for frame in frames)


def _polled_by(frames: list[FrameType]) -> Any:
    top = frames[-1]
    if module_of(top).startswith("trio._core._io_") and top.f_code.co_name == "get_events":
        return variables(top).get("self")
    in_selector = module_of(top) == "selectors" and len(frames) > 1 and frames[-2].f_code.co_name == "_run_once"
    in_compiled = top.f_code.co_name == "run_forever" and module_of(top).startswith("leakguard._")
    return loop_in(frames) if in_selector or in_compiled or _is(top, "asyncio.runners", "Runner.run") else None


def _on_condition(frames: list[FrameType]) -> CurrentWait:
    known = dict(variables(frames[-1]))
    token = known.get("waiter")
    waiters = names.stored(known.get("self"), "_waiters") or ()
    is_idle_worker = any(map(anyio.is_worker_frame, frames)) and not anyio.job_in(frames)
    is_untimed = known.get("timeout", 0) is None or is_idle_worker  # at its timeout, that only retires
    is_blocked = is_untimed and any(each is token for each in [*waiters])
    found = CurrentWait(wait.CONDITION, known.get("self"), token, (), is_blocked)
    for frame in reversed(frames[:-1]):
        if hosts_trio([frame]):
            return found._replace(primitive=wait.FUTURE, on=variables(frame).get("outcome_holder"))
        if module_of(frame) not in ("threading", "queue", "concurrent.futures._base"):
            break
        if (primitive := _PRIMITIVES.get(frame.f_code.co_qualname)) is wait.FUTURE:
            future = variables(frame).get("self")  # the call clears it as it ends
            found = CurrentWait(wait.FUTURE) if future is None else wait_on_future(future)
            return found._replace(token=token, is_blocked=is_blocked)
        if primitive is not None:
            found = found._replace(primitive=primitive, on=variables(frame).get("self"))
    return found


def _is(frame: FrameType, module: str, qualname: str) -> bool:
    return frame.f_code.co_qualname == qualname and module_of(frame) == module
