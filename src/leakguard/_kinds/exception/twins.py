"""Tells whether a lost exception has a twin: one of the same type, from the same line, that somebody retrieved.

A test that makes three tasks fail and checks one of them has learned all there is to know. But a task also retrieves an
exception by awaiting another task, and may then die of it. That is the lost exception itself, and no twin.
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from leakguard._core.ledger import Origin
from leakguard._kinds.exception.hooks import Failure

_MOST = 1000  # retrieved failures that are remembered for one signature


class Crash(NamedTuple):
    """A failure, without its exception, which would keep the user's frames alive."""

    signature: tuple[object, ...]
    error: int  # its id
    serial: int
    function: object  # the task's code; None for a job or a callback
    start: object  # the starter, and its lines

    @classmethod
    def of(cls, failure: Failure, origin: Origin, function: object) -> "Crash":
        return cls(failure.signature, id(failure.error), origin.serial, function, (origin.parent, origin.lines))

    def is_beside(self, other: "Crash") -> bool:
        """Whether the two were started alike, so that neither awaited the other. A mock raises one object in all."""
        return self.start == other.start or (self.function is not None and self.function is other.function)


class Twins:
    """The failures of one test, fixture, block or program."""

    def __init__(self) -> None:
        self._retrieved: dict[object, dict[int, Crash]] = collections.defaultdict(dict)  # by signature and serial
        self._lost: dict[int, list[Crash]] = collections.defaultdict(list)  # by error

    def add_retrieved(self, crash: Crash) -> None:
        """A later `add_lost` of the same future overrides this."""
        if len(alike := self._retrieved[crash.signature]) < _MOST:
            alike[crash.serial] = crash

    def add_lost(self, crash: Crash) -> None:
        self._lost[crash.error].append(crash)

    def among(self, signatures: Iterable[object]) -> set[object]:
        """Those of which a failure was retrieved for good."""
        return {each for each in signatures if not all(map(self._was_lost, [*self._retrieved[each].values()]))}

    def _was_lost(self, crash: Crash) -> bool:
        alike = (lost for lost in self._lost.get(crash.error, ()) if lost.signature == crash.signature)
        return any(lost.serial == crash.serial or not lost.is_beside(crash) for lost in alike)
