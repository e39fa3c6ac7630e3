"""What Python waits for as it exits."""

import atexit
import contextlib
import gc
import io
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from leakguard._cpython.real import Real, keep_for_ever

_FROM_MAIN, _FROM_THREADING, _FROM_DAEMON = 1, 3, 6  # _PyThreadState_WHENCE_*
_UNDISTURBED = 0.1
_THREADING: dict[str, Any] = vars(threading)


class _Forgetful(set[object]):
    def add(self, element: object) -> None:
        pass


def replace_shutdown(replacement: Callable[[Callable[[], None]], None]) -> None:
    """At exit, call `replacement(begin)` in place of the join of all threads. `begin` does the rest of that step."""
    original, pid = _THREADING["_shutdown"], os.getpid()  # Python looks it up by name as it exits

    def begin() -> None:
        _THREADING["_thread_shutdown"], _THREADING["_shutdown_locks"] = lambda: None, _Forgetful()
        original()

    _THREADING["_shutdown"] = lambda: replacement(begin) if os.getpid() == pid else original()


def forget_worker(thread: object) -> None:
    """Keep `concurrent.futures` from joining it. It still ends once its queue is empty."""
    queues = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {})
    if (queue := queues.pop(thread, None)) is not None:
        queue.put(None)


def forget_process(process: object) -> None:
    """Keep `multiprocessing` from joining it."""
    vars(multiprocessing.process)["_children"].discard(process)


def forget_threads() -> None:
    """Make daemons of all other threads. From 3.15, Python spins at exit until only daemons are left."""
    if sys.version_info < (3, 15):
        return
    import ctypes

    class ThreadState(ctypes.Structure):
        """How `PyThreadState` begins."""

        _fields_ = [(name, ctypes.c_void_p) for name in ("prev", "next", "interp", "eval_breaker")]
        _fields_ += [(name, ctypes.c_int) for name in ("status", "holds_gil", "gil_requested", "whence")]

    ours = ThreadState.from_address(ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))())
    if ours.whence != _FROM_MAIN:
        return  # the layout has changed
    interval = sys.getswitchinterval()
    # A thread that got the GIL could end, and free its state as we read it. Once we have taken the GIL afresh, none
    # asks for it within the interval. We may wait as long ourselves, for each thread that is busy.
    sys.setswitchinterval(_UNDISTURBED)
    Real.sleep(2 * interval)
    try:
        address = ours.prev  # newer threads come first
        while address:
            if (state := ThreadState.from_address(address)).whence == _FROM_THREADING:
                state.whence = _FROM_DAEMON
            address = state.prev
    finally:
        sys.setswitchinterval(interval)


def run_exit_hooks() -> None:
    atexit._run_exitfuncs()


def instances_of(cls: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]


def unbuffer_output() -> None:
    """Python aborts if it freezes a thread that holds the lock of a buffered stream, and then flushes that stream."""
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it is closed, or no real file
            keep_for_ever(stream := getattr(sys, name))
            raw = io.FileIO(stream.fileno(), "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, stream.errors, write_through=True))
            stream.flush()
