"""Tells which tasks a timer may cancel. It knows no library's timeouts by name, and errs towards "may"."""

import asyncio
import collections
import contextvars
import gc
import threading
import types
from asyncio import BaseEventLoop, Future, Task  # bound now, since tests mock the package's names
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakguard._cpython import loops, names

_FROM_A_TIMER, _FROM_A_WAITER = 10, 7  # how many references are followed
_MOST_OBJECTS = 500  # from one callback, unless it cancels
_WAKES_A_SLEEPER = vars(asyncio.futures)["_set_result_unless_cancelled"]
_OPAQUE: tuple[type, ...] = (
    type,
    types.ModuleType,
    types.CodeType,
    types.FrameType,
    types.CoroutineType,
    contextvars.Context,
)
_OPAQUE += (asyncio.AbstractEventLoop, str, int, float, bytes, types.NoneType)
_Timer, _threads = threading.Timer, threading.enumerate


class Timeouts:
    """The timers of some loops, and `threading`'s, as they are now."""

    def __init__(self, loops: Iterable[Any], pause: Callable[[], None]) -> None:
        self._timed: set[int] = set()  # the tasks and futures that a timer's callback has at hand
        self._untimed: set[int] = set()
        self._unknown: set[int] = set()  # loops that do not show their timers
        callbacks: list[list[Any]] = []
        for loop in loops:
            if (handles := _handles_of(loop)) is None:
                self._unknown.add(id(loop))
            for start in range(0, len(handles or ()), 500):
                callbacks += filter(None, map(_callback_of, (handles or [])[start : start + 500]))
                pause()
        callbacks += (_job_of(thread) for thread in _threads() if names.is_a(thread, _Timer))
        seen: tuple[set[int], set[int]] = set(), set()
        for parts in callbacks:
            pause()
            # A set of tasks is a registry of handles, which most callbacks only happen to lie near.
            cancels = any(map(_mentions_cancel, parts))
            found = _futures_near(parts, _FROM_A_TIMER, seen[cancels], in_sets=cancels)
            self._timed.update(map(id, found))

    def may_cancel(self, task: Any) -> bool:
        """Directly, or through whatever waits for it and would pass a cancellation on, such as its task group."""
        if id(Future.get_loop(task)) in self._unknown:
            return True
        above, seen = [task], {id(task)}
        for future in above:
            if id(future) in self._timed or (future is not task and _is_giving_up(future)):
                return True
            if id(future) not in self._untimed:
                above += _futures_near(callbacks_of(future), _FROM_A_WAITER, seen, in_sets=False, in_lists=False)
        self._untimed.update(map(id, above))
        return False


def callbacks_of(future: Any) -> list[Any]:
    return [callback for callback, _ in vars(Future)["_callbacks"].__get__(future) or ()]


def _is_giving_up(future: Any) -> bool:
    """Its timer has fired already, and the cancellation is on its way down."""
    return names.is_a(future, Task) and not Future.done(future) and bool(Task.cancelling(future))


def _handles_of(loop: Any) -> list[Any] | None:
    """Timers first, since they move to the ready queue."""
    if names.is_a(loop, BaseEventLoop):
        return [*loop._scheduled, *loop._ready]
    if any(cls.__module__ in ("uvloop", "winloop") for cls in type(loop).__mro__):  # it shows them to the collector
        held = gc.get_referents(loop)
        handles = [each for kind in (set, collections.deque) for part in held if type(part) is kind for each in [*part]]
        return [each for each in handles if type(each).__name__ in ("Handle", "TimerHandle")]
    return None


def _callback_of(handle: Any) -> list[Any] | None:
    """With its arguments. None if it only resumes a task."""
    if names.is_a(handle, asyncio.Handle):
        parts = [handle._callback, handle._args]
    else:
        parts = [part for part in loops.parts_of(handle) if not issubclass(type(part), _OPAQUE)]
    for part in parts:
        if part is _WAKES_A_SLEEPER or type(part).__name__ == "TaskStepMethWrapper":
            return None
        if type(part) is types.BuiltinFunctionType and part.__name__ == "task_wakeup":
            return None
    return [*parts, *(argument for part in parts if type(part) is tuple for argument in part)]


def _job_of(timer: object) -> list[Any]:
    arguments = names.stored(timer, "args")
    spread = arguments if type(arguments) in (tuple, list) else ()
    return [names.stored(timer, "function"), names.stored(timer, "kwargs"), *spread]


def _futures_near(start: list[Any], depth: int, seen: set[int], *, in_sets: bool, in_lists: bool = True) -> list[Any]:
    """Futures are not entered, and nor is anything in `seen`."""
    found, level, room = [], start, _MOST_OBJECTS * (1000 if in_sets else 1)
    for _ in range(depth):
        following: list[Any] = []
        for each in level:
            cls = type(each)
            if id(each) in seen or issubclass(cls, _OPAQUE):
                continue
            if issubclass(cls, Future):
                found.append(each)
            elif cls is types.FunctionType:
                following += (each.__closure__, each.__defaults__, each.__kwdefaults__)
                following += [each.__globals__.get(name) for name in _names_in(each.__code__)] if in_sets else ()
            elif (in_sets or cls is not set) and (in_lists or not _is_collection(each)) and room > 0:
                following += gc.get_referents(each)
                room -= 1
            else:
                continue
            seen.add(id(each))
        level = following
    return found


def _is_collection(thing: Any) -> bool:
    """As opposed to an object's attributes."""
    return type(thing) in (list, collections.deque) or (type(thing) is dict and len(thing) > 64)


def _mentions_cancel(callback: Any, depth: int = 3) -> bool:
    """Whether it, or a function or method that it names, uses a name with "cancel" in it."""
    if not callable(callback):
        return False
    callback, _, bound_to = names.unwrap(callback)
    owner = None if bound_to is None else type(bound_to)
    if type(callback) is not types.FunctionType:
        return False
    used = set(_names_in(callback.__code__))
    if any("cancel" in name for name in used):
        return True
    methods = [vars(base).get(name) for base in (owner.__mro__[:-1] if owner else ()) for name in used]
    called = [*methods, *map(callback.__globals__.get, used)]
    return depth > 1 and any(_mentions_cancel(each, depth - 1) for each in called)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in(constant)
