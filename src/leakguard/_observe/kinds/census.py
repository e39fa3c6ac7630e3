"""For things that start outside Python: they are found by listing what the system has."""

from collections.abc import Hashable, Set

from leakguard._observe.kinds.base import Token
from leakguard._observe.ledger import Origin, Table, Tag


class Census:
    def __init__(self, table: Table, present: Set[Hashable]) -> None:
        self._table = table
        self._known: dict[Hashable, Origin | None] = dict.fromkeys(present)

    def update(self, present: Set[Hashable], tag: Tag) -> None:
        """Put the newcomers down to `tag`, and let go of those that have left."""
        for key in self._known.keys() - present:
            if (origin := self._known.pop(key, None)) is not None:
                origin.detail = None
        for key in present - self._known.keys():
            token = Token(key)
            origin = self._known[key] = Origin.without_site(token, tag)
            origin.detail = token
            self._table.add(id(token), origin)
