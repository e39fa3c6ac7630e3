"""One subscriber's way from the dispatcher to its ``async for``."""

import collections
import contextlib
from typing import Protocol, Self

import anyio

from leakguard.samples._event import Event


class Subscription(Protocol):
    """An async iterator of events. It ends when the service stops or the subscriber is evicted."""

    @property
    def evicted(self) -> bool:
        """Whether it was cut off for falling too far behind."""

    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> Event: ...


class Feed:
    """The dispatcher offers events without waiting; the forwarder does the waiting for the reader."""

    def __init__(self, history: list[Event], buffer: int) -> None:
        self.evicted = False
        self._history = history
        self._buffer = buffer
        self._offered = 0
        self._read = -len(history)  # history does not count against the buffer
        self._inbox, self._incoming = anyio.create_memory_object_stream[Event](buffer)
        self._outbox, self._outgoing = anyio.create_memory_object_stream[list[Event]](0)
        self._batch: collections.deque[Event] = collections.deque()

    def offer(self, event: Event) -> bool:
        """Accept a live event, or return False if the reader is a whole buffer behind."""
        if self._offered - max(self._read, 0) >= self._buffer:
            return False
        self._offered += 1
        self._inbox.send_nowait(event)
        return True

    async def forward(self) -> None:
        batch, self._history = self._history, []
        while True:
            # In batches: a hand-over takes several turns of the loop, too slow to follow a burst event by event.
            with contextlib.suppress(anyio.WouldBlock):
                while True:
                    batch.append(self._incoming.receive_nowait())
            if batch:
                await self._outbox.send(batch)
            batch = [await self._incoming.receive()]

    def close(self) -> None:
        """End the reader's iteration, once the forwarder has ended."""
        for stream in (self._inbox, self._incoming, self._outbox, self._outgoing):
            stream.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._batch:
            try:
                self._batch.extend(await self._outgoing.receive())
            except (anyio.EndOfStream, anyio.ClosedResourceError):
                raise StopAsyncIteration from None
        self._read += 1
        return self._batch.popleft()
