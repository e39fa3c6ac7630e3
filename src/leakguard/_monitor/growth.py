"""Decides whether a population piles up, from when its members were first seen and when they ended.

Time is counted in samples. A *cohort* is the members that one sample was the first to see; cohort 0 predates the
monitor.
"""

import bisect
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

Cohorts = Mapping[int, int]  # how many of each are left

_PARTS = 5  # of a window. Each must have added to the pile, which a burst or a pool that fills does not do.
_ENDINGS = 1 / 50  # for each one that stays, how many old ones may have ended
_MOST_WINDOWS = 16  # the longest lifetime that is told from a steady leak
_STEPS = 4  # each at least half a window after the last
_LEAST_IN_STEPS = 10  # a small pool also fills in steps, one at each peak of load


class _Pile(NamedTuple):
    """The cohorts that earned the verdict, and how many members they had when they last did."""

    first: int
    last: int
    size: int


class GrowthModel:
    """One site's instances, sample by sample.

    Healthy instances end, so they and leaked ones differ only by age. Those that have lived twice as long as healthy
    ones do have *stayed*. The site is growing if some stayed from every part of a window, or from several steps far
    apart. It remains so until half of those have ended.
    """

    def __init__(self, window: int) -> None:
        self._window, self._lags = window, _lags(window)
        self._ended = [0.0] * len(self._lags)  # how many ended older than each lag. These counts fade.
        self._longest_life = 0
        self._cohorts: Cohorts = {}
        self._pile: _Pile | None = None

    @property
    def is_growing(self) -> bool:
        return self._pile is not None

    def add(self, number: int, cohorts: Cohorts, unexplained: Callable[[], Cohorts] | None = None) -> None:
        """`unexplained` gives the cohorts less the members that have a reason to stay. It is called only if needed."""
        self._note_endings(number, cohorts)
        span = self._span(number, cohorts) if number >= self._window and cohorts else None
        if span is not None and unexplained is not None:
            span = self._span(number, unexplained())
        if (pile := self._pile) is not None and 2 * self._size(pile.first, pile.last) <= pile.size:
            pile = None
        if span is not None:
            first, last = span if pile is None else (min(pile.first, span[0]), max(pile.last, span[1]))
            pile = _Pile(first, last, self._size(first, last))
        self._pile = pile

    def _size(self, first: int, last: int) -> int:
        return sum(count for cohort, count in self._cohorts.items() if first <= cohort <= last)

    def _note_endings(self, number: int, cohorts: Cohorts) -> None:
        ended = [
            count and count * math.exp(-1 / (self._window + lag))
            for count, lag in zip(self._ended, self._lags, strict=True)
        ]
        for cohort, count in self._cohorts.items():
            if (gone := count - cohorts.get(cohort, 0)) > 0:
                if cohort:
                    self._longest_life = max(self._longest_life, number - cohort)
                for index in range(bisect.bisect_left(self._lags, number - cohort)):
                    ended[index] += gone
        self._ended, self._cohorts = ended, dict(cohorts)

    def _span(self, number: int, cohorts: Cohorts) -> tuple[int, int] | None:
        """The first and last cohort of those that show growth."""
        return self._steady_span(number, cohorts) or self._stepped_span(number, cohorts)

    def _steady_span(self, number: int, cohorts: Cohorts) -> tuple[int, int] | None:
        """The *lag* is the age past which hardly any has ended lately. Judge the window that closed two lags ago."""
        gaps = self._window - 1
        parts = min(_PARTS, gaps)
        for lag, ended in zip(self._lags, self._ended, strict=True):
            last = number - max(2 * lag - 1, 0)
            if last < gaps:
                break
            stayed = [cohorts.get(cohort, 0) for cohort in range(last - gaps + 1, last + 1)]
            if ended <= _ENDINGS * max(sum(stayed), 1):
                is_steady = all(any(stayed[part * gaps // parts : (part + 1) * gaps // parts]) for part in range(parts))
                return (last - gaps + 1, last) if is_steady else None
        return None

    def _stepped_span(self, number: int, cohorts: Cohorts) -> tuple[int, int] | None:
        """Steps may be days apart, so only those count that are twice as old as any instance that has ever ended."""
        last = number - 2 * self._longest_life
        stayed = sorted(cohort for cohort, count in cohorts.items() if count and 0 < cohort <= last)
        steps = stayed[:1]
        for cohort in stayed:
            if cohort - steps[-1] >= max(self._window / 2, 2):
                steps.append(cohort)
        size = sum(cohorts[cohort] for cohort in stayed)
        # A few among many that have a reason to stay are more likely to have one too.
        if len(steps) < _STEPS or size < _LEAST_IN_STEPS or 2 * size < self._size(1, last):
            return None
        return stayed[0], stayed[-1]


def _lags(window: int) -> list[int]:
    lags = [0]
    while lags[-1] < _MOST_WINDOWS * window:
        lags.append(lags[-1] + 1 + lags[-1] // 3)
    return lags


def fifth_of(window: int) -> int:
    """In samples: the shortest of the parts that steady growth must all add to."""
    return max((window - 1) // _PARTS, 1)
