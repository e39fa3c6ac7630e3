"""Waiting across loops, and knowing who must not wait."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import types
from collections.abc import Generator

# The starts and stops that are waiting for the current code, which therefore must not wait for them. A context
# variable, so that it follows a hook through gather(), shield() and the hooks of the services that it owns.
holding_up: contextvars.ContextVar[tuple[Latch, ...]] = contextvars.ContextVar("leakguard.service", default=())


class Latch:
    """An event that is set once, and that any number of loops can wait for."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}

    def set(self) -> None:
        self.is_set = True
        for event, loop in self._waiters.copy().items():
            with contextlib.suppress(RuntimeError):  # that waiter's loop has closed
                loop.call_soon_threadsafe(event.set)

    async def wait(self, timeout: float | None) -> None:
        event = asyncio.Event()
        # Listed first and checked second, the reverse of set(), so that no wake-up falls between the two.
        self._waiters[event] = loop = asyncio.get_running_loop()
        timer = None if timeout is None else loop.call_later(timeout, event.set)
        try:
            if not self.is_set:
                await event.wait()
        finally:
            del self._waiters[event]
            if timer:
                timer.cancel()


def also_holding_up(latch: Latch) -> tuple[Latch, ...]:
    return (*(other for other in holding_up.get() if not other.is_set), latch)


@types.coroutine
def pause() -> Generator[None, None, None]:
    """Give the loop one turn, whatever a test has put in the place of ``asyncio.sleep``."""
    yield
