"""Gets the watchdog its turns at the interpreter, and tells why one came late.

A thread must hand over the interpreter only when another has waited for a whole switch interval. Work that lets go of
it for an instant now and then, to log a line or read a file, starts that wait anew, and has it back before a waiter
on another core has woken. So the watchdog could be passed over for seconds.

A short switch interval makes that rare. But it also interleaves the program's own threads more finely, so beside those
it is used only once a step has been seen to be long and busy. There the watchdog waits on the loop's core instead,
which often wins a first turn. That is the dearer way: each look drives the loop to another core, with cold caches. So
in a program with one thread it does that only once it has been kept waiting for long.

An interval of 10 microseconds would win every turn. But the loop's thread would take the interpreter back as soon, and
move on in the middle of each look, which then blames the wrong line.
"""

import _thread
import math
import sys
import threading

from leakguard._cpython.patches import Function, Patches
from leakguard._kinds.blocking.hooks import meters

_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)
_get_interval, _set_interval = sys.getswitchinterval, sys.setswitchinterval
_count_threads = _thread._count  # without the main one, so 1 is the watchdog alone
_USUAL, _SHORT = 0.005, 1e-6 * 251  # switch intervals; the second is one that no program sets
_SPARE_WAITS = 3
_LONG_WAIT = 0.05
_SLOWEST_WAKING = 4  # in switch intervals, on a busy machine


def turn_length() -> float:
    """For how long a thread that has just got the interpreter is sure to keep it."""
    return _get_interval() if _HAS_GIL() else math.inf


class Turns:
    """Its public methods are for the watchdog's thread. Any thread may read the property."""

    def __init__(self, patches: Patches) -> None:
        self._core: int | None = None  # to which this thread is bound
        self._cores: set[int] = set()  # those that it had before
        self._waits = 0
        self._was_kept_waiting = False
        self._before = _USUAL  # the program's own switch interval, while ours is set
        self._is_thread_starting = False  # it is not counted until it runs
        patches.before(threading.Thread, "start", self._thread_starts)
        patches.wrap(sys, "getswitchinterval", self._as_it_was)

    def _thread_starts(self, thread: object) -> None:
        self._is_thread_starting = True
        self._restore()

    def _as_it_was(self, original: Function) -> Function:
        def getswitchinterval() -> object:
            return self._before if (interval := original()) == _SHORT else interval

        return getswitchinterval

    @property
    def follows_the_loop(self) -> bool:
        return self._was_kept_waiting or _count_threads() != 1

    def ask(self, core: int | None, urgently: bool) -> None:
        """`core` is where the loop was last seen."""
        if not _HAS_GIL():
            return
        alone, self._is_thread_starting = _count_threads() == 1 and not self._is_thread_starting, False
        if (core := core if self.follows_the_loop else None) != self._core:
            self._cores, self._core = self._cores or meters.allowed_cores(), core
            meters.move_to(self._cores if core is None else {core})
        if not (urgently or alone):
            self._restore()
        elif (before := _get_interval()) > _SHORT:
            self._before = before
            _set_interval(_SHORT + 1e-7)

    def account_for(self, elapsed: float) -> tuple[float, bool]:
        """For how long since its last turn this thread can have been waiting, and whether it was passed over.

        Behind a call that holds the interpreter, a waiter wakes once in each switch interval. It wakes more often if
        it is passed over, and not at all while the process or the machine stands still.
        """
        if (total := meters.waits()) is None:
            return math.inf, False
        waits, self._waits, interval = total - self._waits, total, _get_interval()
        passed_over = _HAS_GIL() and waits > elapsed / interval + _SPARE_WAITS
        self._was_kept_waiting |= passed_over and elapsed > _LONG_WAIT
        return waits * max(interval, _USUAL) * _SLOWEST_WAKING, passed_over

    def reset(self) -> None:
        self._restore()
        self._core, self._cores, self._waits = None, set(), 0

    def _restore(self) -> None:
        if _get_interval() == _SHORT:
            _set_interval(self._before + 1e-7)  # it is rounded down to microseconds
