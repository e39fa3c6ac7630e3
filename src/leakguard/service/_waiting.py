"""Waiting across loops, and detecting a wait that would deadlock."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
import types
from collections.abc import Generator

# The latches of the starts and stops that are waiting for the current code. If that code waited for one of them, it
# would deadlock. A context variable, so that tasks which a hook makes with gather() or shield() inherit it.
holding_up: contextvars.ContextVar[tuple[Latch, ...]] = contextvars.ContextVar("leakguard.service", default=())


class Latch:
    """An event that is set once, from any thread, and that any number of loops can wait for."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}

    def set(self) -> None:
        self.is_set = True
        for event, loop in self._waiters.copy().items():
            with contextlib.suppress(RuntimeError):  # that waiter's loop has closed
                loop.call_soon_threadsafe(event.set)

    async def wait(self, timeout: float = math.inf) -> None:
        """Return when it is set, or after ``timeout`` seconds."""
        event = asyncio.Event()
        # Register, then read the flag. set() writes the flag, then reads the waiters, so no wake-up is missed.
        self._waiters[event] = loop = asyncio.get_running_loop()
        timer = None if timeout == math.inf else loop.call_later(timeout, event.set)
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
    """Like ``asyncio.sleep(0)``, but unaffected by a test that patches ``asyncio.sleep``."""
    yield
