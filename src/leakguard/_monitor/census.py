"""Counts what is alive now, by site and by cohort."""

import bisect
import collections
from collections.abc import Callable, Iterable

from leakguard._core.ledger import Origin, next_serial
from leakguard._core.session import Session
from leakguard._monitor.readers import KindReader, readers_of
from leakguard._monitor.starts import StartCount, Starts

_BETWEEN_PAUSES = 500


class Crowd:
    """The instances of one `StartCount` that began either before the monitor or since."""

    def __init__(self, reader: KindReader, count: StartCount, *, is_older: bool) -> None:
        self.reader, self.count, self.is_older = reader, count, is_older
        self.started = self.deaths = 0
        self.alive: list[Origin] = []  # oldest first
        self.finished: list[Origin] = []  # tasks that are still in memory
        self.failed: list[Origin] = []  # those of them whose exception nobody has retrieved
        self.cohorts: dict[int, int] = collections.defaultdict(int)  # by the first sample that saw them alive
        self.finished_cohorts: dict[int, int] = collections.defaultdict(int)  # by the first that saw them done


class Population:
    """All that one monitor counts."""

    def __init__(self, session: Session, *, is_forked: bool) -> None:
        self._starts: Starts = session.shared.get(Starts) or session.shared.setdefault(Starts, Starts(session))
        self._readers = {reader.kind: reader for reader in readers_of(session)}
        self._before = {count: (count.started, count.deaths) for count in self._starts.counts.copy().values()}
        self._starts.join([*self._readers])
        self._since = next_serial()
        # What a forked child inherits does not run in it.
        self._unnoted = {reader: [] if is_forked else [*reader.unnoted()] for reader in self._readers.values()}
        for origins in self._unnoted.values():
            for origin in origins:
                origin.serial = -next_serial()
        # When each sample began, and its number. Only those are kept that have a cohort left.
        self._times: list[float] = []
        self._numbers: list[int] = []
        self._next_sample = 1
        self.finished_in: dict[int, int] = {}  # the cohorts of finished tasks, by serial

    def close(self) -> None:
        self._starts.leave()

    def older_loops(self) -> Iterable[object]:
        """The loops that have tasks from before the monitor began."""
        readers = (reader for reader in self._readers.values() if reader.can_be_stuck)
        things = ((reader.kind, origin, origin()) for reader in readers for origin in self._unnoted[reader])
        return {kind.loop_of(origin, thing) for kind, origin, thing in things if thing is not None}

    def recogniser(self) -> Callable[[object], bool]:
        """A function that says whether an object, which exists already, is a task, thread or resource."""
        each_kinds = [reader.recogniser() for reader in self._readers.values()]
        return lambda thing: any(recognises(thing) for recognises in each_kinds)

    def cohort_of(self, origin: Origin) -> int:
        if origin.serial < self._since:
            return 0
        index = bisect.bisect_left(self._times, origin.time)
        return self._numbers[index] if index < len(self._numbers) else self._next_sample

    def count(self, now: float, pause: Callable[[], None], *, is_sample: bool) -> list[Crowd]:
        number = self._next_sample
        if is_sample:
            self._times.append(now)
            self._numbers.append(number)
            self._next_sample += 1
        crowds: tuple[dict[StartCount, Crowd], ...] = {}, {}  # by `is_older`
        finished_in: dict[int, int] = {}
        for reader in self._readers.values():
            unnoted = self._unnoted[reader] = [origin for origin in self._unnoted[reader] if origin() is not None]
            origins = [*unnoted, *reader.origins()]
            for start in range(0, len(origins), _BETWEEN_PAUSES):
                self._add(reader, origins[start : start + _BETWEEN_PAUSES], crowds, finished_in, number)
                pause()
        for count in self._starts.counts.copy().values():
            started, deaths = self._before.get(count, (0, 0))
            if count.started > started or count.deaths > deaths:
                crowd = crowds[False].setdefault(count, Crowd(self._readers[count.kind], count, is_older=False))
                crowd.started, crowd.deaths = count.started - started, count.deaths - deaths
        found = [crowd for each in crowds for crowd in each.values()]
        self.finished_in = finished_in
        if is_sample:
            in_use = {number, *(cohort for crowd in found for cohort in crowd.cohorts)}
            kept = [index for index, each in enumerate(self._numbers) if each in in_use]
            self._times, self._numbers = [self._times[n] for n in kept], [self._numbers[n] for n in kept]
        return [crowd for crowd in found if not crowd.count.function.startswith("leakguard._")]

    def _add(
        self,
        reader: KindReader,
        origins: list[Origin],
        crowds: tuple[dict[StartCount, Crowd], ...],
        finished_in: dict[int, int],
        number: int,
    ) -> None:
        kind = reader.kind
        for origin in origins:
            if (thing := origin()) is None:
                continue
            is_older, is_live = origin.serial < self._since, kind.is_live(origin, thing)
            has_finished = not is_live and reader.has_finished(thing)
            has_failed = has_finished and reader.error_of(thing) is not None
            if not (is_live or has_failed or (has_finished and not is_older)):
                continue
            if (count := getattr(origin, "tally", None)) is None:
                if not (is_older and reader.is_listed(origin)):
                    continue
                origin.time = 0.0
                count = origin.tally = self._starts.count_of(kind, origin, thing)
            if (crowd := crowds[is_older].get(count)) is None:
                crowd = crowds[is_older][count] = Crowd(reader, count, is_older=is_older)
            if has_finished:
                cohort = finished_in[origin.serial] = self.finished_in.get(origin.serial, number)
                crowd.finished_cohorts[cohort] += 1
                crowd.finished.append(origin)
                if has_failed:
                    crowd.failed.append(origin)
            elif not reader.is_idle(thing):
                crowd.cohorts[self.cohort_of(origin)] += 1
                crowd.alive.append(origin)
