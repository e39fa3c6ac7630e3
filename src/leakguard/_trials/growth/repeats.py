"""Runs the rounds of one test, in the trial process."""

import contextlib
import functools
import inspect
import os
import types
import unittest
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

from leakguard._cpython.names import is_a
from leakguard._cpython.real import Real, running_loop
from leakguard._holders import activity, hooks
from leakguard._holders.adders import tracing_new_threads
from leakguard._holders.roots import Root, module_roots, modules_in
from leakguard._holders.rounds import Rounds
from leakguard._holders.scene import Modules, Scene
from leakguard._judge.schedulers import checkpoint
from leakguard._model import Frame
from leakguard._trials import Rerun, Result
from leakguard._trials.growth.rules import BodyRules, WholeRules
from leakguard._trials.runner import FAILED

TOO_LARGE = "the heap is too large to search in full, so the items of large containers were only sampled"
_NOT_TWICE = "it passes only once in a process"
_BODY_NOT_TWICE = "its body cannot be repeated inside its fixtures, so only what modules hold was compared"


class Repeat(NamedTuple):
    """The spec of one trial."""

    is_body: bool
    test_file: str
    reported: frozenset[str]  # the paths of the findings so far
    named: frozenset[str]  # those, and the paths that they name as holding the same objects
    cleared: frozenset[str]  # the keys of the holders that are not examined again
    leaked_at: frozenset[Frame]  # the origins of the run's other leaks
    proven: frozenset[str] = frozenset()  # keys that have outgrown the limit, and need only be seen to grow again


class Notes(NamedTuple):
    gap: str | None  # why growth may have been missed. Another process would do no better, so it is no `untried`.
    proven: frozenset[str] = frozenset()
    acquitted: frozenset[str] = frozenset()
    named: frozenset[str] = frozenset()


def repeat_whole(rerun: Rerun, spec: Repeat, modules: Modules, index: Callable[[], None]) -> Result:
    scene = Scene(modules, known=spec.named)
    series = _Repetition(
        rerun, Rounds(scene, WholeRules(rerun, spec.reported, spec.cleared), index, spec.proven), _NOT_TWICE
    )
    series.play(rerun.run)
    return series.result()


def repeat_body(rerun: Rerun, spec: Repeat, modules: Modules) -> Result:
    given: dict[str, object] = {}
    scene = Scene(
        modules, lambda: _fixture_roots(rerun, given, spec.test_file), lambda: _scheduler_roots(rerun), spec.named
    )
    rules = BodyRules(rerun, spec.reported, spec.cleared, spec.leaked_at)
    series = _Repetition(rerun, Rounds(scene, rules, modules.index, spec.proven), _BODY_NOT_TWICE)

    def body(call: Callable[[], bool], fixtures: Mapping[str, object]) -> None:
        given.update(fixtures)
        if isinstance(case := fixtures.get("self"), unittest.TestCase):
            with _repeating_method(rerun.item, case, series):
                call()
        else:
            series.play(call)
        given.clear()

    modules.index()  # now, outside the test's time limit
    with tracing_new_threads():
        rerun.run(body)
    return series.result()


class _Repetition:
    """The rounds of one trial. They stop at the first that fails."""

    def __init__(self, rerun: Rerun, rounds: Rounds, if_not_twice: str) -> None:
        self._rerun, self._rounds, self._if_not_twice = rerun, rounds, if_not_twice
        self._is_complete = False
        self._fault: Exception | None = None

    def play(self, run: Callable[[], bool]) -> None:
        with contextlib.closing(self._schedule()) as schedule:
            for _ in schedule:
                if not run():
                    break

    async def play_async(self, run: Callable[[], Awaitable[object]]) -> None:
        with contextlib.closing(self._schedule()) as schedule:
            for _ in schedule:
                await run()
                await checkpoint()  # done callbacks run in the loop's next iteration

    def _schedule(self) -> Generator[None]:
        try:
            with contextlib.closing(self._rounds.schedule()) as schedule:
                for seconds in schedule:
                    Real.sleep(seconds)
                    self._rerun.extend()
                    yield
        except Exception as error:  # pytest would take our own bug for the test's failure
            self._fault = error
        else:
            self._is_complete = True
            self._rerun.deliver(self.result())  # the fixtures' teardown may not survive so many rounds

    def result(self) -> Result:
        rounds = self._rounds
        if self._fault is not None:
            raise self._fault
        if rounds.count < 2:
            return Result(untried=FAILED)
        if rounds.undecided:
            paths = ", ".join(growth.path for growth in rounds.undecided)
            ending = "was too slow to repeat" if self._is_complete else "failed before it had been repeated"
            return Result(notes=Notes(f"{paths} grew with each round, but the test {ending} often enough to be sure"))
        if not self._is_complete:
            return Result(notes=Notes(self._if_not_twice))
        notes = Notes(
            None if rounds.is_whole else TOO_LARGE, rounds.proven, rounds.examined - rounds.proven, rounds.paths
        )
        return Result(tuple(growth.leak(self._rerun.watch.frames) for growth in rounds.found), notes=notes)


@contextlib.contextmanager
def _repeating_method(item: Any, case: unittest.TestCase, series: _Repetition) -> Iterator[None]:
    """unittest runs `setUp` in the same call as the test, so the rounds must take the method's place."""
    method = item.obj

    def passes() -> bool:
        method()
        return True

    async def repeat_async() -> None:
        await series.play_async(method)

    item.obj = repeat_async if inspect.iscoroutinefunction(method) else lambda: series.play(passes)
    setattr(case, item.name, item.obj)
    try:
        yield
    finally:
        item.obj = method
        vars(case).pop(item.name, None)


@functools.lru_cache(maxsize=1)
def _modules_of(root: str, test_file: str) -> frozenset[str]:
    return modules_in(os.path.normpath(os.path.join(root, test_file)).__eq__)


def _fixture_roots(rerun: Rerun, fixtures: Mapping[str, object], test_file: str) -> Iterator[Root]:
    """The fixtures, and what serves as one: the test's instance, and its module's objects."""
    for name, value in fixtures.items():
        if name == "self" and (read := hooks.reader_for(type(value))) is not None:
            yield from (Root(name + label, each) for label, each in read(value).named)  # a walk skips a `TestCase`
        elif not name.startswith("_"):
            yield Root(name, value)
    for root in module_roots(_modules_of(rerun.watch.own.root, test_file).__contains__):
        if type(root.thing) is not types.FunctionType and not is_a(root.thing, type):
            yield root


def _scheduler_roots(rerun: Rerun) -> Iterator[Root]:
    loops = rerun.session.loops
    return activity.scheduler_roots([running_loop(), *loops.idle(), *(each for each, _ in loops.running_elsewhere())])
