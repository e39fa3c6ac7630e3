"""Runs a loop that is about to close with its clock moved on to each timer, in place of waiting for that timer.

This is only right while its tasks depend on nothing outside the loop, so every call that they make is watched. Before
the first that could show the real time or the system, we sleep for all that was skipped. From there on everything is
as if we had waited all along.
"""

import asyncio
import signal
import time
from asyncio.selector_events import BaseSelectorEventLoop
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from leakguard._cpython import calls, loops
from leakguard._cpython.real import Real

_LOOP_TIME = asyncio.BaseEventLoop.time
_SPINS = 50  # turns without a wait, after which the loop is simply busy


class Hurry:
    """For one grace of one loop. `skipped` is how far the loop's clock is ahead."""

    def __init__(self, loop: Any) -> None:
        self.skipped = 0.0
        self._loop = loop
        self._allowed = (
            isinstance(loop, BaseSelectorEventLoop)
            and type(loop).time is _LOOP_TIME
            and "time" not in vars(loop)
            and type(time.monotonic) is BuiltinFunctionType  # not frozen
        )

    def is_possible(self, seconds: float) -> bool:
        """Whether the loop waits only for timers, of which one is due within `seconds`."""
        alarm = signal.getitimer(signal.ITIMER_REAL)[0] if hasattr(signal, "getitimer") else 0
        return (
            self._allowed
            and not 0 < alarm <= self.skipped + seconds
            and loops.waits_only_for_timers(self._loop)
            and loops.idle_for(self._loop) <= seconds
            and "select" not in getattr(self._loop._selector, "__dict__", ["select"])
        )

    def turn(self) -> None:
        """Once time has been skipped, every turn must be watched."""
        if not calls.Watcher(self.pay_back).run(lambda: loops.turn(self._loop)):
            self.pay_back()

    def run(self, seconds: float, goes_on: Callable[[], bool]) -> None:
        """Run the loop for up to `seconds` by its own clock, while it waits only for timers and `goes_on()`."""
        loop, selector = self._loop, self._loop._selector
        watcher, clock, watched, spins = calls.Watcher(self.pay_back), time.monotonic, selector.get_map(), 0
        end = clock() + self.skipped + seconds

        def select(timeout: float | None) -> list[object]:
            nonlocal spins
            watcher.rest()
            spins = 0 if timeout else spins + 1
            is_in_time = timeout is not None and clock() + self.skipped + timeout <= end
            if is_in_time and spins <= _SPINS and self._allowed and len(watched) == 1 and goes_on():
                self.skipped += timeout or 0
            else:
                loop.stop()
            watcher.resume()
            return []

        loop.time, selector.select = lambda: clock() + self.skipped, select
        try:
            if not watcher.run(lambda: loops.run(loop)) or spins > _SPINS:
                self.pay_back()
        finally:
            del selector.select

    def pay_back(self) -> None:
        """Let real time catch up, and skip no more."""
        self._allowed = False
        if self.skipped:
            Real.sleep(self.skipped)
            self.skipped = 0.0
