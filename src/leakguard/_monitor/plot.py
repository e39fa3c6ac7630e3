"""Numbers over the whole life of a monitor, in bounded memory."""

import array

_MOST_POINTS = 240


class Plot:
    """Two whole numbers over time. When it is full, it drops every other point."""

    def __init__(self) -> None:
        self._columns = [array.array("d") for _ in range(3)]
        self._added, self._stride = 0, 1

    def add(self, point: tuple[float, int, int]) -> None:
        if self._added % self._stride == 0:
            for column, value in zip(self._columns, point, strict=True):
                column.append(value)
            if len(self._columns[0]) > _MOST_POINTS:
                self._columns, self._stride = [column[::2] for column in self._columns], 2 * self._stride
        self._added += 1

    @property
    def points(self) -> list[tuple[float, int, int]]:
        return [(at, int(first), int(second)) for at, first, second in zip(*self._columns, strict=True)]
