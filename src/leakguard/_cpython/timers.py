"""Reads a loop's timers, and suspends them."""

import asyncio
import contextlib
import gc
import heapq
import math
from asyncio import BaseEventLoop, Future, Handle  # bound now, since tests mock the package's names
from collections.abc import Callable, Iterator
from typing import Any

from leakguard._cpython import loops, names
from leakguard._cpython.nearby import objects_near

_ENDS_A_SLEEP = vars(asyncio.futures).get("_set_result_unless_cancelled")
_DEPTH = 6  # enough to get from `event.set` to a waiter of the event
_NOTICE = 0.1  # seconds before it is due at which one of uvloop's timers is suspended


def scheduled(loop: Any) -> list[Any] | None:
    """The handles of its timers, without the cancelled ones. None if the loop does not show them."""
    if loops.is_compiled(loop):  # it shows them only to the collector
        held = [each for part in gc.get_referents(loop) if type(part) is set for each in [*part]]
        return [each for each in held if type(each).__name__ == "TimerHandle" and not each.cancelled()]
    handles = getattr(loop, "_scheduled", None) if names.is_a(loop, BaseEventLoop) else None
    return None if handles is None else [each for each in [*handles] if not each.cancelled()]


def call_of(handle: Any) -> loops.Callback:
    """A timer's callback and its arguments."""
    if names.is_a(handle, Handle):
        return handle._callback, handle._args or ()
    parts = [part for part in loops.parts_of(handle) if not names.is_a(part, type)]
    return next(filter(callable, parts), None), next((part for part in parts if type(part) is tuple), ())


def sleep_of(handle: Any) -> Any:
    """The future that it resolves, if it is the timer of an `asyncio.sleep`."""
    callback, args = call_of(handle)
    return args[0] if callback is _ENDS_A_SLEEP and args else None


def futures_of(handle: Any) -> Iterator[Any]:
    """The futures and tasks that its callback has at hand, and so may resolve or cancel."""
    return (each for each in objects_near(call_of(handle), depth=_DEPTH) if names.is_a(each, Future))


class Suspension:
    """Keeps some of a loop's timers from firing while the judge runs it. Time stands still for them meanwhile.

    asyncio's are out of its heap only during an iteration, so a thread that takes the loop back finds them all.
    """

    def __init__(self, loop: Any) -> None:
        self.next_in = 0.0  # seconds until a timer that may fire
        self.sleeps: set[int] = set()  # the ids of the futures of suspended sleeps
        self._loop = loop
        self._suspended: dict[int, tuple[Any, float]] = {}  # by id: each handle, and the time that it had left
        self._cancelled: list[tuple[loops.Callback, float]] = []  # the same for uvloop's sleeps

    @contextlib.contextmanager
    def suspending(self, choose: Callable[[], Callable[[Any], bool]]) -> Iterator[None]:
        """Around one iteration. `choose()` returns a test of whether a handle may fire now."""
        self._sort(choose)
        if loops.is_compiled(self._loop):
            self._cancel_those_due()
        elif self._suspended:
            self._loop._scheduled[:] = sorted(each for each in self._loop._scheduled if id(each) not in self._suspended)
        try:
            yield
        finally:
            if self._suspended and not loops.is_compiled(self._loop):
                now = self._loop.time()
                for handle, left in self._suspended.values():
                    handle._when = now + left
                    heapq.heappush(self._loop._scheduled, handle)
        self._sort(choose)

    def end(self) -> None:
        for (callback, args), left in () if self._loop.is_closed() else self._cancelled:
            self._loop.call_soon_threadsafe(self._loop.call_later, max(left, 0.001), callback, *args)

    def _sort(self, choose: Callable[[], Callable[[Any], bool]]) -> None:
        earlier, self._suspended = self._suspended, {}
        handles = scheduled(self._loop)
        self.next_in = 0 if handles is None else math.inf
        if handles:
            now, may_fire = self._loop.time(), choose()
            for handle in handles:
                if may_fire(handle):
                    self.next_in = min(self.next_in, handle.when() - now)
                else:
                    self._suspended[id(handle)] = earlier.get(id(handle)) or (handle, handle.when() - now)
        sleeps = [sleep_of(handle) for handle, _ in self._suspended.values()]
        self.sleeps = {
            id(each) for each in (*sleeps, *(args[0] for (_, args), _ in self._cancelled)) if each is not None
        }

    def _cancel_those_due(self) -> None:
        """uvloop can only cancel a timer. A copy would miss a later `cancel`, so only a sleep is scheduled again."""
        for handle, left in self._suspended.values():
            if handle.when() - self._loop.time() < _NOTICE:
                self._cancelled += [] if sleep_of(handle) is None else [(call_of(handle), left)]
                handle.cancel()


def next_in(loop: Any) -> float:
    """Seconds until its next timer. 0 if the loop does not show them."""
    handles = scheduled(loop)
    return 0 if handles is None else min((each.when() - loop.time() for each in handles), default=math.inf)
