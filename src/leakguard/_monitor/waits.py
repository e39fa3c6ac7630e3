"""Groups a site's instances by the line at which they wait, and finds who holds what they wait for."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from leakguard._core.kind import Details
from leakguard._core.ledger import Origin, Watch
from leakguard._core.session import Session
from leakguard._cpython.places import Place
from leakguard._cpython.real import FREE_THREADED
from leakguard._monitor.lines import LinePicker
from leakguard._monitor.site import Held, SiteWait
from leakguard._monitor.tracked import TrackedSite
from leakguard._waits.graph import WaitGraph
from leakguard._waits.holds import Holding
from leakguard._waits.rows import Rows
from leakguard._waits.wait import PERMIT

_MOST_LINES, _MOST_HOLDERS = 20, 3
_MOST_WAITERS, _MOST_HOLDS = 5, 1000  # that are examined for one line
_BETWEEN_PAUSES = 200


class WaitingLine(NamedTuple):
    at: Place
    origins: list[Origin]  # oldest first
    details: Details | None  # of the oldest


class Waits:
    """It serves for one count, and works out only what it is asked. It then holds live objects, which spoil a proof."""

    def __init__(
        self,
        session: Session,
        sites: Collection[TrackedSite],
        lines: LinePicker,
        watch: Watch,
        pause: Callable[[], None],
    ) -> None:
        self._lines, self._frames, self._pause = lines, watch.frames, pause
        self._graph = WaitGraph(session, pause, _tasks_of(sites))
        self._rows = Rows(self._graph, watch.own)
        self._readers = {crowd.count: crowd.reader for site in sites for crowd in site.crowds}
        self._known: dict[TrackedSite, list[WaitingLine]] = {}

    def details(self, origin: Origin) -> Details | None:
        return None if (thing := origin()) is None else self._readers[origin.tally].details(origin, thing)

    def coroutine_of(self, origin: Origin) -> object:
        return None if (thing := origin()) is None else self._readers[origin.tally].coroutine_of(thing)

    def lines(self, site: TrackedSite) -> list[WaitingLine]:
        """The largest first."""
        if site not in self._known:
            largest = sorted(self._group(site), key=lambda group: -len(group[1]))[:_MOST_LINES]
            self._known[site] = [WaitingLine(at, origins, self.details(origins[0])) for at, origins in largest]
        return self._known[site]

    def _group(self, site: TrackedSite) -> list[tuple[Place, list[Origin]]]:
        groups: dict[tuple[int, int], tuple[Place, list[Origin]]] = {}
        for crowd in site.crowds:
            if not crowd.alive or (locate := crowd.reader.locator(self._lines)) is None:
                continue
            for index, origin in enumerate(crowd.alive):
                if not index % _BETWEEN_PAUSES:
                    self._pause()
                if (thing := origin()) is not None and (frame := locate(thing)) is not None:
                    if (key := (id(frame.f_code), frame.f_lineno)) not in groups:
                        groups[key] = Place.of(frame), []
                    groups[key][1].append(origin)
        return [*groups.values()]

    def contending(self, site: TrackedSite) -> set[int]:
        """The serials of those that queue for a lock, a permit or a pool's connection."""
        queues = (line for line in self.lines(site) if self._is_queue(line))
        return {origin.serial for line in queues for origin in line.origins}

    def of(self, site: TrackedSite) -> tuple[SiteWait, ...]:
        return tuple(
            SiteWait(
                at=self._frames.of(line.at),
                count=len(line.origins),
                waiting_on=line.details.waiting_on if line.details else None,
                holders=self._holders(line),
            )
            for line in self.lines(site)
        )

    def _is_queue(self, line: WaitingLine) -> bool:
        waiter = None if FREE_THREADED else self._graph.of(line.origins[0]())
        return waiter is not None and (waiter.wait.primitive.is_held or bool(self._graph.holds_for(waiter)))

    def _holders(self, line: WaitingLine) -> tuple[Held, ...]:
        counts, seen = collections.Counter[Held](), set()
        for origin in () if FREE_THREADED else line.origins[:_MOST_WAITERS]:
            if (waiter := self._graph.of(origin())) is None:
                continue
            holds, noun = self._graph.holds_for(waiter), "permit" if waiter.wait.primitive is PERMIT else "lock"
            if holds and id(holds) not in seen:
                seen.add(id(holds))
                counts.update(self._held(hold, noun) for hold in holds[:_MOST_HOLDS])
        return tuple(dataclasses.replace(held, count=count) for held, count in counts.most_common(_MOST_HOLDERS))

    def _held(self, hold: Holding, noun: str) -> Held:
        self._pause()
        holder, taken_at = self._graph.of(hold.holder), self._rows.best_of(hold.lines)
        stack = self._graph.places_of(holder) if holder else []
        entry, at = self._rows.best_of(stack), self._rows.best_of(stack[::-1])
        return Held(
            noun=hold.noun or noun,
            count=1,
            taken_at=self._frames.of(taken_at) if taken_at else None,
            function=None if holder is None else entry.function if entry else self._rows.function_of(hold.holder),
            at=self._frames.of(at) if at else None,
        )


def _tasks_of(sites: Collection[TrackedSite]) -> Iterator[object]:
    return (origin() for site in sites if site.kind == "task" for origin in site.alive)
