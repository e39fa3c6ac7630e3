"""For things that start outside Python: they are found by listing what the system has."""

from collections.abc import Callable, Hashable, Set

from leakguard._observe import system
from leakguard._observe.kinds.base import Token
from leakguard._observe.ledger import Origin, Table, Tag


class Census:
    def __init__(self, table: Table, look: Callable[[], Set[Hashable]]) -> None:
        self._table, self._look = table, look
        self._known: dict[Hashable, Origin | None] | None = None
        self.update(())

    def has(self, token: Token) -> bool:
        return token.key in (system.ask(self._look) or ())

    def update(self, tag: Tag) -> None:
        """Put the newcomers down to `tag`, and let go of those that have left. At the first look, none is new."""
        if (present := system.ask(self._look)) is None:
            return
        if self._known is None:
            self._known = dict.fromkeys(present)
        for key in self._known.keys() - present:
            if (origin := self._known.pop(key, None)) is not None:
                origin.detail = None
        for key in present - self._known.keys():
            token = Token(key)
            origin = self._known[key] = Origin.without_site(token, tag)
            origin.detail = token
            self._table.add(id(token), origin)
