"""The twist `growth`: repeats a test whole, then its body alone inside the same fixtures."""

import collections
import functools

from leakguard._holders.scene import Modules
from leakguard._model import BASIC_KINDS
from leakguard._trials import PassedTest, Rerun, Result
from leakguard._trials.growth.repeats import TOO_LARGE, Notes, Repeat, repeat_body, repeat_whole
from leakguard._trials.runner import TrialRunner

KINDS = frozenset((*BASIC_KINDS, "resource"))

_MOST_ACQUITTALS = 3  # a holder that has been cleared so often is not examined again
_REINDEXED_AT = {4**power for power in range(2, 12)}  # tests in one process


def conduct(runner: TrialRunner) -> None:
    acquittals: collections.Counter[str] = collections.Counter()
    named: set[str] = set()
    leaked_at = frozenset(leak.origin for leak in runner.leaks if leak.origin is not None)

    def trial(test: PassedTest, *, is_body: bool) -> str | None:
        cleared = frozenset(key for key, times in acquittals.items() if times >= _MOST_ACQUITTALS)
        spec = Repeat(is_body, test.file, frozenset(map(str, runner.reported)), frozenset(named), cleared, leaked_at)
        result = runner.run(test, spec)
        notes: Notes = result.notes or Notes(result.untried)
        runner.report(test, spec._replace(proven=notes.proven), result, "", lambda leak: leak.held_by)
        if runner.reported.issuperset(leak.held_by for leak in result.leaks):
            named.update(notes.named)
        acquittals.update(notes.acquitted)
        return notes.gap

    for number, test in enumerate(runner.tests):
        runner.progress(f"growth trial {number + 1:,} of {len(runner.tests):,}")
        gap = trial(test, is_body=False)
        if gap in (None, TOO_LARGE):
            runner.count(test, Result())
            gap = trial(test, is_body=True) or gap
        if gap is not None:
            runner.skip(test, gap)


def install() -> None:
    """It needs no hook before the user's imports."""


class _Heap:
    """What one trial process knows of its modules. To index the libraries for each test would cost too much."""

    def __init__(self, rerun: Rerun) -> None:
        self.modules = Modules(rerun.is_product, functools.cache(rerun.watch.own.holds))
        self._tests = 0

    def index(self) -> None:
        """Now and then afresh, since a library's object may have made a container meanwhile."""
        self._tests += 1
        self.modules.index(afresh=self._tests in _REINDEXED_AT)


_heap: _Heap | None = None


def perform(rerun: Rerun, spec: Repeat) -> Result:
    global _heap
    _heap = _heap or _Heap(rerun)
    if spec.is_body:
        return repeat_body(rerun, spec, _heap.modules)
    return repeat_whole(rerun, spec, _heap.modules, _heap.index)
