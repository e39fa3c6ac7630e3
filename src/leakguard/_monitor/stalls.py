"""The steps that have held a loop for too long, by the line at which each spent most of its time."""

import collections
from typing import NamedTuple

from leakguard._cpython.places import Place
from leakguard._monitor.lines import LinePicker

LineKey = tuple[int, int]  # a code's id and an offset. A stall holds the code, which keeps the id unique.
_MOST_LINES = 100


class Stall(NamedTuple):
    """The steps that have held a loop at one line. `stack` is that of the longest."""

    at: Place
    stack: list[Place]
    seconds: float
    times: int
    last_seen: float


class SeenStep:
    """A step that has been seen running, and may yet pass the limit."""

    def __init__(self, identity: object, began: float) -> None:
        self.identity, self.began, self.last_seen = identity, began, began
        self.ended: float | None = None  # the loop's thread sets it
        self.sightings: collections.Counter[LineKey] = collections.Counter()
        self.stacks: dict[LineKey, tuple[Place, list[Place]]] = {}
        self.reported_at: LineKey | None = None


class StallLog:
    """One thread writes it."""

    def __init__(self, limit: float, lines: LinePicker) -> None:
        self._limit, self._lines = limit, lines
        self.by_line: dict[LineKey, Stall] = {}

    def observe(self, step: SeenStep, stack: list[Place], now: float) -> None:
        if (at := self._lines.of_places(stack)) is not None:
            line = id(at.code), at.offset
            step.sightings[line] += 1
            step.stacks.setdefault(line, (at, stack))
            self.extend(step, now)

    def extend(self, step: SeenStep, until: float) -> None:
        step.last_seen = max(step.last_seen, until)
        if (seconds := step.last_seen - step.began) < self._limit or not step.sightings:
            return
        is_new = step.reported_at is None
        line = step.reported_at = step.reported_at or step.sightings.most_common(1)[0][0]
        stall = Stall(*step.stacks[line], seconds, 1, step.last_seen)
        if (earlier := self.by_line.get(line)) is not None:
            longest = stall if seconds > earlier.seconds else earlier
            stall = longest._replace(times=earlier.times + is_new, last_seen=step.last_seen)
        elif len(self.by_line) >= _MOST_LINES:
            del self.by_line[min(self.by_line, key=lambda key: self.by_line[key].last_seen)]
        self.by_line[line] = stall
