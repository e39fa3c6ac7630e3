"""Tells which tasks a timer may cancel. It knows no library's timeouts by name, and errs towards "may"."""

import asyncio
import collections
import contextvars
import gc
import threading
import types
from asyncio import Future, Task  # bound now, since tests mock the package's names
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakguard._cpython import loops, names, timers
from leakguard._cpython.places import is_installed
from leakguard._waits.hooks.frames import is_plumbing
from leakguard._waits.hooks.tasks import callbacks_of
from leakguard._waits.reach import CodeReach

_FROM_A_TIMER, _FROM_A_WAITER = 10, 7  # how many references are followed
_MOST_OBJECTS = 500  # near one callback
_MOST_REACHED = 500_000  # by all the callbacks that share one function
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

    def __init__(self, of_loops: Iterable[Any], pause: Callable[[], None]) -> None:
        self._timed: set[int] = set()  # the tasks and futures that a timer's callback has at hand
        self._untimed: set[int] = set()
        self._unknown: set[int] = set()  # loops that do not show their timers
        self._cancels_all = False
        calls = [_job_of(thread) for thread in _threads() if names.is_a(thread, _Timer)]
        for loop in of_loops:
            if (handles := timers.scheduled(loop)) is None:
                self._unknown.add(id(loop))
            for index, handle in enumerate(handles or ()):
                if timers.sleep_of(handle) is None:
                    callback, args = timers.call_of(handle)
                    calls.append([callback, *args])
                if index % 500 == 499:
                    pause()
            # After the timers, since one that is due moves to the ready queue.
            calls += ([callback, *args] for callback, args in loops.ready_callbacks(loop))
        seen: set[int] = set()
        reaches: dict[tuple[object, ...], CodeReach] = collections.defaultdict(lambda: CodeReach(_MOST_REACHED, pause))
        for call in calls:
            pause()
            # A set of tasks is a registry of handles, which most callbacks only happen to lie near.
            self._timed.update(map(id, _futures_near(call, _FROM_A_TIMER, seen, in_lists=True)))
            if (functions := tuple(_codes_of(call))) and not _is_a_connections_own(call[0]):
                reaches[functions].add(call)
        for functions, reach in reaches.items():
            if reach.cancels or any(map(_is_plumbing_that_cancels, functions)):
                self._timed.update(key for key, thing in reach.objects.items() if names.is_a(thing, Future))
                self._cancels_all |= "all_tasks" in reach.verbs or not reach.is_complete

    def may_cancel(self, task: Any) -> bool:
        """Directly, or through whatever waits for it and would pass a cancellation on, such as its task group."""
        if self._cancels_all or id(task.get_loop()) in self._unknown:
            return True
        above, seen = [task], {id(task)}
        for future in above:
            if id(future) in self._timed or (future is not task and _is_giving_up(future)):
                return True
            if id(future) not in self._untimed:
                above += _futures_near(callbacks_of(future), _FROM_A_WAITER, seen, in_lists=False)
        self._untimed.update(map(id, above))
        return False


def _is_a_connections_own(callback: object) -> bool:
    """Whether it is a library protocol's keep-alive or ping, which ends only the tasks that it has at hand.

    A server's protocol refers to the whole application, so following its code would spare every task.
    """
    function, _, bound_to = names.unwrap(callback)
    is_librarys = type(function) is types.FunctionType and is_installed(function.__code__.co_filename)
    return is_librarys and names.is_a(bound_to, asyncio.BaseProtocol)


def _is_giving_up(future: Any) -> bool:
    """Its timer has fired already, and the cancellation is on its way down."""
    return names.is_a(future, Task) and not Future.done(future) and bool(Task.cancelling(future))


def _codes_of(call: list[Any]) -> Iterator[object]:
    """The code of the callback and of its callable arguments. Of the standard library's, only what cancels."""
    for part in filter(callable, call):
        function = names.unwrap(part)[0]
        if type(function) is not types.FunctionType:
            yield from () if type(function) is types.BuiltinFunctionType else [id(type(function))]
        elif not is_plumbing(function.__code__) or _is_plumbing_that_cancels(function.__code__):
            yield function.__code__


def _is_plumbing_that_cancels(code: object) -> bool:
    """Such as the callback of anyio's deadlines, which cancels a set of tasks."""
    return type(code) is types.CodeType and any("cancel" in name for name in code.co_names) and is_plumbing(code)


def _job_of(timer: object) -> list[Any]:
    arguments = names.stored(timer, "args")
    spread = arguments if type(arguments) in (tuple, list) else ()
    return [names.stored(timer, "function"), names.stored(timer, "kwargs"), *spread]


def _futures_near(start: list[Any], depth: int, seen: set[int], *, in_lists: bool) -> list[Any]:
    """Futures and sets are not entered, and nor is anything in `seen`."""
    found, level, room = [], start, _MOST_OBJECTS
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
            elif cls is not set and (in_lists or not _is_collection(each)) and room > 0:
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
