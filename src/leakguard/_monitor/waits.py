"""Groups a site's instances by the line at which they wait, and finds who holds what they wait for."""

import collections
import functools
import gc
from collections.abc import Callable, Collection
from typing import NamedTuple

from leakguard._core.frames import Frames
from leakguard._core.kind import Details, Loan
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._cpython.places import Place
from leakguard._model import Frame
from leakguard._monitor.lines import LinePicker
from leakguard._monitor.readers import KindReader
from leakguard._monitor.site import Held, SiteWait
from leakguard._monitor.tracked import TrackedSite

_MOST_LINES, _MOST_HOLDERS = 20, 3
_MOST_WAITERS, _MOST_LOANS = 20, 200  # that are examined for one line
_BETWEEN_PAUSES = 200


class WaitingLine(NamedTuple):
    at: Place
    origins: list[Origin]  # oldest first
    details: Details | None  # of the oldest


class Waits:
    """It serves for one count, and works out only what it is asked."""

    def __init__(
        self,
        session: Session,
        sites: Collection[TrackedSite],
        lines: LinePicker,
        frames: Frames,
        pause: Callable[[], None],
    ) -> None:
        self._session, self._lines, self._frames, self._pause = session, lines, frames, pause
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
        queues = (line for line in self.lines(site) if _is_queue(line))
        return {origin.serial for line in queues for origin in line.origins}

    def of(self, site: TrackedSite) -> tuple[SiteWait, ...]:
        return tuple(
            SiteWait(
                at=self._frames.of(line.at),
                count=len(line.origins),
                waiting_on=line.details.waiting_on if line.details else None,
                holders=self._holders(line) if _is_queue(line) else (),
            )
            for line in self.lines(site)
        )

    @functools.cached_property
    def _loans(self) -> dict[int, list[Loan]]:
        """By the id of the lock or pool."""
        loans = collections.defaultdict(list)
        for index, loan in enumerate(loan for lender in self._session.lenders for loan in lender.loans()):
            loans[id(loan.source)].append(loan)
            if not index % _BETWEEN_PAUSES:
                self._pause()
        return loans

    def _holders(self, line: WaitingLine) -> tuple[Held, ...]:
        sources = {source for origin in line.origins[:_MOST_WAITERS] if (source := self._source_awaited_by(origin))}
        loans = [loan for source in sources for loan in self._loans[source]][:_MOST_LOANS]
        counts = collections.Counter(map(self._held, loans))
        return tuple(
            Held(noun=noun, count=count, taken_at=taken_at, function=function, at=at)
            for (noun, taken_at, function, at), count in counts.most_common(_MOST_HOLDERS)
        )

    def _source_awaited_by(self, origin: Origin) -> int | None:
        """The id of the innermost lock or pool that a library's coroutine in its await chain refers to."""
        for coroutine in reversed([*names.await_chain(self.coroutine_of(origin))]):
            if (frame := names.frame_of(coroutine)) is None or self._lines.is_own(Place.of(frame)):
                break
            if source := next((id(each) for each in gc.get_referents(coroutine) if id(each) in self._loans), None):
                return source
        return None

    def _held(self, loan: Loan) -> tuple[str, Frame | None, str | None, Frame | None]:
        taken_at = self._lines.of_places(loan.lines[::-1])
        function = at = None
        for reader in {*self._readers.values()} if loan.holder is not None else ():
            function, at = _whereabouts(reader, loan.holder, self._lines) or (function, at)
        frame = self._frames.of
        return loan.noun, frame(taken_at) if taken_at else None, function, frame(at) if at else None


def _is_queue(line: WaitingLine) -> bool:
    stack = line.details.stack if line.details else ()
    return any(word in place.code.co_name for place in stack[-8:] for word in ("acquire", "getconn"))


def _whereabouts(reader: KindReader, holder: object, lines: LinePicker) -> tuple[str, Place | None] | None:
    origin = reader.kind.table.of(holder)
    if origin is None or not reader.kind.is_live(origin, holder):
        return None
    frame = locate(holder) if (locate := reader.locator(lines)) else None
    return reader.kind.target(origin, holder).function, frame and Place.of(frame)
