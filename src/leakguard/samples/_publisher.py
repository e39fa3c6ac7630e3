"""Pushes an event system's stored events to a sink."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from leakguard.samples import _callbacks, _checks
from leakguard.samples._event import Event
from leakguard.samples._event_system import EventSystem
from leakguard.service import Service

_log = logging.getLogger("leakguard.samples")


class EventPublisher(Service):
    """Calls ``await sink(batch)`` every ``interval`` seconds in which there are events, and as it stops.

    It neither starts nor stops ``events``.
    """

    def __init__(
        self,
        events: EventSystem,
        sink: Callable[[list[Event]], Awaitable[object]],
        *,
        interval: float = 2.0,
        timeout: float = 2.0,
    ) -> None:
        self.events = _checks.instance("events", events, EventSystem)
        self.published = 0
        """Events that the sink took."""
        self.lost = 0
        """Events in batches on which the sink raised or timed out. Retrying could let one bad event block the rest."""
        self._sink = _checks.function("sink", sink)
        self._interval = _checks.seconds("interval", interval)
        self._timeout = _checks.seconds("timeout", timeout)
        self._unsent: list[Event] = []

    async def on_start(self) -> None:
        self._drain: asyncio.Task[object] | None = None
        self._publishing = self.spawn(self._publish(), name="event publisher")

    async def on_drain(self) -> None:
        self._drain = asyncio.current_task()
        self._publishing.cancel()  # so that the sink never gets two batches at once
        await asyncio.wait([self._publishing])
        await self._push()

    async def on_stop(self) -> None:
        # Sends what came after the drain, or everything if a failure skipped it. A drain that was cancelled has
        # used up the stop's time, so its batch waits for a restart.
        if not (self._drain and self._drain.cancelling()):
            await self._push()

    async def _publish(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            await self._push()

    async def _push(self) -> None:
        await self.events.flush()
        # Kept until the sink has answered, so that a batch which the stop interrupts is sent again.
        self._unsent += self.events.collect()
        if not self._unsent:
            return
        try:
            await _callbacks.call(self._sink, list(self._unsent), timeout=self._timeout)
        except Exception:
            self.lost += len(self._unsent)
            _log.warning("the sink failed, and %d events were not published", len(self._unsent), exc_info=True)
        else:
            self.published += len(self._unsent)
        self._unsent = []
