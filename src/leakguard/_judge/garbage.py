"""Collects garbage before a verdict, since a dropped pool or client may stop its workers."""

import gc

from leakguard._core.ledger import next_serial


class Collector:
    """A full collection for each test that leaks would take quadratic time, so it does no more than it must."""

    def __init__(self) -> None:
        self._last: tuple[int, list[int]] | None = None  # as we last collected: the serial, and `_promotions()`

    def collect(self, since: int) -> None:
        """Collect at least the garbage among the objects that were made after the serial `since`."""
        is_young = self._last is not None and self._last[0] <= since and self._last[1] == _promotions()
        gc.collect(1 if is_young else 2)
        self._last = next_serial(), _promotions()


def _promotions() -> list[int]:
    """How often each of the collections has run that move objects to the oldest generation."""
    return [generation["collections"] for generation in gc.get_stats()[1:]]
