"""Counts what is alive now, by site and by age."""

import bisect
import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from leakguard._core.kind import Living
from leakguard._core.ledger import Origin, next_serial
from leakguard._core.session import Session
from leakguard._kinds.process import Processes
from leakguard._kinds.thread import Threads
from leakguard._kinds.thread import hooks as threads
from leakguard._monitor.starts import Starts, Tally

_BETWEEN_PAUSES = 1000


class Crowd:
    """The instances of one tally, of those that began either before the monitor or since."""

    def __init__(self, tally: Tally, *, is_older: bool) -> None:
        self.tally, self.is_older = tally, is_older
        self.started = 0
        self.alive: list[Origin] = []  # oldest first
        self.cohorts: dict[int, int] = collections.defaultdict(int)  # by the first sample that saw them alive
        self.finished: dict[int, int] = collections.defaultdict(int)  # tasks in memory, by the first that saw them done


class Census:
    def __init__(self, session: Session, *, is_forked: bool) -> None:
        self.starts: Starts = session.shared.get(Starts) or session.shared.setdefault(Starts, Starts(session))
        self._threads, self._processes = session.kind(Threads), session.kind(Processes)
        self._started_before = {tally: tally.started for tally in self.starts.tallies.copy().values()}
        self.starts.join()
        self._since = next_serial()
        # What a forked child inherits does not run in it.
        self._unseen = {kind: [] if is_forked else [*self._never_noted(kind)] for kind in self.starts.kinds}

    def close(self) -> None:
        self.starts.leave()

    def _never_noted(self, kind: Living[Any]) -> Iterator[Origin]:
        for thing, origin in kind.existing():
            is_noted = kind.table.origins.get(thing.pid if kind is self._processes else id(thing))
            if origin.owners is not None and (is_noted is None or is_noted() is not thing):
                origin.serial, origin.stand_in = -next_serial(), thing if kind is self._processes else None
                yield origin

    def take(self, now: float, times: Sequence[float], first: int, pause: Callable[[], None]) -> list[Crowd]:
        """`times` are those of the samples from number `first`. The monitor's start counts as sample 0."""
        crowds: tuple[dict[Tally, Crowd], ...] = {}, {}  # by `is_older`
        for kind in self.starts.kinds:
            unseen = self._unseen[kind] = [origin for origin in self._unseen[kind] if origin() is not None]
            origins = [*unseen, *kind.table.everything()]
            for start in range(0, len(origins), _BETWEEN_PAUSES):
                self._count(kind, origins[start : start + _BETWEEN_PAUSES], crowds, now, times, first)
                pause()
        for tally in self.starts.tallies.copy().values():
            if started := tally.started - self._started_before.get(tally, 0):
                crowds[False].setdefault(tally, Crowd(tally, is_older=False)).started = started
        found = (crowd for each in crowds for crowd in each.values())
        return [crowd for crowd in found if not crowd.tally.function.startswith("leakguard._")]

    def _count(
        self,
        kind: Living[Any],
        origins: list[Origin],
        crowds: Sequence[dict[Tally, Crowd]],
        now: float,
        times: Sequence[float],
        first: int,
    ) -> None:
        for origin in origins:
            if (thing := origin()) is None:
                continue
            is_older, is_running = origin.serial < self._since, kind.is_live(origin, thing)
            if is_older and not is_running:
                continue
            if (tally := getattr(origin, "tally", None)) is None:
                if not (is_older and self._is_listed(kind, origin)):
                    continue
                origin.time = now
                tally = origin.tally = self.starts.tally_of(kind, origin, thing)
            if (crowd := crowds[is_older].get(tally)) is None:
                crowd = crowds[is_older][tally] = Crowd(tally, is_older=is_older)
            if is_running and (kind is not self._threads.jobs or thing.future.running()):
                crowd.cohorts[first + (0 if is_older else bisect.bisect_left(times, origin.time))] += 1
                if kind is not self._threads or threads.ident_of(thing) not in self._threads.jobs.running:
                    crowd.alive.append(origin)  # a pool's busy worker is listed as its job
            elif kind.name == "task" and (kind is not self.starts.tasks or thing.done()):
                if origin.time > 0:
                    origin.time = -now  # from now on, when it was first seen to be done
                crowd.finished[first + bisect.bisect_left(times, -origin.time)] += 1

    def _is_listed(self, kind: Living[Any], origin: Origin) -> bool:
        """A session disowns the children that it finds at its start, as it does machinery."""
        return origin.owners is not None or (kind is self._processes and not origin.lines)
