"""What can still wake a loop, a run of trio or the whole process from outside its tasks."""

import _signal  # type: ignore[import-not-found]
import gc
import math
import weakref
from typing import Any

from leakguard._cpython import loops, names, timers

_FOR_EVER = 1e9  # seconds. uvloop shortens an infinite sleep to a hundred years.
# These handlers only end a run or a test, so no test that waits for one would pass.
_ENDERS = ("_signal.default_int_handler", "asyncio.runners.", "trio._core._ki.", "pytest_timeout.", "leakguard._")


def is_loop_idle(loop: Any, *, on_main_thread: bool) -> bool:
    """Whether a running loop has no callback, timer or descriptor, so that only another thread can wake it."""
    handles = timers.scheduled(loop)
    if handles is None or loops.is_busy(loop) is not False:
        return False
    for handle in handles:
        is_ours = names.of_callable(timers.call_of(handle)[0]).function.startswith("leakguard._")
        if not is_ours and handle.when() - loop.time() < _FOR_EVER:
            return False
    if not loops.is_compiled(loop):
        return loops.waits_only_for_timers(loop)
    # Beside the handle for other threads, uvloop has one for signals while it runs on the main thread.
    return loops.libuv_activity(loop) == 1 + on_main_thread + len(handles)


def is_trio_idle(runner: Any) -> bool:
    """The same. One task always reads the socket by which other threads wake the run."""
    if runner.runq or runner.deadlines._active or runner.waiting_for_idle or runner.entry_queue.queue:
        return False
    io = runner.io_manager.statistics()
    waiting = [getattr(io, f"tasks_waiting{sort}", 0) for sort in ("", "_read", "_write", "_overlapped")]
    return sum(waiting) <= 1 and not getattr(io, "monitors", 0) and runner.clock_autojump_threshold == math.inf


def callers_of(loop: object) -> list[Any]:
    """The parts of a loop that lead to its timers, callbacks and protocols. Its async generators run only in tasks."""
    parts = gc.get_referents(loop)
    parts += [value for part in parts if type(part) is dict and "_asyncgens" in part for value in part.values()]
    return [
        part
        for part in parts
        if type(part) is not weakref.WeakSet and not (type(part) is dict and "_asyncgens" in part)
    ]


def users_signal_handlers() -> dict[int, Any]:
    handlers = {number: _signal.getsignal(number) for number in _signal.valid_signals()}
    return {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and not names.of_callable(handler).function.startswith(_ENDERS)
    }


def is_alarm_set(handlers: dict[int, Any]) -> bool:
    """Whether a timer will call one of these handlers."""
    return hasattr(_signal, "getitimer") and _signal.SIGALRM in handlers and _signal.getitimer(0)[0] > 0
