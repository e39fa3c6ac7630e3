"""Keeps a partition's queues and applications, and clears away those that are no longer needed."""

import asyncio
import time
from collections.abc import Callable, Iterable

from leakguard.samples import _checks
from leakguard.samples._event import Event
from leakguard.samples._event_system import EventSystem
from leakguard.samples._queue_tree import QueueTree
from leakguard.service import Service

_DAY = 24 * 60 * 60.0


class PartitionManager(Service):
    """Two workers: one removes empty queues, the other expired applications. The data survives a restart.

    Removals are reported to ``events``, if given, which it neither starts nor stops.
    """

    def __init__(
        self,
        *,
        events: EventSystem | None = None,
        queue_interval: float = 10.0,
        application_interval: float = _DAY,
        retention: float = 3 * _DAY,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._events = None if events is None else _checks.instance("events", events, EventSystem)
        self._queue_interval = _checks.seconds("queue_interval", queue_interval)
        self._application_interval = _checks.seconds("application_interval", application_interval)
        self._retention = _checks.seconds("retention", retention)
        self._clock = _checks.function("clock", clock)
        self._tree = QueueTree()
        self._active: dict[str, str] = {}  # application -> queue
        self._completed: dict[str, float] = {}  # application -> when it expires

    async def on_start(self) -> None:
        self.spawn(self._clean_root(), name="root cleaner")
        self.spawn(self._clean_expired(), name="expired-application cleaner")

    @property
    def queues(self) -> dict[str, str]:
        """Each queue's path and its status: ``managed``, ``draining`` or ``unmanaged``."""
        return self._tree.statuses()

    @property
    def applications(self) -> dict[str, str]:
        """Each application's name and its status: ``active`` or ``completed``."""
        return dict.fromkeys(self._active, "active") | dict.fromkeys(self._completed, "completed")

    def configure(self, queues: Iterable[str]) -> None:
        """Make these queues and their ancestors the managed ones. Those that were, and are not listed, drain."""
        if isinstance(queues, str):
            raise TypeError(f"queues must be a collection of paths, such as [{queues!r}], not one string")
        self._tree.configure(queues)

    def add_application(self, name: str, queue: str) -> None:
        """Put an application in a queue. A queue that does not exist is made, unmanaged."""
        if _checks.text("name", name) in self._active:
            raise ValueError(f"application {name!r} is already active, in {self._active[name]}")
        self._tree.enter(queue, name)
        self._active[name] = queue
        self._completed.pop(name, None)

    def complete_application(self, name: str) -> None:
        """Take an application out of its queue. It stays on record for ``retention`` seconds."""
        if name not in self._active:
            raise LookupError(f"no active application is named {name!r}")
        self._tree.leave(self._active.pop(name), name)
        self._completed[name] = self._clock() + self._retention

    def remove_empty_queues(self) -> list[str]:
        """Remove empty unmanaged and draining queues now, children first, and return their paths."""
        return self._report("queue.removed", self._tree.remove_empty())

    def remove_expired_applications(self) -> list[str]:
        """Forget the applications whose retention is over now, and return their names."""
        now = self._clock()
        expired = [name for name, expiry in self._completed.items() if expiry <= now]
        for name in expired:
            del self._completed[name]
        return self._report("application.expired", expired)

    def _report(self, kind: str, subjects: list[str]) -> list[str]:
        if self._events is not None:
            for subject in subjects:
                self._events.add(Event(kind, subject))
        return subjects

    async def _clean_root(self) -> None:
        while True:
            await asyncio.sleep(self._queue_interval)
            self.remove_empty_queues()

    async def _clean_expired(self) -> None:
        while True:
            await asyncio.sleep(self._application_interval)
            self.remove_expired_applications()
