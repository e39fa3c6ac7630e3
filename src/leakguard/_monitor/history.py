"""What is remembered of a site from one sample to the next."""

import array
from typing import Literal

from leakguard._monitor.growth import Growth
from leakguard._monitor.site import Point

_MOST_POINTS = 240


class History:
    def __init__(self, window: int) -> None:
        self.alive, self.finished = Growth(window), Growth(window)
        self.is_retained = self.is_reported = False
        self._columns = [array.array("d") for _ in Point._fields]
        self._samples, self._step = 0, 1

    def add(self, point: Point) -> None:
        """The plot covers the site's whole life, so it gets coarser as that goes on."""
        if self._samples % self._step == 0:
            for column, value in zip(self._columns, point, strict=True):
                column.append(value)
            if len(self._columns[0]) > _MOST_POINTS:
                self._columns, self._step = [column[::2] for column in self._columns], 2 * self._step
        self._samples += 1

    def verdict(self, alive: int, retained: int) -> Literal["growing", "retained"] | None:
        """That of the last sample, unless all that it was about have gone since."""
        if alive and self.alive.is_growing:
            return "growing"
        return "retained" if retained and self.is_retained else None

    @property
    def points(self) -> list[Point]:
        return [Point(at, int(alive), int(retained)) for at, alive, retained in zip(*self._columns, strict=True)]
