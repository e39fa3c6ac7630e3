"""Gets the watchdog its turns at the interpreter, and tells why one came late.

A thread must hand over the interpreter only when another has waited for a whole switch interval. Work that lets go of
it for an instant now and then, to log a line or read a file, starts that wait anew, and has it back before a waiter
on another core has woken. So the watchdog could be passed over for seconds.
"""

import math
import sys

from leakguard._runtime import meters

_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)
_USUAL, _SHORT = 0.005, 0.00025  # switch intervals
_SPARE_WAITS = 3
_SLOWEST_WAKING = 4  # in switch intervals, on a busy machine


class Turns:
    """Only the watchdog's thread uses it."""

    def __init__(self) -> None:
        self._core: int | None = None
        self._waits = 0
        self._shortened: tuple[float, float] | None = None  # the switch interval before, and since

    def ask(self, core: int | None, urgently: bool) -> None:
        """Wait on the core where the loop was last seen, which wins a first turn. That may move the loop's thread."""
        if not _HAS_GIL():
            return
        if core is not None and core != self._core:
            self._core = core
            meters.move_to(core)
        if not urgently:
            self._restore()
        elif self._shortened is None and (before := sys.getswitchinterval()) > _SHORT:
            sys.setswitchinterval(_SHORT)
            self._shortened = before, sys.getswitchinterval()

    def account_for(self, elapsed: float) -> tuple[float, bool]:
        """For how long since its last turn this thread can have been waiting, and whether it was passed over.

        Behind a call that holds the interpreter, a waiter wakes once in each switch interval. It wakes more often if
        it is passed over, and not at all while the process or the machine stands still.
        """
        if (total := meters.waits()) is None:
            return math.inf, False
        waits, self._waits, interval = total - self._waits, total, sys.getswitchinterval()
        passed_over = _HAS_GIL() and waits > elapsed / interval + _SPARE_WAITS
        return waits * max(interval, _USUAL) * _SLOWEST_WAKING, passed_over

    def reset(self) -> None:
        self._restore()
        self._core, self._waits = None, 0

    def _restore(self) -> None:
        if self._shortened is not None:
            (before, since), self._shortened = self._shortened, None
            if sys.getswitchinterval() == since:
                sys.setswitchinterval(before + 1e-7)  # it is rounded down to microseconds
