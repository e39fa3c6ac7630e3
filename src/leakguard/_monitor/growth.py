"""Decides whether a population piles up, from when its members were first seen and when they ended."""

import bisect
import collections
import copy
import math
from collections.abc import Mapping

_PARTS = 5  # of a window. Each must have added to the pile, which a burst or a pool that fills does not do.
_ENDINGS = 1 / 50  # for each one that stays, how many old ones may have ended
_MOST_WINDOWS = 16  # the longest lifetime that is told from a leak


class Growth:
    """One site's instances, sample by sample.

    Healthy instances end, so they and leaked ones differ only by age. A site's *lag* is the age, in samples, past
    which hardly any has ended. It is growing if, all through the window that closed twice that long ago, instances
    began that are still there. So requests in flight and connections that come and go neither raise the alarm nor hide
    a leak.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self._lags, self._horizon = _lags(window), horizon(window)
        self._ended = [0.0] * len(
            self._lags
        )  # how many ended older than each lag; they fade over a window and that lag
        self._cohorts: Mapping[int, int] = {}
        self.is_growing = False

    def add(self, number: int, cohorts: Mapping[int, int]) -> None:
        """`cohorts` counts those present in sample `number` by the sample, from 1, that first saw them."""
        oldest = number - self._horizon
        cohorts, earlier = _merged(cohorts, oldest), _merged(self._cohorts, oldest)
        ended = [
            count * math.exp(-1 / (self._window + lag)) for count, lag in zip(self._ended, self._lags, strict=True)
        ]
        for first, count in earlier.items():
            if (gone := count - cohorts.get(first, 0)) > 0:
                for index in range(bisect.bisect_left(self._lags, number - first)):
                    ended[index] += gone
        self._ended, self._cohorts = ended, cohorts
        self.is_growing = number >= self._window and bool(cohorts) and self._judge(number)

    def would_grow(self, number: int, cohorts: Mapping[int, int]) -> bool:
        trial = copy.copy(self)
        trial.add(number, cohorts)
        return trial.is_growing

    def _judge(self, number: int) -> bool:
        gaps = self._window - 1
        parts = min(_PARTS, gaps)
        for lag, ended in zip(self._lags, self._ended, strict=True):
            start = number - max(2 * lag - 1, 0) - gaps
            if start < 0:
                break
            stayed = [self._cohorts.get(start + 1 + gap, 0) for gap in range(gaps)]
            if ended <= _ENDINGS * max(sum(stayed), 1):
                if self.is_growing:  # a slow leak misses a part now and then, and is no less a leak
                    return any(stayed[gaps // 2 :])
                return all(any(stayed[part * gaps // parts : (part + 1) * gaps // parts]) for part in range(parts))
        return False


def horizon(window: int) -> int:
    """The age, in samples, past which instances need not be told apart."""
    return 2 * _lags(window)[-1] + window


def _merged(cohorts: Mapping[int, int], oldest: int) -> Mapping[int, int]:
    merged: dict[int, int] = collections.defaultdict(int)
    for first, count in cohorts.items():
        merged[max(first, oldest)] += count
    return merged


def _lags(window: int) -> list[int]:
    lags = [0]
    while lags[-1] < _MOST_WINDOWS * window:
        lags.append(lags[-1] + 1 + lags[-1] // 3)
    return lags
