"""For things that start outside Python: they are found by listing what the system has."""

from collections.abc import Callable, Hashable, Set
from typing import Any

from leakguard._core.ledger import Origin, Owners, Table
from leakguard._cpython import system


class Listed:
    """Stands in for one of them."""

    def __init__(self, key: Any) -> None:
        self.key = key


class Census:
    def __init__(self, table: Table[Origin], list_present: Callable[[], Set[Hashable]]) -> None:
        self._table, self._list = table, list_present
        self._known: dict[Hashable, Origin | None] | None = None

    def has(self, thing: Listed) -> bool:
        return thing.key in (system.ask(self._list) or ())

    def update(self, owners: Owners) -> None:
        """Blame the new ones on `owners`, and forget those that have ended. In the first listing, none is new."""
        if (present := system.ask(self._list)) is None:
            return
        if self._known is None:
            self._known = dict.fromkeys(present)
        for key in self._known.keys() - present:
            if (origin := self._known.pop(key, None)) is not None:
                origin.stand_in = None
        for key in present - self._known.keys():
            origin = self._known[key] = Origin.without_site(thing := Listed(key), owners)
            origin.stand_in = thing
            self._table.add(id(thing), origin)
