"""Takes events from code that must not wait, and hands them to the history, the publisher and subscribers."""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import AsyncIterator

import anyio

from leakguard.samples import _checks
from leakguard.samples._event import Event
from leakguard.samples._ring import Ring
from leakguard.samples._subscription import Feed, Subscription
from leakguard.service import Service, State


class EventSystem(Service):
    """One dispatcher, and a forwarder for each subscriber. The history and the store survive a restart."""

    def __init__(
        self,
        *,
        channel_size: int = 100_000,
        history_size: int = 100_000,
        store_size: int = 1_000,
        subscriber_buffer: int = 1_000,
        message_limit: int = 1_024,
    ) -> None:
        self.dropped = 0
        """Events that :meth:`add` refused."""
        self.unstored = 0
        """Events that found the publisher's store full. They are in the history all the same."""
        self._channel_size = _checks.whole("channel_size", channel_size)
        self._store_size = _checks.whole("store_size", store_size)
        self._subscriber_buffer = _checks.whole("subscriber_buffer", subscriber_buffer)
        self._message_limit = _checks.whole("message_limit", message_limit)
        self._ring = Ring(_checks.whole("history_size", history_size))
        self._store: list[Event] = []
        # Not a memory stream: that hands an item straight to a waiting receiver, where flush() could not reach it.
        self._channel: collections.deque[Event] = collections.deque()
        self._forwarders: dict[Feed, asyncio.Task[None]] = {}

    async def on_start(self) -> None:
        self._added = asyncio.Event()
        self.spawn(self._dispatch(), name="event dispatcher")

    async def on_stop(self) -> None:
        self._forwarders.clear()  # their callbacks have done it already, unless their loop was closed under them
        await self.flush()

    def add(self, event: Event) -> bool:
        """Queue an event without ever blocking. Return False, and count a drop, if full or not running."""
        _checks.instance("event", event, Event)
        if self.state is not State.RUNNING or len(self._channel) >= self._channel_size:
            self.dropped += 1
            return False
        if len(event.message) > self._message_limit:
            event = dataclasses.replace(event, message=event.message[: self._message_limit])
        self._channel.append(event)
        self._added.set()
        return True

    async def flush(self) -> None:
        """Return once every event added so far has been dispatched."""
        goal = self._ring.next_id + len(self._channel)
        # Far less than a buffer in each turn of the loop, so that a burst evicts no subscriber who keeps reading.
        batch = max(1, self._subscriber_buffer // 10)
        while self._ring.next_id < goal:
            for _ in range(min(batch, len(self._channel))):
                self._deliver(self._channel.popleft())
            await asyncio.sleep(0)

    def history(self, start: int = 0, count: int | None = None) -> dict[int, Event]:
        """Return up to ``count`` events by id, from id ``start`` or else from the oldest that is left."""
        if count is not None:
            _checks.whole("count", count, minimum=0)
        return self._ring.read(_checks.whole("start", start, minimum=0), count)

    def collect(self) -> list[Event]:
        """Empty the publisher's store, and return what was in it."""
        events, self._store = self._store, []
        return events

    @contextlib.asynccontextmanager
    async def subscribe(self, history: int | None = None) -> AsyncIterator[Subscription]:
        """Follow events for the length of a block: the latest ``history`` (by default all), then live ones."""
        start = 0 if history is None else self._ring.next_id - _checks.whole("history", history, minimum=0)
        _checks.running(self)
        # No await between reading the history and joining the live events, so none is missed or seen twice.
        feed = Feed(list(self._ring.read(start).values()), self._subscriber_buffer)
        forwarder = self._forwarders[feed] = self.spawn(feed.forward(), name="event forwarder")
        forwarder.add_done_callback(lambda _: self._release(feed))
        try:
            yield feed
        finally:
            forwarder.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([forwarder])

    def _release(self, feed: Feed) -> None:
        self._forwarders.pop(feed, None)
        feed.close()

    async def _dispatch(self) -> None:
        while True:
            await self._added.wait()
            self._added.clear()
            await self.flush()

    def _deliver(self, event: Event) -> None:
        self._ring.append(event)
        if len(self._store) < self._store_size:
            self._store.append(event)
        else:
            self.unstored += 1
        for feed in [feed for feed in self._forwarders if not feed.offer(event)]:
            feed.evicted = True
            self._forwarders.pop(feed).cancel()
