"""A stretch of code that answers for what it starts, directly or through its descendants."""

from leakguard._core.ledger import Owner
from leakguard._core.origins import BLOCKS
from leakguard._core.session import close_watch, watch_here
from leakguard._judge import records
from leakguard._judge.suspects import Docket
from leakguard._model import Record


class Block:
    """Watches from its construction until `close`."""

    def __init__(self, kinds: frozenset[str], grace: float, allow: tuple[str, ...] = ()) -> None:
        self._watch = watch_here(kinds)
        self.session = records.start(self._watch)
        self.owner = owner = Owner(self._watch)
        owner.allow = allow
        owner.give_grace(grace)
        for outer in self.session.origins.ambient:
            owner.test, owner.test_file, owner.fixture = outer.test, outer.test_file, outer.fixture
            owner.function = outer.function
        self._token = BLOCKS.set((*(each for each in BLOCKS.get() if each.watch.open), owner))

    @property
    def is_around_caller(self) -> bool:
        return self.owner in BLOCKS.get()

    def docket(self) -> Docket:
        with self.session.contain:
            self.session.switching((*self.session.origins.ambient, *{self.owner, *BLOCKS.get()}))
        return Docket(self.session, "when its block ended", self.owner.since, lambda owner: owner is self.owner)

    def record(self) -> Record:
        return records.record_of(self._watch)

    def close(self) -> None:
        close_watch(self._watch)
        if BLOCKS.get()[-1:] == (self.owner,):
            try:
                BLOCKS.reset(self._token)
            except ValueError:  # it began in another task, as an async fixture does
                BLOCKS.set(BLOCKS.get()[:-1])
