"""Real time, whatever tests have mocked or frozen."""

import _thread
import functools
import time
from collections.abc import Callable


class Real:
    """Kept in a class, where freezegun's scan of module attributes does not reach."""

    # freezegun leaves clock_gettime alone, so this is real even if we are imported under a freeze.
    clock: Callable[[], float] = (
        functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC).__call__
        if hasattr(time, "clock_gettime")
        else time.monotonic
    )
    lock = _thread.allocate_lock
    start_thread = _thread.start_new_thread

    @staticmethod
    def sleep(seconds: float) -> None:
        lock = Real.lock()
        with lock:
            lock.acquire(timeout=seconds)
