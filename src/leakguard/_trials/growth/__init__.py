"""The twist `growth`: repeats a test whole, then its body alone inside the same fixtures."""

import collections
import contextlib
import functools
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from leakguard._cpython.names import is_a
from leakguard._cpython.real import Real
from leakguard._holders import activity, hooks
from leakguard._holders.adders import tracing_new_threads
from leakguard._holders.roots import Root, module_roots, modules_in
from leakguard._holders.rounds import Rounds
from leakguard._holders.scene import Modules, Scene
from leakguard._model import BASIC_KINDS, Frame
from leakguard._trials import PassedTest, Rerun, Result
from leakguard._trials.growth.rules import BodyRules, Rules
from leakguard._trials.runner import FAILED, TrialRunner

KINDS = frozenset((*BASIC_KINDS, "resource"))

_NOT_TWICE = "it passes only once in a process"
_BODY_NOT_TWICE = "its body cannot be repeated inside its fixtures, so only what modules hold was compared"
_TOO_LARGE = "the heap is too large to search in full, so the items of large containers were only sampled"
_MOST_ACQUITTALS = 3  # a holder that has been cleared so often is not examined again
_REINDEXED_AT = {4**power for power in range(2, 12)}  # trials in one process


class Repeat(NamedTuple):
    """The spec of one trial."""

    is_body: bool
    test_file: str
    settled: frozenset[str]  # the paths and keys of holders that need no further trial
    leaked_at: frozenset[Frame]  # the origins of the run's other leaks
    proven: frozenset[str] = frozenset()  # keys that have outgrown the limit, and need only be seen to grow again


class Notes(NamedTuple):
    gap: str | None  # why growth may have been missed. Another process would do no better, so it is no `untried`.
    proven: frozenset[str] = frozenset()
    acquitted: frozenset[str] = frozenset()


def conduct(runner: TrialRunner) -> None:
    acquittals: collections.Counter[str] = collections.Counter()
    leaked_at = frozenset(leak.origin for leak in runner.leaks if leak.origin is not None)

    def trial(test: PassedTest, *, is_body: bool) -> str | None:
        cleared = (key for key, times in acquittals.items() if times >= _MOST_ACQUITTALS)
        spec = Repeat(is_body, test.file, frozenset(map(str, (*runner.reported, *cleared))), leaked_at)
        result = runner.run(test, spec)
        notes: Notes = result.notes or Notes(result.untried)
        runner.report(test, spec._replace(proven=notes.proven), result, "", lambda leak: leak.held_by)
        acquittals.update(notes.acquitted)
        return notes.gap

    for number, test in enumerate(runner.tests):
        runner.progress(f"growth trial {number + 1:,} of {len(runner.tests):,}")
        gap = trial(test, is_body=False)
        if gap in (None, _TOO_LARGE):
            runner.count(test, Result())
            gap = trial(test, is_body=True) or gap
        if gap is not None:
            runner.skip(test, gap)


def install() -> None:
    """Have each coroutine note the line that made it, which tells the test's jobs from the product's."""
    sys.set_coroutine_origin_tracking_depth(1)


class _Heap:
    """What one trial process knows of its modules. To index the libraries for each test would cost too much."""

    def __init__(self, rerun: Rerun) -> None:
        self.modules = Modules(rerun.is_product, functools.cache(rerun.watch.own.holds))
        self.trials = 0

    def index(self) -> None:
        self.trials += 1
        self.modules.index(afresh=self.trials in _REINDEXED_AT)


_heap: _Heap | None = None


def perform(rerun: Rerun, spec: Repeat) -> Result:
    global _heap
    _heap = _heap or _Heap(rerun)
    return _repeat_body(rerun, spec, _heap.modules) if spec.is_body else _repeat_whole(rerun, spec, _heap)


def _repeat_whole(rerun: Rerun, spec: Repeat, heap: _Heap) -> Result:
    with contextlib.closing(Scene(heap.modules)) as scene:
        rounds = Rounds(scene, Rules(rerun, scene, spec.settled), heap.index, spec.proven)
        return _result(rerun, scene, rounds, None if _play(rounds, rerun.run) else _NOT_TWICE)


def _repeat_body(rerun: Rerun, spec: Repeat, modules: Modules) -> Result:
    results: list[Result | Exception] = []

    def body(call: Callable[[], bool], fixtures: Mapping[str, object]) -> None:
        try:
            roots = functools.partial(_fixture_roots, rerun, fixtures, _module_of(rerun.watch.own.root, spec.test_file))
            with contextlib.closing(Scene(modules, roots)) as scene:
                rounds = Rounds(
                    scene, BodyRules(rerun, scene, spec.settled, spec.leaked_at), modules.index, spec.proven
                )
                results.append(
                    result := _result(rerun, scene, rounds, None if _play(rounds, call) else _BODY_NOT_TWICE)
                )
            rerun.deliver(result)  # the fixtures' teardown may not expect so many rounds
        except Exception as error:  # pytest would take our own bug for the test's failure
            results.append(error)

    with tracing_new_threads():
        rerun.run(body)
    if isinstance(result := results[0] if results else Result(untried=FAILED), Exception):
        raise result
    return result


def _play(rounds: Rounds, run: Callable[[], bool]) -> bool:
    """False if a round failed."""
    with contextlib.closing(rounds.schedule()) as schedule:
        for seconds in schedule:
            if seconds:
                Real.sleep(seconds)
            if not run():
                return False
    return True


def _result(rerun: Rerun, scene: Scene, rounds: Rounds, failure: str | None) -> Result:
    if failure is not None and rounds.count == 1:
        return Result(untried=FAILED)
    gap = failure or (None if scene.is_whole else _TOO_LARGE)
    if rounds.undecided:
        paths = ", ".join(growth.path for growth in rounds.undecided)
        gap = f"{paths} grew with each round, but the test {'failed' if failure else 'was too slow'} before the last"
    notes = Notes(gap, rounds.proven, frozenset() if rounds.undecided else rounds.examined - rounds.proven)
    return Result(tuple(growth.leak(rerun.watch.frames) for growth in rounds.found), notes=notes)


@functools.lru_cache(maxsize=1)
def _module_of(root: str, test_file: str) -> frozenset[str]:
    return modules_in(os.path.normpath(os.path.join(root, test_file)).__eq__)


def _fixture_roots(rerun: Rerun, fixtures: Mapping[str, object], test_module: frozenset[str]) -> Iterator[Root]:
    """The fixtures, and what serves as one: the test's instance, its module's objects, and the open loops."""
    for name, value in fixtures.items():
        if name == "self" and (read := hooks.reader_for(type(value))) is not None:
            yield from (Root(name + label, each) for label, each in read(value).named)  # a walk skips a `TestCase`
        elif not name.startswith("_") and not activity.is_loop(value):
            yield Root(name, value)
    for root in module_roots(test_module.__contains__):
        if type(root.thing) is not types.FunctionType and not is_a(root.thing, type):
            yield root
    loops = rerun.session.loops
    yield from activity.scheduler_roots([*loops.idle(), *(loop for loop, _ in loops.running_elsewhere())])
