"""What the system knows of a thread's time. A meter that the system lacks returns None."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType

from leakguard._cpython.real import Real, get_ident

_system = sys.modules[os.name]  # blockbuster and pyfakefs replace the functions of `os`, and not these


class Meters:
    """Kept in a class, where freezegun's and pyfakefs's scans of module attributes do not reach."""

    # `perf_counter` is the cheapest clock, but it is a fake if we were imported under a freeze.
    now: Callable[[], float] = time.perf_counter if type(time.perf_counter) is BuiltinFunctionType else Real.clock
    thread_cpu, process_cpu = time.thread_time, time.process_time
    read_clock = getattr(time, "clock_gettime", None)
    cpu_clock_of = getattr(time, "pthread_getcpuclockid", None)
    open, read, close = _system.open, _system.read, _system.close


def shared_cpu_meter() -> Callable[[], float] | None:
    """A meter of this thread's CPU time that other threads can read. macOS and Windows have none."""
    if Meters.read_clock is None or Meters.cpu_clock_of is None:
        return None
    return partial(Meters.read_clock, Meters.cpu_clock_of(get_ident()))


def time_queued() -> float | None:
    """How long this thread has waited for a core, in all."""
    try:
        descriptor = Meters.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            fields = Meters.read(descriptor, 1024).split()
        finally:
            Meters.close(descriptor)
    except OSError:
        return None
    return int(fields[1]) / 1e9 if fields else None


if sys.platform == "linux":
    from resource import RUSAGE_THREAD, getrusage

    def times_asleep() -> int | None:
        """How often this thread has gone to sleep."""
        return getrusage(RUSAGE_THREAD).ru_nvcsw

else:

    def times_asleep() -> int | None:
        return None
