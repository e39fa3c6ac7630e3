"""The event history."""

from leakguard.samples._event import Event


class Ring:
    """Keeps the latest ``size`` events. Ids count up from 0 and are never reused."""

    def __init__(self, size: int) -> None:
        self.next_id = 0
        self._size = size
        self._slots: list[Event] = []  # grows on demand: most rings never fill

    def append(self, event: Event) -> None:
        if len(self._slots) < self._size:
            self._slots.append(event)
        else:
            self._slots[self.next_id % self._size] = event
        self.next_id += 1

    def read(self, start: int, count: int | None = None) -> dict[int, Event]:
        """Return up to ``count`` events by id, from ``start`` or else from the oldest that is left."""
        first = max(start, self.next_id - len(self._slots))
        end = self.next_id if count is None else min(first + count, self.next_id)
        return {event_id: self._slots[event_id % self._size] for event_id in range(first, end)}
