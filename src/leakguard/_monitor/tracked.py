"""What is known of one site of tasks, threads, processes or resources, from sample to sample."""

import collections
from collections.abc import Iterable, Mapping

from leakguard._core.ledger import Origin
from leakguard._model import Frame
from leakguard._monitor.census import Crowd
from leakguard._monitor.growth import GrowthModel
from leakguard._monitor.site import SiteVerdict
from leakguard._monitor.starts import Death

SiteKey = tuple[str, str, Frame | None]  # kind, function and creator


class TrackedSite:
    def __init__(self, key: SiteKey, window: int) -> None:
        self.kind, self.function, self.created_by = key
        self._window = window
        self.growth, self.retention = GrowthModel(window), GrowthModel(window)
        self.held_by: str | None = None
        self.is_retained = False  # its finished tasks pile up, and are known to be no garbage
        self.next_search, self.search_gap = 0, window  # for their holder, in samples
        self._deaths = self._died_in = 0
        self.update([])

    def update(self, crowds: list[Crowd]) -> None:
        """Take in a new count. The rest of these attributes are then worked out afresh."""
        self.crowds = crowds
        self.alive = _in_order([crowd.alive for crowd in crowds])
        self.finished = _in_order([crowd.finished for crowd in crowds])
        self.stuck: list[Origin] = []
        self.died = 0
        self.death: Death | None = None
        self.verdict: SiteVerdict | None = None
        self.parent: TrackedSite | None = None
        self.is_exempt = False

    @property
    def cohorts(self) -> Mapping[int, int]:
        return _total(crowd.cohorts for crowd in self.crowds)

    @property
    def finished_cohorts(self) -> Mapping[int, int]:
        return _total(crowd.finished_cohorts for crowd in self.crowds)

    def note_deaths(self, number: int, finished_in: Mapping[int, int], seen_by: int) -> None:
        """A task that is still in memory counts if it was seen done by sample `seen_by`.

        The verdict for destroyed tasks lapses a window after the last one, but only if another has started since.
        """
        if (deaths := sum(crowd.deaths for crowd in self.crowds)) > self._deaths:
            self._deaths, self._died_in = deaths, number
        is_recent = number - self._died_in < self._window
        for crowd in self.crowds:
            count = crowd.count
            if crowd.deaths and (is_recent or count.started == count.started_at_death):
                self.died, self.death = self.died + crowd.deaths, count.last_death
            failed = [origin for origin in crowd.failed if finished_in[origin.serial] <= seen_by]
            for origin in reversed(failed):
                if (task := origin()) is not None and (error := crowd.reader.error_of(task)) is not None:
                    self.died, self.death = self.died + len(failed), Death.of(error, origin)
                    break

    def own_verdict(self) -> SiteVerdict | None:
        if self.stuck:
            return "stuck"
        if self.alive and self.growth.is_growing:
            return "growing"
        if self.death is not None:
            return "died"
        return "retained" if self.finished and self.is_retained else None


def _in_order(lists: list[list[Origin]]) -> list[Origin]:
    if len(filled := [each for each in lists if each]) == 1:
        return filled[0]
    return sorted((origin for each in filled for origin in each), key=lambda origin: origin.serial)


def _total(counts: Iterable[Mapping[int, int]]) -> Mapping[int, int]:
    total: collections.Counter[int] = collections.Counter()
    for each in counts:
        total.update(each)
    return total
