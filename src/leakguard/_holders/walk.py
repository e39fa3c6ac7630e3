"""A breadth-first search from named roots, which files each object under its shortest path."""

import asyncio
import collections
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakguard._cpython.names import is_a
from leakguard._holders import hooks
from leakguard._holders.paths import BOUNDED_ITEMS, ITEMS, WEAK_ITEMS, Trail
from leakguard._holders.roots import Root, is_ours, is_tooling, loaded_modules

_MOST_OBJECTS = 250_000  # for each call of `add`
LEVELS_OFF_WITHIN = 200  # rounds. A smaller bound needs no declaring, since the rounds reach it.
_WIDE = 1000  # objects on one path. The rest wait for `finish`, so that one large container hides no other path.
_MOST_LEFTOVERS = 50_000
_SLICE = 200  # objects between two pauses: a few milliseconds
_MOST_PINNING = 2000  # objects that are searched for a way from a weak entry's value back to its key


class Walk:
    """It holds all that it has reached, so use it in a `with` block and keep only what it says in words and numbers.

    `pause` is called every few milliseconds, and may raise to end the walk. `skips` is given a module's name, and
    says whether to leave out the instances of its classes. What the walk `beyond` has reached is left out too.
    An event loop leads to nearly everything, by paths that change with its timers, so it is entered only on request.
    """

    def __init__(
        self,
        pause: Callable[[], None] = lambda: None,
        *,
        skips: Callable[[str], bool] = is_tooling,
        beyond: "Walk | None" = None,
        enters_loops: bool = False,
    ) -> None:
        self.roots: dict[str, Trail] = {}
        self.is_whole = True  # False once it has left something out for lack of time
        self._pause, self._skips, self._enters_loops = pause, skips, enters_loops
        self._work = self._paused_at = self._limit = 0
        # A module's attributes are reached by their own names or not at all.
        self._seen: set[int] = (
            beyond._seen.copy() if beyond else {id(sys.modules), *(id(each) for _, each in loaded_modules())}
        )
        self._readers: dict[int, tuple[type, hooks.Reader | None]] = {}  # holding the class keeps its id unique
        self._queue: collections.deque[tuple[Trail, object]] = collections.deque()
        self._leftovers: collections.deque[tuple[Trail, Iterator[object]]] = collections.deque()
        self._weak: list[tuple[Trail, list[tuple[object, object]]]] = []
        self._enters: Callable[[str], bool] = lambda module: True

    def __enter__(self) -> "Walk":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of everything now. The trails refer to each other, so they would otherwise wait for the collector."""
        trails, self.roots = list(self.roots.values()), {}
        for each in (self._queue, self._leftovers, self._weak, self._readers, self._seen):
            each.clear()
        for number, trail in enumerate(trails):
            trails += [child for child in trail.children.values() if child.parent is trail]
            trail.children.clear()
            trail.objects.clear()
            if not number % (10 * _SLICE):
                self._pause()

    def add(self, roots: Iterable[Root], classes: Callable[[str], bool] = lambda module: True) -> None:
        """Follow these roots, apart from what earlier ones reach. `classes` picks, by module, the classes to enter."""
        self._enters, self._limit = classes, self._work + _MOST_OBJECTS
        for name, thing in roots:
            if id(type(thing)) not in hooks.ATOMS and id(thing) not in self._seen and self._is_worth_a_path(thing):
                self._reach(self._root(name), thing)
            self._spend(1)
        self._drain()

    def add_all(self, roots: Iterable[Root]) -> None:
        """Like `add`, but a plain function counts too, and no class is entered."""
        for name, thing in roots:
            if id(thing) not in self._seen:
                self._reach(self._root(name), thing)
        self.add((), lambda module: False)

    def _root(self, name: str) -> Trail:
        return self.roots.get(name) or self.roots.setdefault(name, Trail(None, name))

    def finish(self) -> None:
        """Follow what was put off: the entries of weak dictionaries, then the rest of large containers and chains."""
        self._limit = self._work + _MOST_LEFTOVERS
        while (self._weak or self._leftovers) and self._work < self._limit:
            if self._weak:
                self._reach_weak(*self._weak.pop())
            else:
                trail, things = self._leftovers.popleft()
                if self._reach_some(trail, things):
                    self._leftovers.append((trail, things))
            self._drain()
        self.is_whole &= not (self._weak or self._leftovers)

    def has_reached(self, thing: object) -> bool:
        return id(thing) in self._seen

    def trails(self) -> Iterator[Trail]:
        """Root by root, in the order in which they were added."""
        for root in list(self.roots.values()):
            for trail in root.subtree():
                self._spend(1)
                yield trail

    def counted(self) -> dict[str, Trail]:
        """The paths that can grow, by their keys: the items of containers, and chains."""
        return {trail.key: trail for trail in self.trails() if trail.is_items or trail.link}

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work - self._paused_at >= _SLICE:
            self._paused_at = self._work
            self._pause()

    def _reach(self, trail: Trail, thing: object) -> None:
        if self._reader(type(thing)) is None or (is_a(thing, type) and not self._is_entered(thing)):
            return
        self._seen.add(id(thing))
        trail.objects.append(thing)
        self._queue.append((trail, thing))

    def _is_worth_a_path(self, thing: object) -> bool:
        if type(thing) is types.FunctionType:
            return not hooks.is_plain_function(thing)
        return self._reader(type(thing)) is not None

    def _is_entered(self, cls: Any) -> bool:
        module = hooks.module_of_class(cls)
        return self._enters(module) and not self._skips(module) and not is_ours(module)

    def _reader(self, cls: type) -> hooks.Reader | None:
        if (known := self._readers.get(id(cls))) is None:
            is_left_out = any(self._skips(module) or is_ours(module) for module in hooks.modules_of(cls))
            is_left_out |= not self._enters_loops and hooks.inherits(cls, asyncio.AbstractEventLoop)
            known = self._readers[id(cls)] = cls, None if is_left_out else hooks.reader_for(cls)
            self._spend(10)
        return known[1]

    def _drain(self) -> None:
        queue, seen, atoms = self._queue, self._seen, hooks.ATOMS
        while queue and self._work < self._limit:
            trail, thing = queue.popleft()
            read = self._reader(type(thing))
            if read is None:  # its `__class__` was assigned meanwhile
                continue
            named, items, weak_entries = read(thing)
            bound = hooks.declared_bound(named) if named else 0
            for label, value in named:
                if id(type(value)) not in atoms and id(value) not in seen and self._is_worth_a_path(value):
                    child = trail.child(label, value)
                    child.bound = bound
                    if child.link and len(child.objects) >= _WIDE:
                        self._leftovers.append((child, iter([value])))
                    else:
                        self._reach(child, value)
            if items is not None:
                is_bounded = items.is_bounded or max(items.size, LEVELS_OFF_WITHIN) <= max(bound, trail.bound)
                child = trail.child(BOUNDED_ITEMS if is_bounded else ITEMS)
                child.size += items.size
                if items.size and (len(child.objects) >= _WIDE or self._reach_some(child, items.things)):
                    self._leftovers.append((child, items.things))
            if weak_entries is not None:
                self._weak.append((trail, weak_entries))
            self._spend(1 + len(named) // 8)
        self.is_whole &= not queue
        queue.clear()

    def _reach_some(self, trail: Trail, things: Iterator[object]) -> bool:
        """Returns whether there may be more."""
        try:
            some = list(itertools.islice(things, _WIDE))
        except RuntimeError:  # another thread changed the container
            self.is_whole = False
            return False
        if not hooks.ATOMS.issuperset(map(id, map(type, some))):
            for thing in some:
                if id(type(thing)) not in hooks.ATOMS and id(thing) not in self._seen:
                    self._reach(trail, thing)
        self._spend(len(some) // 64)
        return len(some) == _WIDE

    def _reach_weak(self, trail: Trail, entries: list[tuple[object, object]]) -> None:
        """An entry counts as held only if its own value keeps its key alive."""
        pinned, loose = trail.child(ITEMS), trail.child(WEAK_ITEMS)
        for key, value in entries:
            if self._work >= self._limit:
                self.is_whole = False
                return
            child = pinned if key is not None and id(key) not in self._seen and self._leads(value, key) else loose
            child.size += 1
            self._reach_some(child, iter([value]))
            self._spend(1)

    def _leads(self, start: object, goal: object) -> bool:
        level, met = [start], {id(start)}
        while level and len(met) < _MOST_PINNING and id(goal) not in met:
            inside = [each for each in level if not is_a(each, type) and self._reader(type(each))]
            fresh = {id(each): each for each in gc.get_referents(*inside)[:_MOST_PINNING]}
            level = [each for key, each in fresh.items() if key not in met and key not in self._seen]
            met.update(fresh)
            self._spend(len(fresh) // 4)
        return id(goal) in met
