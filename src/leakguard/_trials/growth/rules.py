"""Which growth is the product's, and which the test's own."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from leakguard._cpython.names import code_of, is_a, is_coroutine
from leakguard._cpython.places import Place, variables
from leakguard._holders import activity, hooks
from leakguard._holders.additions import Addition, neighbours
from leakguard._holders.rounds import Growth
from leakguard._kinds.resource import Resources
from leakguard._model import Frame
from leakguard._trials import Rerun

_CALLBACK_DEPTH = 2  # further inside an item, a callback is more likely a part of some plain record


class WholeRules:
    """For whole rounds: whatever product code's modules hold, and what product code feeds to a library's."""

    def __init__(self, rerun: Rerun, reported: frozenset[str], cleared: frozenset[str]) -> None:
        self._rerun, self._reported, self._cleared = rerun, reported, cleared
        self._is_product = rerun.is_product
        self.is_own = functools.cache(rerun.watch.own.holds)

    def is_settled(self, addition: Addition) -> bool:
        return addition.path in self._reported

    def is_candidate(self, addition: Addition) -> bool:
        is_tests = bool(addition.items) and all(map(self._is_foreign_class, addition.items))
        return not is_tests and addition.key not in self._cleared

    def on_call(self, frame: types.FrameType) -> None:
        pass

    def growth(self, addition: Addition) -> Growth | None:
        adder = addition.adder
        if adder and adder.is_direct and not (self._is_product(adder.place.code.co_filename) or addition.is_in_cache):
            return None  # the test puts them there, or a fake of its making does
        is_fed = adder is not None and any(map(self._is_product, adder.files))
        if addition.is_in_library and not is_fed and not self._holds_product(addition):
            return None
        return self._growth(addition, adder.place if adder else self._started_at(addition))

    def _growth(self, addition: Addition, origin: Place | None) -> Growth:
        left = addition.words(*self._notable())
        return Growth(addition.key, addition.path, left, origin, any(map(activity.may_end, addition.things)))

    def _notable(self) -> list[Callable[[object], bool]]:
        return [self._is_products_object]

    def _started_at(self, addition: Addition) -> Place | None:
        return activity.started_at(addition.things, self._rerun.watch.own)

    def _holds_product(self, addition: Addition) -> bool:
        near = (*addition.things, *neighbours(addition.things))
        return any(self._is_products_object(each) or self._is_product(_file_of_code(each)) for each in near)

    def _is_products_object(self, thing: object) -> bool:
        return self._is_product(hooks.file_of_class(type(thing)))

    def _is_foreign_class(self, thing: Any) -> bool:
        """Such as a class in a test's body, which a registry of plugins keeps."""
        return is_a(thing, type) and not self._is_product(hooks.file_of_class(thing))

    def _is_test_code(self, file: str) -> bool:
        return self.is_own(file) and not self._is_product(file)


class BodyRules(WholeRules):
    """Inside fixtures: only the tasks, threads, processes, resources and callbacks that product code started."""

    def __init__(
        self, rerun: Rerun, reported: frozenset[str], cleared: frozenset[str], leaked_at: frozenset[Frame]
    ) -> None:
        super().__init__(rerun, reported, cleared)
        self._leaked_at = leaked_at
        self._arguments: dict[int, object] = {}  # what the test has passed to product code, by id

    def is_candidate(self, addition: Addition) -> bool:
        return super().is_candidate(addition) and self._is_active(addition) and not self._is_handed_over(addition)

    def on_call(self, frame: types.FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        if caller and self._is_product(code.co_filename) and self._is_test_code(caller.f_code.co_filename):
            names = inspect.getargs(code)
            given = [*map(variables(frame).get, names.args), *_tuple(variables(frame).get(names.varargs or ""))]
            self._arguments.update({id(each): each for each in given})

    def growth(self, addition: Addition) -> Growth | None:
        if not self.is_candidate(addition):
            return None
        started_at, added_at = self._started_at(addition), addition.adder.place if addition.adder else None
        lines = [place for place in (added_at, started_at) if place is not None]
        if not lines or not all(self._is_product(place.code.co_filename) for place in lines):
            return None  # as where a factory fixture lists what the test has made, to stop it later
        if not addition.is_in_scheduler:
            return self._growth(addition, added_at or started_at)
        is_reported = self._rerun.watch.frames.of(lines[-1]) in self._leaked_at
        return None if is_reported or not self._serves_fixture(addition) else self._growth(addition, lines[-1])

    def _notable(self) -> list[Callable[[object], bool]]:
        return [activity.is_worker, activity.is_resource, self._is_products_object]

    def _is_active(self, addition: Addition) -> bool:
        if any(activity.is_callback(thing) and trail.depth <= _CALLBACK_DEPTH for thing, trail in addition.added):
            return True
        if any(activity.is_worker(thing) or activity.is_resource(thing) for thing in addition.things):
            return True
        return not set(map(id, addition.things)).isdisjoint(map(id, self._watched_resources()))

    def _watched_resources(self) -> Iterator[object]:
        origins = self._rerun.session.kind(Resources).table.since(self._rerun.since)
        return (thing for origin in origins if (resource := origin()) and (thing := resource.thing()) is not None)

    def _is_handed_over(self, addition: Addition) -> bool:
        """Whether the test has made it, as a job or a listener. Then each round asks for one more."""
        runners = [each for each in addition.things if activity.is_callback(each) or activity.is_worker(each)]
        others = [each for each in addition.things if is_coroutine(each) or activity.is_resource(each)]
        if any(id(each) in self._arguments for each in (*runners, *others)):
            return True
        near = (*addition.items, *addition.things, *neighbours(runners))
        return any(self._is_test_code(_file_of_code(each)) for each in near)

    def _serves_fixture(self, addition: Addition) -> bool:
        """For what only a loop or thread holds: it may belong to an object that each round makes afresh."""
        owners = [each for each in neighbours(addition.things) if self._is_products_object(each)]
        return any(map(addition.is_old, owners)) or (not owners and any(map(activity.is_worker, addition.things)))


def _tuple(thing: object) -> tuple[object, ...]:
    return thing if type(thing) is tuple else ()


def _file_of_code(thing: object) -> str:
    if type(thing) is types.FunctionType:
        return thing.__code__.co_filename
    return code_of(thing).co_filename if is_coroutine(thing) else ""
