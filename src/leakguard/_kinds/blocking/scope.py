"""Which of a step's time its owner answers for.

A test's or fixture's own task runs its body, and no server does. So the body's own work is no block, and each call that
it makes is measured by itself.
"""

import functools
from asyncio import all_tasks  # bound now, since tests mock the package's names
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

from leakguard._core.ledger import Origin, Owner, Owners
from leakguard._cpython.places import RUNNER, USER, Place, role_of
from leakguard._cpython.real import getframe
from leakguard._kinds.blocking import hooks
from leakguard._kinds.blocking.watchdog import Sample, Stack

_UNITTEST_FIXTURES = ("setUp", "asyncSetUp", "tearDown", "asyncTearDown")
_WHOLE = -1  # in place of a frame's index: all such time is one part


class StepScope:
    def __init__(self, owner: Owner, started: Origin | None, ambient: Owners) -> None:
        """`started` is the origin of the step's task."""
        self._owner, self._own, self._started = owner, owner.watch.own, started
        self._is_root = started is not None and (started.root or started.owners is None)
        self._bodies = {*_UNITTEST_FIXTURES, *(each.function for each in (owner, *ambient))}
        self._call_in = functools.cache(self._find_call)

    def part_of(self, sample: Sample) -> Hashable:
        """See `holds.measure`."""
        index = self._call_in(sample.stack)
        return index if index in (None, _WHOLE) else sample.calls[index]

    def _find_call(self, stack: Stack) -> int | None:
        """The index of the frame whose call the time is charged to."""
        places = [Place(*position) for position in stack]
        if any(map(hooks.is_excused, places)):
            return None
        called = self._after_body(places)
        # A block is put around what is to be checked, so there the body counts too.
        if self._owner.watch.whole_run and self._owner.function is not None:
            if called is not None and not any(map(self._is_own, places[called:])):
                return None
            if not any(map(self._is_own, places)) and (self._is_root or any(each.role == RUNNER for each in places)):
                return None
        return _WHOLE if called in (None, len(places)) else called

    def called_by_body(self, places: Sequence[Place]) -> Place | None:
        """The product function that the body has called, or else the first of its helpers."""
        called = self._after_body(places)
        own = [] if called is None else [*filter(self._is_own, places[called:])]
        return next((place for place in own if self._own.is_product(place.code.co_filename)), own[0] if own else None)

    def _after_body(self, places: Sequence[Place]) -> int | None:
        """The index after the body's frames, which include its comprehensions. None if the stack has no body."""
        start = next((index for index, place in enumerate(places) if self._is_body(place)), None)
        if start is None:
            return None
        others = (index for index in range(start, len(places)) if places[index].function != places[start].function)
        return next(others, len(places))

    def _is_body(self, place: Place) -> bool:
        """Product code may have the name of a fixture, so the name alone does not tell."""
        if self._owner.function is None or not self._is_own(place):
            return False
        *outer, name = place.function.split(".")
        if self._started is not None and self._started.owners is None:  # the test runner's task
            return name in self._bodies
        if self._own.is_product(place.code.co_filename):
            return False
        # A plain test has its asynchronous body in a coroutine of its own, which it gives to a runner.
        return name in self._bodies or (self._is_root and not self._bodies.isdisjoint(outer))

    def _is_own(self, place: Place) -> bool:
        return place.role == USER and self._own.holds(place.code.co_filename)

    def is_tests_own_call(self, stack: Stack, task: Any) -> bool:
        """Whether a test, alone on its loop, has itself called the synchronous code, and no product coroutine has."""
        places = [Place(*position) for position in stack]
        if not self._owner.watch.whole_run or self._after_body(places) is None:
            return False
        is_products = any(place.is_async and self._own.is_product(place.code.co_filename) for place in places)
        return not is_products and task is not None and all_tasks(task.get_loop()) <= {task}

    def has_private_loop(self, task: Any) -> bool:
        """Whether, during a test, product or library code is running a loop for this one task. Call it in the step."""
        started = self._started
        if started is None or started.owners is None or self._owner.test is None or not self._owner.watch.whole_run:
            return False
        if not started.lines or all_tasks(task.get_loop()) - {task}:
            return False
        maker = started.lines[0].code
        if self._own.holds(maker.co_filename) and not self._own.is_product(maker.co_filename):
            return False
        frame: FrameType | None = getframe()
        while frame is not None and role_of(frame) not in (USER, RUNNER):
            frame = frame.f_back
        return started.root if frame is None else frame.f_code is maker
