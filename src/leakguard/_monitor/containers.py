"""Finds the containers of product code that grow while the process's memory does."""

import asyncio
import collections
import contextlib
import gc
import itertools
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from typing import NamedTuple

from leakguard._core.frames import OwnCode
from leakguard._cpython import names
from leakguard._cpython.real import Real
from leakguard._holders import causes
from leakguard._holders.hooks import inherits, module_of_class, reader_for
from leakguard._holders.paths import Trail
from leakguard._holders.roots import coroutine_roots, is_tooling, module_roots, modules_in
from leakguard._holders.walk import Walk
from leakguard._monitor.growth import Cohorts, GrowthModel, fifth_of
from leakguard._monitor.kinship import less_connections

_LEAST_MEMORY = 2**20  # bytes that the process must have gained since the container began to grow
_LEAST_ITEMS, _LEAST_BYTES = 100, 2**18  # one or the other, of the container's own gain
_MOST_TRACKED = 1000
_MOST_FOREIGN = 2  # instances of libraries' classes on the path to a container
_EXAMINED, _MOST_OBJECTS, _DEEPEST = 10, 1000, 6  # items, and the objects near them
_FREE_WALK, _SHARE = 0.5, 0.02  # a walk that takes more seconds of CPU than the first gets that share of the time
# Loops and tasks are not entered. What they hold grows with the tasks, which have sites of their own.
_LOOP_MODULES = ("asyncio.events", "uvloop.loop", asyncio.Future.__module__)


class GrowingContainer(NamedTuple):
    path: str
    size: int
    since: float  # by the monotonic clock


class _Container:
    """One that has grown since it was first seen. Its items have no identity, so the newest are taken to go first."""

    def __init__(self, memory: int, window: int) -> None:
        self.size = self.gain = 0
        self.memory_before, self.since = memory, Real.clock()
        self.cohorts: dict[int, int] = {}
        self.growth = GrowthModel(window)
        self.path: str | None = None  # set while it has the verdict
        self._newest: tuple[int, ...] = ()
        self._replacing_since: int | None = None

    def has_levelled_off(self, number: int, newest: list[object], window: int) -> bool:
        """Whether new items have only replaced old ones for a window, as in a cache that is full."""
        earlier, self._newest = self._newest, (*map(id, newest),)
        if number in self.cohorts or earlier == self._newest:
            self._replacing_since = None
        elif self._replacing_since is None:
            self._replacing_since = number
        return self._replacing_since is not None and number - self._replacing_since >= window

    def change(self, number: int, items: int) -> None:
        self.gain += items
        if items > 0:
            self.cohorts[number] = items
        while items < 0 and self.cohorts:
            cohort, count = self.cohorts.popitem()
            if (items := items + count) > 0:
                self.cohorts[cohort] = items


class Containers:
    def __init__(self, own: OwnCode, window: int, recogniser: Callable[[], Callable[[object], bool]]) -> None:
        """`recogniser` tells tasks, threads and resources. A container of those is left to their own sites."""
        self._own, self._window, self._recogniser = own, window, recogniser
        self._sizes: dict[str, tuple[int, int]] = {}  # the items on each path, and the containers that they are in
        self._tracked: dict[str, _Container] = {}
        self._memory: collections.deque[int] = collections.deque(maxlen=window + 1)
        self._next_walk, self._not_before, self._memory_at_walk = 1, 0.0, 0

    def growing(self) -> list[GrowingContainer]:
        return [GrowingContainer(each.path, each.size, each.since) for each in self._tracked.values() if each.path]

    def sample(
        self,
        number: int,
        memory: int,
        inbound: Cohorts,
        coroutines: Callable[[], Iterable[object]],
        pause: Callable[[], None],
    ) -> None:
        self._memory.append(memory)
        if number < self._next_walk or Real.clock() < self._not_before:
            self._judge_growth(number, inbound)
            return
        began, product = time.thread_time(), modules_in(self._own.is_product)
        with Walk(pause, skips=lambda module: module in _LOOP_MODULES or is_tooling(module)) as walk:
            walk.add(module_roots(product.__contains__), product.__contains__)
            walk.add(coroutine_roots(coroutines()), product.__contains__)
            trails = walk.counted()
            self._resize(number, trails, is_whole=walk.is_whole)
            self._judge_growth(number, inbound)
            self._give_verdicts(number, trails, product)
        cost = time.thread_time() - began
        self._next_walk, self._memory_at_walk = number + fifth_of(self._window), memory
        self._not_before = Real.clock() + cost / _SHARE if cost > _FREE_WALK else 0

    def _resize(self, number: int, trails: dict[str, Trail], *, is_whole: bool) -> None:
        earlier = self._sizes
        self._sizes = {key: (trail.count, len(trail.holder.objects)) for key, trail in trails.items()}
        for key, (size, containers) in self._sizes.items():
            size_before, containers_before = earlier.get(key, (size, containers))
            # Items that came inside new containers are the growth of whatever holds those.
            change = 0 if containers > containers_before else size - size_before
            if change > 0 and key not in self._tracked and len(self._tracked) < _MOST_TRACKED:
                self._tracked[key] = _Container(self._memory_at_walk, self._window)
            if (container := self._tracked.get(key)) is not None:
                container.size = size
                container.change(number, change)
        tracked = self._tracked.items()
        self._tracked = {key: each for key, each in tracked if each.gain > 0 and (key in trails or not is_whole)}

    def _judge_growth(self, number: int, inbound: Cohorts) -> None:
        for container in self._tracked.values():
            cohorts = container.cohorts
            container.growth.add(number, cohorts, lambda: less_connections(cohorts, inbound, self._window))  # noqa: B023

    def _give_verdicts(self, number: int, trails: dict[str, Trail], product: frozenset[str]) -> None:
        leading = {*causes(key for key, each in self._tracked.items() if each.growth.is_growing)}
        for key, container in [*self._tracked.items()]:
            if key not in leading:
                container.path = None
            elif (trail := trails.get(key)) is None:
                continue
            elif container.has_levelled_off(number, _newest_items(trail), self._window):
                del self._tracked[key]
            elif container.path is None and _is_products(trail, product):
                container.path = trail.holder.spell() if self._is_leak(container, trail) else None

    def _is_leak(self, container: _Container, trail: Trail) -> bool:
        if self._memory[-1] <= self._memory[0] or self._memory[-1] - container.memory_before < _LEAST_MEMORY:
            return False
        gain, items = container.gain, _newest_items(trail)
        is_instance = self._recogniser()
        near = [*_near(items, is_instance)]
        # A mapping gives two objects for each item. Far more instances than items means that they reach a registry.
        if len(items) / 4 <= sum(map(is_instance, near)) <= 3 * len(items) and items:
            return False
        return gain >= _LEAST_ITEMS or gain * sum(map(_size_of, near)) >= _LEAST_BYTES * max(len(items) / 2, 1)


def _is_products(trail: Trail, product: frozenset[str]) -> bool:
    """Whether product code has it nearly at hand, as in `app.state.cache`, and not deep inside a library."""
    modules = (module_of_class(type(each.objects[0])) for each in trail.holder.lineage()[:-1] if each.objects)
    return sum(module not in product and module != "builtins" for module in modules) <= _MOST_FOREIGN


def _newest_items(trail: Trail) -> list[object]:
    for container in trail.holder.objects[-1:] if trail.is_items else ():
        if (read := reader_for(type(container))) is not None and (items := read(container).items) is not None:
            with contextlib.suppress(RuntimeError):  # another thread has changed it
                return [*itertools.islice(items.things, _EXAMINED)]
    return trail.objects[-_EXAMINED:]


def _near(items: list[object], stops_at: Callable[[object], bool]) -> Iterator[object]:
    """The items, and what they refer to apart from what the whole program shares."""
    level, seen = items, {*map(id, items)}
    for _ in range(_DEEPEST):
        yield from level
        inner = [each for each in level if not stops_at(each) and _is_private(each)]
        level = [*{id(each): each for each in gc.get_referents(*inner) if id(each) not in seen}.values()]
        del level[max(_MOST_OBJECTS - len(seen), 0) :]
        seen.update(map(id, level))


def _is_private(thing: object) -> bool:
    if issubclass(cls := type(thing), (type, types.ModuleType, Context)) or inherits(cls, asyncio.AbstractEventLoop):
        return False
    return not (type(thing) is dict and "__builtins__" in thing) and _size_of(thing) < _LEAST_BYTES


def _size_of(thing: object) -> int:
    """0 where that would run the user's code."""
    return sys.getsizeof(thing) if type(names.stored(type(thing), "__sizeof__")) is types.MethodDescriptorType else 0
