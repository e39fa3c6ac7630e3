"""`check_growth`: repeats an action, and names whatever is larger after each round."""

import contextlib
import functools
import gc
import inspect
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakguard import _values as values
from leakguard._core.ledger import Watch
from leakguard._core.session import current, watch_here
from leakguard._cpython.names import class_name, is_a, unwrap
from leakguard._cpython.real import Real, running_loop
from leakguard._frontends.blocks import LeakError
from leakguard._holders import activity, hooks
from leakguard._holders.additions import Addition
from leakguard._holders.roots import Root
from leakguard._holders.rounds import Growth, Rounds
from leakguard._holders.scene import Modules, Scene
from leakguard._judge.records import owner_fields
from leakguard._judge.schedulers import checkpoint
from leakguard._patterns import fits
from leakguard._report.terminal import error_text

_POLL = 0.002


async def check_growth(action: Callable[[], object], *, allow: Iterable[str] = ()) -> None:
    """Call `action`, sync or async, again and again, and raise `LeakError` for whatever grows with each call.

    It is called twice if nothing grows, and about 210 times if something does. `allow` holds patterns for the paths
    that may grow. An exception from `action` is passed on.
    """
    __tracebackhide__ = True
    if not callable(action):
        if inspect.iscoroutine(action):
            action.close()
        raise TypeError(f"action must be a function to call again and again, not {action!r}")
    if inspect.isgeneratorfunction(action) or inspect.isasyncgenfunction(action):
        raise TypeError(f"action must do its work when it is called or awaited, but {action!r} is a generator function")
    watch = watch_here(frozenset())
    rules = _AnyGrowth(watch, action, values.patterns("allow", allow))
    modules = Modules(rules.is_own, rules.is_own)
    scene = Scene(modules, lambda: _roots_of(action), lambda: activity.scheduler_roots([running_loop()]))
    rounds = Rounds(scene, rules, modules.index)
    with contextlib.closing(modules), contextlib.closing(rounds.schedule()) as schedule:
        for seconds in schedule:
            await _wait(seconds)
            await _call(action)
            await checkpoint()  # done callbacks run in the loop's next iteration
    if leaks := [growth.leak(watch.frames)._but(_blame()) for growth in rounds.found]:
        raise LeakError(error_text(leaks, watch.frames.sources), leaks)
    if rounds.undecided:
        paths = ", ".join(growth.path for growth in rounds.undecided)
        _warn(f"it ran out of time after {rounds.count} rounds, and {paths} was still growing")
    elif not rounds.is_whole:
        _warn("the heap is too large to search in full, so it may have missed growth inside a large container's items")


def _blame() -> dict[str, Any]:
    """The test or fixture that is running, under the plugin."""
    owners = session.origins.ambient if (session := current()) else ()
    return owner_fields(owners[-1]) if owners else {}


def _warn(reason: str) -> None:
    warnings.warn(f"leakguard: check_growth was cut short: {reason}", RuntimeWarning, stacklevel=3)


async def _call(action: Callable[[], object]) -> None:
    __tracebackhide__ = True
    if inspect.isawaitable(result := action()):
        await result


async def _wait(seconds: float) -> None:
    """In real time, since the test may have frozen the loop's clock."""
    deadline = Real.clock() + seconds
    while Real.clock() < deadline:
        Real.sleep(_POLL)
        await checkpoint()


def _roots_of(action: Any) -> Iterator[Root]:
    """The action's own variables go by their names. The objects that it is bound to go by their classes'."""
    function, arguments, bound_to = unwrap(action)
    if type(function) is types.FunctionType:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield from (Root(name, value) for value in gc.get_referents(cell))
        parameters = function.__code__.co_varnames[bound_to is not None : function.__code__.co_argcount]
        yield from map(Root, parameters, arguments)
        yield from map(Root, reversed(parameters), reversed(function.__defaults__ or ()))
    elif type(function) is types.BuiltinFunctionType:
        bound_to = function.__self__
    elif not is_a(function, type):
        bound_to = function
    if is_a(action, functools.partial):
        yield from map(Root._make, action.keywords.items())
    yield Root(class_name(type(bound_to)).rpartition("<locals>.")[2], bound_to)
    yield Root("action", action)


class _AnyGrowth:
    def __init__(self, watch: Watch, action: object, allow: tuple[str, ...]) -> None:
        self._own, self._allow = watch.own, allow
        function = unwrap(action)[0]
        self._file = function.__globals__.get("__file__") if type(function) is types.FunctionType else None
        self.is_own = functools.cache(self._is_own)

    def _is_own(self, file: str) -> bool:
        return file == self._file or self._own.holds(file)

    def is_settled(self, addition: Addition) -> bool:
        return any(fits(pattern, addition.path) for pattern in self._allow)

    def is_candidate(self, addition: Addition) -> bool:
        return True

    def on_call(self, frame: types.FrameType) -> None:
        pass

    def growth(self, addition: Addition) -> Growth:
        things = addition.things
        origin = addition.adder.place if addition.adder else activity.started_at(things, self._own)
        left = addition.words(lambda thing: self.is_own(hooks.file_of_class(type(thing))))
        return Growth(addition.key, addition.path, left, origin, any(map(activity.may_end, things)))
