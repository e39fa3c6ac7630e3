"""What the system knows of a thread's time. Each meter has a neutral answer where the system lacks it."""

import contextlib
import os
import sys
import time
from _thread import get_ident
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType

from leakguard._cpython.real import Real

_system = sys.modules[os.name]  # blockbuster and pyfakefs replace the functions of `os`, and not these


class _Real:
    """Kept in a class, where freezegun's and pyfakefs's scans of module attributes do not reach."""

    open, read, close = _system.open, _system.read, _system.close
    process_time = time.process_time
    clock = getattr(time, "clock_gettime", None)
    clock_of = getattr(time, "pthread_getcpuclockid", None)
    get_cores = getattr(_system, "sched_getaffinity", None)
    set_cores = getattr(_system, "sched_setaffinity", None)


class Clock:
    """It is read twice in each step, and `perf_counter` is the cheapest. It is a fake if imported under a freeze."""

    now: Callable[[], float] = time.perf_counter if type(time.perf_counter) is BuiltinFunctionType else Real.clock


HAS_THREAD_CLOCKS = _Real.clock_of is not None


def process_cpu() -> float:
    return _Real.process_time()


def cpu_meter() -> Callable[[], float]:
    """A meter of this thread's CPU time, which any thread can read. It raises OSError once this one is gone."""
    if _Real.clock is None or _Real.clock_of is None:
        return _Real.process_time
    return partial(_Real.clock, _Real.clock_of(get_ident()))


def _about_this_thread(file: str) -> bytes:
    try:
        descriptor = _Real.open(f"/proc/thread-self/{file}", os.O_RDONLY)
        try:
            return bytes(_Real.read(descriptor, 1024))
        finally:
            _Real.close(descriptor)
    except OSError:
        return b""


def time_queued() -> float | None:
    """How long this thread has waited for a core, in all."""
    fields = _about_this_thread("schedstat").split()
    return int(fields[1]) / 1e9 if fields else None


def current_core() -> int | None:
    fields = _about_this_thread("stat").rpartition(b")")[2].split()
    return int(fields[36]) if fields else None


def allowed_cores() -> set[int]:
    return set() if _Real.get_cores is None else set(_Real.get_cores(0))


def move_to(cores: set[int]) -> None:
    """Bind this thread to these."""
    if _Real.set_cores is not None:
        with contextlib.suppress(OSError):
            _Real.set_cores(0, cores)


if sys.platform == "linux":
    from resource import RUSAGE_THREAD, getrusage

    def waits() -> int | None:
        """How often this thread has gone to sleep."""
        return getrusage(RUSAGE_THREAD).ru_nvcsw

else:

    def waits() -> int | None:
        return None
