"""A stretch of code that answers for what it starts, directly or through its descendants."""

from leakguard._judge import records
from leakguard._judge.suspects import Trial
from leakguard._model import Record
from leakguard._observe.ledger import Blame, Watch
from leakguard._observe.lineage import BLOCKS
from leakguard._observe.system import working_folder
from leakguard._observe.watcher import close_watch


class Block:
    """Watches from its construction until `close`."""

    def __init__(self, kinds: frozenset[str], grace: float, allow: tuple[str, ...] = ()) -> None:
        self._watch = Watch(kinds, working_folder(), whole_run=False)
        self.watcher = records.start(self._watch)
        self.blame = blame = Blame(self._watch)
        blame.grace, blame.allow = grace, allow
        for outer in self.watcher.lineage.ambient:
            blame.test, blame.test_file, blame.fixture = outer.test, outer.test_file, outer.fixture
        self._token = BLOCKS.set((*(each for each in BLOCKS.get() if each.watch.open), blame))

    @property
    def is_around_caller(self) -> bool:
        return self.blame in BLOCKS.get()

    def trial(self) -> Trial:
        with self.watcher.contain:
            self.watcher.take_census((*self.watcher.lineage.ambient, *{self.blame, *BLOCKS.get()}))
        return Trial(self.watcher, "when its block ended", self.blame.since, lambda blame: blame is self.blame)

    def record(self) -> Record:
        return records.record_of(self._watch)

    def close(self) -> None:
        close_watch(self._watch)
        if BLOCKS.get()[-1:] == (self.blame,):
            try:
                BLOCKS.reset(self._token)
            except ValueError:  # it began in another task, as an async fixture does
                BLOCKS.set(BLOCKS.get()[:-1])
