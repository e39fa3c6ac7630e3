"""Finds tasks whose futures no running code can refer to, without a walk of the heap.

It is the garbage collector's method, applied to the few objects around some suspended tasks. An object with more
references than that region explains is held from outside, so all that it leads to is in use. A task is entered only
once the future that it waits for is in use, since holding a task gives no access to its variables. The tasks that
are never entered are stuck. An object that is left out of the region only makes more look used, so every limit here
errs towards "can wake".
"""

import asyncio
import collections
import functools
import gc
import itertools
import operator
import sys
import types
import weakref
from asyncio import Future, Task  # bound now, since tests mock the package's names
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.real import FREE_THREADED
from leakguard._waits.hooks.tasks import HAS_COMPILED_TASKS, callbacks_of, waiter_of

_ROOM, _ROOM_PER_TASK, _MOST_OBJECTS = 2000, 40, 20_000  # counting a region holds the GIL, so it is small
_LONGEST = 256  # a larger container is most likely shared
_ROUNDS = 5

_CONTAINERS = (dict, list, set, frozenset, tuple)
# An extension's object may be called through a pointer that is no reference. None of these is.
_PLAIN: tuple[type, ...] = (
    *_CONTAINERS,
    object,
    collections.deque,
    collections.OrderedDict,
    collections.defaultdict,
    functools.partial,
)
_PLAIN += (types.CellType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.SimpleNamespace)
_STEPPERS = ("FutureIter", "async_generator_asend", "anext_awaitable", "coroutine_wrapper")
_HEAP_TYPE = 1 << 9
_SLEEP = getattr(asyncio.tasks.sleep, "__code__", None)


class Proof(weakref.ref[Any]):
    """Refers to the future that a stuck task waits for. Proofs with one `group` depend on each other."""

    __slots__ = ("group",)

    group: object

    @property
    def holds(self) -> bool:
        """False once the task has been cancelled. Whatever it does then may wake the rest of its group."""
        return (waiter := self()) is not None and not Future.done(waiter)


class CountedRegion:
    """Some suspended tasks and the objects near them. Only `objects` refers to those, so all else goes by id."""

    def __init__(self, tasks: list[Any], pause: Callable[[], None], *, only_these: bool = False) -> None:
        self._pause = pause
        self.objects: dict[int, Any] = {}
        self.waiters: dict[int, int] = {}  # for each task, its future
        self.handles: set[int] = set()  # tasks and their coroutines, which anyone may hold
        self.exposed: list[int] = []  # what can be read off a handle
        self._pinned: list[object] = []  # the waiters, so that nothing else takes the id of one during the walk
        self._walk(tasks, only_these)
        self._pinned.clear()

    def unreachable(self) -> list[tuple[Task[Any], Proof]]:
        """Other threads run meanwhile, so what is left is counted again until one count finds no way in."""
        self._drop([key for key in self.exposed if key not in self.handles])
        for _ in range(_ROUNDS):
            self._pause()
            if not self.waiters:
                break
            if ways_in := self._held_from_outside() + self._awake():
                self._drop(ways_in)
                continue
            group, found = object(), []
            for task, waiter in self.waiters.items():
                proof = Proof(self.objects[waiter])
                proof.group = group
                found.append((self.objects[task], proof))
            return found
        return []

    def _walk(self, tasks: list[Any], only_these: bool) -> None:
        objects = self.objects
        level = [part for task in tasks if names.is_a(task, Task) for part in self._add_task(task)]
        while level:
            found: list[Any] = []
            for each in gc.get_referents(*level):
                if id(each) in objects or not _is_plain(cls := type(each)):
                    continue
                if len(objects) % 128 == 0:
                    self._pause()
                if len(objects) > min(_ROOM + _ROOM_PER_TASK * len(self.waiters), _MOST_OBJECTS):
                    return
                if issubclass(cls, Task):
                    found += () if only_these else self._add_task(each)
                elif not _is_shared(each):
                    objects[id(each)] = each
                    found.append(each)
            level = found

    def _add_task(self, task: Any) -> list[Any]:
        """The parts of it that were added: none, unless it is suspended in a way that is understood."""
        if id(task) in self.objects or type(task).__basicsize__ != Task.__basicsize__ or not _is_plain(type(task)):
            return []
        waiter = waiter_of(task)  # first: if this is still pending in the end, the rest has not changed
        if not names.is_a(waiter, Future):
            return []
        chain = list(names.await_chain(Task.get_coro(task)))
        # A generator may be suspended with borrowed references on its stack, which the count would get wrong.
        if not chain or any(type(each) is types.GeneratorType for each in chain) or names.code_of(chain[-1]) is _SLEEP:
            return []
        self._pause()
        parts = {id(each): each for each in (task, *chain)}
        self.objects.update(parts)
        self.handles.update(parts)
        self.waiters[id(task)] = id(waiter)
        self._pinned.append(waiter)
        exposed = [*map(id, gc.get_referents(task))]
        for private in (waiter, *callbacks_of(task)):
            if id(private) in exposed:
                exposed.remove(id(private))
        self.exposed += exposed
        return [task, *chain]

    def _held_from_outside(self) -> list[int]:
        inside = [object(), *self.objects.values()]  # the first shows how many references are our own
        size = len(inside)
        counts: Iterator[Any] = itertools.chain(
            map(operator.call, [functools.partial(gc.get_referents, *inside)]),
            map(sys.getrefcount, inside),
            map(weakref.getweakrefcount, inside),
        )
        edges, *numbers = counts  # no Python code runs within this one step, so no other thread does either
        explained = collections.Counter(map(id, edges))
        ours = numbers[0] + 1  # `objects` lacks the first
        return [
            id(each)
            for each, strong, weak in zip(inside[1:], numbers[1:size], numbers[size + 1 :], strict=True)
            if id(each) not in self.handles
            and (strong != ours + 2 * explained[id(each)] or (weak and weak != _ours_to(each)))  # `edges` doubles
        ]

    def _awake(self) -> list[int]:
        objects = self.objects
        return [task for task, waiter in self.waiters.items() if waiter not in objects or Future.done(objects[waiter])]

    def _drop(self, used: list[int]) -> None:
        """Take these out of the region, with all that they lead to."""
        objects, waiting = self.objects, collections.defaultdict(list)
        for task, waiter in self.waiters.items():
            waiting[waiter].append(task)
        while used:
            self._pause()
            level = [objects.pop(key) for key in used if key in objects]
            entered = [each for each in level if self.waiters.pop(id(each), None)]
            used = [key for key in map(id, gc.get_referents(*level)) if key in objects and key not in self.handles]
            used += [task for each in level for task in waiting.get(id(each), ())]
            used += [id(part) for task in entered for part in names.await_chain(Task.get_coro(task))]


def _ours_to(thing: object) -> int:
    """Our own weak references, such as proofs and origins, wake nothing."""
    return sum(type(reference).__module__.startswith("leakguard._") for reference in weakref.getweakrefs(thing))


def _is_shared(thing: Any) -> bool:
    """Whether it is not worth following."""
    if type(thing) is dict and "__builtins__" in thing:
        return True
    if type(thing) is collections.deque:  # a queue or lock keeps its waiters in one
        return len(thing) > _MOST_OBJECTS
    return type(thing) in _CONTAINERS and len(thing) > _LONGEST


_plain: dict[int, tuple[weakref.ref[type], bool]] = {}


def _is_plain(cls: type) -> bool:
    """Whether references are the only way to its instances."""
    known = _plain.get(id(cls))
    if known is None or known[0]() is not cls:
        if len(_plain) > 10_000:
            _plain.clear()
        known = _plain[id(cls)] = weakref.ref(cls), all(_are_plain(vars(type)["__mro__"].__get__(cls)))
    return known[1]


def _are_plain(bases: Iterable[type]) -> Iterator[bool]:
    for base in bases:
        own = vars(type)["__dict__"].__get__(base)
        is_compiled = not vars(type)["__flags__"].__get__(base) & _HEAP_TYPE or any(
            type(value) is types.WrapperDescriptorType or (name == "__new__" and type(value) is type(len))
            for name, value in list(own.items())
        )
        if is_compiled:
            name = names.class_name(base)
            yield any(base is each for each in (*_PLAIN, Future, Task)) or name.endswith((*_STEPPERS, "typing.Generic"))
        else:
            yield base is not asyncio.events.AbstractEventLoop


@functools.cache
def counts_are_exact() -> bool:
    """Whether this Python counts each reference that a suspended coroutine shows to the collector."""

    @types.coroutine
    def pause() -> Any:
        yield

    async def hold(thing: object) -> object:
        return [thing, thing, await pause()]

    thing: list[object] = []
    before, coroutine = sys.getrefcount(thing), hold(thing)
    coroutine.send(None)
    exact = sys.getrefcount(thing) - before == [*map(id, gc.get_referents(coroutine))].count(id(thing))
    coroutine.close()
    return exact and not FREE_THREADED and HAS_COMPILED_TASKS
