"""Why a task that nothing can wake may not be stuck: another task may cancel it, or it keeps a server open."""

import asyncio
import collections
import gc
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.places import variables
from leakguard._cpython.real import running_loop
from leakguard._cpython.tasks import current_task, is_task, unfinished_on
from leakguard._waits import wait
from leakguard._waits.hooks import tasks
from leakguard._waits.hooks.frames import has_base, is_plumbing, values_of
from leakguard._waits.reach import CodeReach, attributes_of, is_boundary

_COLLECTIONS = (list, set, frozenset, dict, collections.deque)
_CONNECTIONS = ("BaseTransport", "UVBaseTransport", "BaseProtocol", "StreamReader", "StreamWriter")
_MOST_OBJECTS = 300  # near one task's variables
_MOST_REACHED = 5000
_TRIES = 50


class Keepers:
    """Which tasks each task waits for, or holds in a variable and not through a collection.

    A loop's tasks are scanned once, so the proofs of one sample can share that work. It keeps only ids.
    """

    def __init__(self, pause: Callable[[], None]) -> None:
        self._pause = pause
        self._scanned: set[int] = set()
        self._keepers: dict[int, list[int]] = collections.defaultdict(list)
        self._fruitless: collections.Counter[object] = collections.Counter()
        self._cancels: dict[object, bool] = {}

    def scan(self, loop: Any) -> None:
        if id(loop) in self._scanned:
            return
        self._scanned.add(id(loop))
        asking = current_task(loop) if loop is running_loop() else None  # as at the end of a block
        for index, task in enumerate(unfinished_on(loop)):
            if index % 32 == 0:
                self._pause()
            for kept in self._kept_by(task) if task is not asking else ():
                self._keepers[id(kept)].append(id(task))

    def of(self, task: object) -> list[int]:
        return self._keepers.get(id(task), [])

    def _kept_by(self, task: Any) -> list[Any]:
        chain = tasks.chain_of(task)
        if tasks.is_running(chain):  # the collector does not see the variables of a running frame
            frame = names.frame_of(chain[0])
            found, values = [], list(variables(frame).values()) if frame is not None else []
        else:
            found = list(tasks.awaited_by(task, chain))
            values = [value for each in chain if not is_plumbing(names.code_of(each)) for value in values_of(each)]
        for value in values:
            if tasks.is_future(value):
                found += tasks.wait_on_future(value).awaited
            elif type(value) is types.BuiltinFunctionType:  # such as `task.cancel`
                found.append(value.__self__)
            else:
                found += tasks.completing_in(value)
        return [each for each in (*found, *self._in_attributes(task, chain, values)) if is_task(each)]

    def _in_attributes(self, task: Any, chain: list[Any], values: list[Any]) -> list[Any]:
        """These count only if its code may cancel something. It is expensive, so alike tasks share a few tries."""
        codes = tuple(map(id, map(names.code_of, chain)))
        if self._fruitless[codes] >= _TRIES or self._cancels.get(codes) is False:
            return []
        found = [each for each in _near(values, 3, lambda each: False) if is_task(each) and each is not task]
        if not found:
            self._fruitless[codes] += 1
        elif codes not in self._cancels:
            self._cancels[codes] = CodeReach(_MOST_REACHED, self._pause).add([*chain, *values]).cancels
        return found if self._cancels.get(codes) else []


def is_serving(task: Any) -> bool:
    """Whether it waits for an event or a bare future, has an open server at hand, and handles no connection."""
    chain = tasks.chain_of(task)
    if tasks.wait_of(task, chain).primitive not in (wait.FUTURE, wait.EVENT):
        return False
    values = [value for each in chain for value in values_of(each)]
    values += [value.__self__ for value in values if type(value) is types.MethodType]  # `async with server`
    if any(map(_is_connection, values)):
        return False
    return any(map(_is_open_server, _near(values, 5, _is_connection, in_lists=True)))


def _is_connection(thing: object) -> bool:
    return has_base(thing, *_CONNECTIONS)


def _is_open_server(thing: Any) -> bool:
    module = str(type(thing).__module__).partition(".")[0]
    if names.is_a(thing, asyncio.Server) or (module in ("uvloop", "winloop") and has_base(thing, "Server")):
        return bool(thing.sockets)
    return module in ("grpc", "http", "socketserver") and has_base(thing, "Server", "BaseServer")


def _near(
    values: Iterable[Any], depth: int, is_closed: Callable[[object], bool], *, in_lists: bool = False
) -> Iterator[Any]:
    """The values and their attributes, so many steps deep."""
    level, seen = list(values), set()
    for _ in range(depth):
        following: list[Any] = []
        for each in level[:_MOST_OBJECTS]:
            if id(each) in seen:
                continue
            seen.add(id(each))
            yield each
            if type(each) is types.FunctionType:
                following += gc.get_referents(*each.__closure__ or ())
            elif type(each) in _COLLECTIONS:
                following += each if in_lists and type(each) is list else ()
            elif not (is_boundary(each) or names.is_coroutine(each) or is_closed(each)):
                following += _attribute_values(each)
        level = following


def _attribute_values(thing: object) -> list[Any]:
    """Read through the collector, since asking for `__dict__` slows the object. It shows the values, or that dict."""
    parts = gc.get_referents(thing)[:_MOST_OBJECTS]
    others = [part for part in parts if not names.is_a(part, type)]
    if len(others) == 1 and type(others[0]) is dict:  # either that, or its only attribute: the object will tell
        return [*attributes.values()] if (attributes := attributes_of(thing)) is not None else []
    return others
