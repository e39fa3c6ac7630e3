"""What every kind provides."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from leakguard._observe.ledger import Origin, Table, Tag
from leakguard._observe.names import Target
from leakguard._observe.places import Place


class Sighting(NamedTuple):
    """A live thing, described."""

    target: Target
    name: str | None = None
    stack: Sequence[Place] = ()
    waiting_on: str | None = None
    likely_fix: str | None = None
    daemon: bool | None = None
    pid: int | None = None
    cancelled: bool = False
    stands_for: Origin | None = None  # the worker that is running this job


class Kind(ABC):
    name: str
    table: Table
    foreseeable = True  # it can end only through code that runs in this interpreter

    @abstractmethod
    def is_live(self, origin: Origin, thing: Any) -> bool:
        """Whether it would be a leak if it were judged now."""

    @abstractmethod
    def target(self, origin: Origin, thing: Any) -> Target: ...

    def describe(self, origin: Origin, thing: Any) -> Sighting | None:
        """None if, on a closer look, it is no leak."""
        return Sighting(self.target(origin, thing))

    def likeness(self, thing: Any) -> Hashable:
        """Equal for tasks whose descriptions differ only in their names. None if that is not cheap to tell."""
        return None

    def loop_of(self, origin: Origin, thing: Any) -> asyncio.AbstractEventLoop | None:
        """The loop whose shutdown would hide it."""
        return None

    def future_of(self, thing: Any) -> Any:
        """A future that will tell how this suspect ends, if that can be known."""
        return None

    def census(self, tag: Tag) -> None:  # noqa: B027 - most kinds pass a patch as they start
        """Look for new ones, and put them down to `tag`."""


class Token:
    """Stands in for something that is no Python object. Its origin keeps it alive until it has ended."""

    def __init__(self, key: Any) -> None:
        self.key = key
