"""The real clock, locks and files, whatever tests have mocked or frozen."""

import _thread
import contextlib
import functools
import io
import os
import sys
import time
from asyncio.events import _get_running_loop, _set_running_loop
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

get_ident, getframe = _thread.get_ident, sys._getframe
RLock: TypeAlias = _thread.RLock
running_loop: Callable[[], Any] = _get_running_loop
set_running_loop = _set_running_loop
FREE_THREADED = "t" in getattr(sys, "abiflags", "") or "free-threading" in sys.version
OWN_THREADS: dict[int, int] = {}  # the native ids, by ident, of our threads that touch nothing of the user's


@contextlib.contextmanager
def off_loop() -> Iterator[None]:
    """Hide the running loop from tools such as blockbuster, which raise from any call that would block it."""
    loop = _get_running_loop()
    _set_running_loop(None)
    try:
        yield
    finally:
        _set_running_loop(loop)


def keep_for_ever(thing: object) -> None:
    """Not even the end of the process finalises it."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Real:
    """Kept in a class, where freezegun's and pyfakefs's scans of module attributes do not reach."""

    # freezegun leaves clock_gettime alone, so this is real even if we are imported under a freeze.
    clock: Callable[[], float] = (
        functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC).__call__
        if hasattr(time, "clock_gettime")
        else time.monotonic
    )
    lock = _thread.allocate_lock
    start_thread = _thread.start_new_thread
    file = io.FileIO
    getcwd: Callable[[], str] = sys.modules[os.name].getcwd
    getpid: Callable[[], int] = sys.modules[os.name].getpid

    @staticmethod
    def sleep(seconds: float) -> None:
        if seconds:
            with (lock := Real.lock()), off_loop():
                lock.acquire(timeout=seconds)
