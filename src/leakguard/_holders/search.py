"""The two questions that a live service asks: what holds these objects, and how large is each container?"""

import collections
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from leakguard._holders.paths import BOUNDED_ITEMS, WEAK_ITEMS
from leakguard._holders.roots import coroutine_roots, module_roots, modules_in
from leakguard._holders.walk import Walk


class Holder(NamedTuple):
    path: str | None  # None if no named path was found
    is_whole: bool  # False if the search was cut short


class Sizes(NamedTuple):
    counts: dict[str, int]  # by a key that stays the same from one call to the next
    paths: dict[str, str]  # for the keys that were asked for: the container's path as users read it
    is_whole: bool


def find_holder(
    things: Collection[object],
    is_own: Callable[[str], bool],
    coroutines: Iterable[object] = (),
    pause: Callable[[], None] = lambda: None,
) -> Holder:
    """The shortest named path to most of `things`: from own modules, else from `coroutines`, else from libraries."""
    wanted, own = set(map(id, things)), modules_in(is_own)
    with Walk(pause, skips=lambda module: False, enters_loops=True) as walk:
        steps: list[Callable[[], None]] = [
            lambda: walk.add(module_roots(own.__contains__), own.__contains__),
            lambda: walk.add(coroutine_roots(coroutines), own.__contains__),
            lambda: walk.add(module_roots(lambda module: module not in own)),
            walk.finish,
        ]
        for extend in steps:
            extend()
            found = collections.Counter(
                {trail: len(wanted.intersection(map(id, trail.objects))) for trail in walk.trails()}
            )
            for trail, number in found.most_common(1):
                if number:
                    return Holder((trail.holder if trail.is_items else trail).spell(), True)
        return Holder(None, walk.is_whole)


def measure(
    is_own: Callable[[str], bool],
    coroutines: Iterable[object] = (),
    pause: Callable[[], None] = lambda: None,
    spell: Collection[str] = (),
) -> Sizes:
    """The size of every container and chain that own modules and `coroutines` reach."""
    own = modules_in(is_own)
    with Walk(pause, enters_loops=True) as walk:
        walk.add(module_roots(own.__contains__), own.__contains__)
        walk.add(coroutine_roots(coroutines), own.__contains__)
        walk.finish()
        trails = walk.counted()
        paths = {key: trails[key].holder.spell() for key in spell if key in trails}
        return Sizes({key: trail.count for key, trail in trails.items()}, paths, walk.is_whole)


def causes(grown: Iterable[str]) -> list[str]:
    """Of the keys that grew, those that have no bound and do not merely lie inside another that grew."""
    outermost: list[str] = []
    for key in sorted(grown, key=len):
        if not any(key.startswith(outer) and key[len(outer)] in ".[" for outer in outermost):
            outermost.append(key)
    return [key for key in outermost if not key.endswith((BOUNDED_ITEMS, WEAK_ITEMS))]


def grown_since(earlier: Mapping[str, int], later: Mapping[str, int], least: int = 1) -> set[str]:
    return {key for key, count in later.items() if count - earlier.get(key, 0) >= least}
