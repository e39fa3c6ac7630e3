"""Describes what one round added to a container or chain."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from leakguard._cpython.names import class_name
from leakguard._holders import hooks
from leakguard._holders.adders import Adder
from leakguard._holders.paths import ITEMS, Trail
from leakguard._holders.roots import Root
from leakguard._holders.scene import Region, Scene
from leakguard._holders.walk import Walk

_NEWEST = 20  # items that stand for all that a round adds
_MOST_SEARCHED = 100_000


class Added(NamedTuple):
    """An object that is new, and that only the round's additions hold."""

    thing: object
    trail: Trail


class Addition:
    """It holds the new objects, so it is closed as soon as they have been judged."""

    def __init__(self, key: str, scene: Scene, region: Region, adder: Adder | None) -> None:
        self.key, self.region, self.adder = key, region, adder
        self.trail = trail = region.latest.trails[key]
        shorter = scene.modules.shorter_path(trail.holder) if trail.is_items else None
        self.path = shorter or trail.holder.spell()
        self.is_in_scheduler = shorter is None and region is scene.schedulers
        self.is_in_library = shorter is not None or region is scene.libraries
        self.number = trail.count - (before.count if (before := region.earlier.trails.get(key)) else 0)
        items = list(itertools.islice(_members(trail), _MOST_SEARCHED))
        new = [each for each in items if id(type(each)) not in hooks.ATOMS and not self.is_old(each)]
        self._walk = Walk(beyond=region.earlier.walk)
        name = self.path + (ITEMS if trail.is_items else "")
        self._walk.add_all(Root(name, each) for each in new[:_NEWEST])
        self.added = [Added(thing, each) for each in self._walk.trails() for thing in each.objects]
        self.things = [thing for thing, _ in self.added]
        self.items = new[:_NEWEST] or items[:_NEWEST]

    @property
    def is_in_cache(self) -> bool:
        """A `functools` cache adds its entry from C, so the line that called it seems to."""
        return any(map(hooks.is_cache, self.trail.holder.objects))

    def is_old(self, thing: object) -> bool:
        """Whether it was held before the round."""
        return self.region.earlier.walk.has_reached(thing)

    def words(self, *tests: Callable[[object], bool]) -> str:
        """They end with the nearest new object that passes a test. An earlier test wins over a later one."""
        number, first = self.number, _type_name(self.items[0]) if self.items else "item"
        text = f"each round adds {number:,} {first}{'' if number == 1 else ' objects'}"
        notable = (each for test in (*tests, _has_a_telling_class) for each in self.added if test(each.thing))
        if (shown := next(notable, None)) is not None:
            return f"{text}: {shown.trail.spell()} → {_type_name(shown.thing)}"
        return f"{text}: {self.path}{ITEMS if self.trail.is_items else ''} → {first}"

    def close(self) -> None:
        self._walk.close()
        self.added, self.things, self.items = [], [], []


def _has_a_telling_class(thing: object) -> bool:
    return hooks.module_of_class(type(thing)) not in ("builtins", "functools", "collections")


def _type_name(thing: object) -> str:
    return class_name(type(thing)).rpartition(".")[2]


def neighbours(things: Iterable[object]) -> Iterator[object]:
    """What they refer to, old or new."""
    for thing in things:
        if (read := hooks.reader_for(type(thing))) is not None:
            named, items, _ = read(thing)
            yield from (value for _, value in named)
            with contextlib.suppress(RuntimeError):  # another thread changed it
                yield from list(itertools.islice(items.things, _NEWEST)) if items else ()


def _members(trail: Trail) -> Iterator[object]:
    if not trail.is_items:
        yield from (thing for each in trail.holder.subtree() for thing in each.objects)
        return
    for container in trail.holder.objects:
        if (read := hooks.reader_for(type(container))) is not None:
            _, items, weak_entries = read(container)
            with contextlib.suppress(RuntimeError):
                yield from list(itertools.islice(items.things, _MOST_SEARCHED)) if items else ()
            yield from (value for _, value in reversed(weak_entries or ()))


def probe_for(key: str, region: Region) -> Callable[[], int]:
    """A number that rises when the container is added to, or when another takes its place."""
    holder, before = region.latest.trails[key].holder, region.earlier.trails.get(key)
    things, earlier = holder.objects[:100], before.holder.objects[:100] if before else []
    if region.latest.trails[key].is_items and set(map(id, things)) <= set(map(id, earlier)):
        sizers = [sizer for sizer in map(hooks.sizer, things) if sizer is not None]
        return lambda: sum(sizer() for sizer in sizers)
    changes, current = 0, _resolve(holder)

    def probe() -> int:
        nonlocal changes, current
        current, previous = _resolve(holder), current
        changes += list(map(id, current)) != list(map(id, previous))
        return changes

    return probe


def _resolve(trail: Trail) -> list[object]:
    """What the path's last name refers to now."""
    if trail.parent is None:
        module, _, name = trail.label.rpartition(".")
        return [hooks.global_variable(module, name)]
    found: list[object] = []
    for owner in trail.parent.objects[:10]:
        if (read := hooks.reader_for(type(owner))) is not None:
            found += [value for label, value in read(owner).named if label == trail.label]
    return found
