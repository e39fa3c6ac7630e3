"""Decides how many rounds to run, and what grew with each of them."""

import collections
import contextlib
import gc
from collections.abc import Callable, Generator, Iterable
from types import FrameType
from typing import NamedTuple, Protocol

from leakguard._core.frames import Frames
from leakguard._cpython.places import Place
from leakguard._cpython.real import Real
from leakguard._holders.adders import Adders
from leakguard._holders.additions import Addition, probe_for
from leakguard._holders.scene import PATHS, Scene
from leakguard._holders.search import causes, grown_since
from leakguard._holders.walk import LEVELS_OFF_WITHIN
from leakguard._model import Leak

_FEW = 4  # rounds after the first, while new paths appear. A chain needs three links before it has a size.
# A count that falls back within the limit fails to rise between some two of these, whatever its period.
_CHECKS = (20, 40, 100, LEVELS_OFF_WITHIN)
# The last rounds are spread over time, so that work which is still in flight can end.
_LAST_ROUNDS, _QUICK_PACE, _SLOW_PACE = 10, 0.01, 0.15
_MOST_SECONDS = 120.0


class Growth(NamedTuple):
    key: str
    path: str
    left: str
    origin: Place | None
    may_end: bool  # what is added includes tasks, threads or timers, which may remove themselves

    def leak(self, frames: Frames) -> Leak:
        origin = frames.of(self.origin) if self.origin else None
        return Leak(kind="growth", function=self.path, held_by=self.path, left=self.left, origin=origin)


class GrowthRules(Protocol):
    """What counts as growth."""

    def is_own(self, file: str) -> bool: ...

    def is_settled(self, addition: Addition) -> bool:
        """Whether its holder is reported or excused already."""

    def is_candidate(self, addition: Addition) -> bool:
        """Asked before the line that adds is known. It spares most tests the slower rounds."""

    def on_call(self, frame: FrameType) -> None:
        """Own code is entered during the traced round."""

    def growth(self, addition: Addition) -> Growth | None: ...


class Rounds:
    """Run a round for each value of `schedule`, after waiting for that many seconds. Close it when a round fails."""

    def __init__(
        self, scene: Scene, rules: GrowthRules, warmed_up: Callable[[], None], proven: frozenset[str] = frozenset()
    ) -> None:
        """`warmed_up` is called after the first round. If any keys are `proven`, a few rounds reproduce just those."""
        self.proven = proven
        self.found: list[Growth] = []
        self.paths: frozenset[str] = frozenset()  # of all the holders that those name
        self.undecided: list[Growth] = []  # they grew for as long as the rounds went on
        self.examined: frozenset[str] = frozenset()  # the keys of the suspects that took more than a few rounds
        self.count = 0
        self._scene, self._rules, self._warmed_up = scene, rules, warmed_up
        self._shared: dict[str, set[str]] = {}  # for each key, the others that hold the same new objects

    @property
    def is_whole(self) -> bool:
        """False if a search was cut short."""
        return self._scene.is_whole

    def schedule(self) -> Generator[float]:
        with contextlib.closing(self._scene):
            yield from self._search()

    def _search(self) -> Generator[float]:
        yield from self._run(1)
        self._warmed_up()
        sizes = self._scene.measure()
        for _ in range(_FEW):
            yield from self._run(1)
            before, sizes = sizes, self._scene.measure()
            if PATHS not in (grown := grown_since(before, sizes)):
                break
        if keys := self._candidates(causes(grown - {PATHS})):
            self.undecided = yield from self._examine(keys)
            self.examined = frozenset(keys)
            if not self.proven:
                yield from self._confirm()
            proven = [growth for growth in self.undecided if growth.key in self.proven]
            self.found, self.paths = _one_for_each_cause(proven, self._shared), frozenset(each.path for each in proven)
            self.undecided = [] if self.proven else self.undecided

    def _run(self, rounds: int, pace: float = 0) -> Generator[float]:
        for _ in range(rounds):
            self.count += 1
            yield pace

    def _candidates(self, keys: list[str]) -> list[str]:
        """Without those that hold the same new objects as a holder that is settled, since they have the same cause."""
        additions = [Addition(key, self._scene, region, None) for key in keys if (region := self._scene.region_of(key))]
        try:
            shared, settled = _sharing(additions), {each.key for each in additions if self._rules.is_settled(each)}
            rest = (each for each in additions if settled.isdisjoint((each.key, *shared[each.key])))
            return [each.key for each in rest if self._rules.is_candidate(each)]
        finally:
            for addition in additions:
                addition.close()

    def _examine(self, keys: list[str]) -> Generator[float, None, list[Growth]]:
        """Trace one round, and describe what it adds."""
        regions = {key: region for key in keys if (region := self._scene.region_of(key))}
        probes = {key: probe_for(key, region) for key, region in regions.items()}
        adders = Adders(probes, self._rules.is_own, self._rules.on_call)
        before = self._scene.measure()
        with adders.tracing():
            yield from self._run(1)
        still = grown_since(before, self._scene.measure())
        additions = [
            Addition(key, self._scene, region, adders.of(key))
            for key, region in regions.items()
            if key in still and key in region.latest.trails
        ]
        try:
            self._shared = _sharing(additions)
            return [growth for growth in map(self._rules.growth, additions) if growth is not None]
        finally:
            for addition in additions:
                addition.close()

    def _confirm(self) -> Generator[float]:
        """Run on until each suspect has levelled off, or has outgrown the limit."""
        deadline = Real.clock() + _MOST_SECONDS
        sizes, since = self._measure(), self.count
        for check in _CHECKS:
            while self.undecided and self.count < check:
                if Real.clock() > deadline:
                    return
                yield from self._run(1)
            sizes, since = self._keep_rising(sizes, since), self.count
        if self.undecided:
            pace = _QUICK_PACE
            if any(growth.may_end for growth in self.undecided):
                yield from self._run(_LAST_ROUNDS, pace := _SLOW_PACE)  # what ends now would hide what stays
                sizes, since = self._measure(), self.count
            yield from self._run(_LAST_ROUNDS, pace)
            self._keep_rising(sizes, since)
        self.proven = frozenset(growth.key for growth in self.undecided)

    def _measure(self) -> dict[str, int]:
        if not self.undecided:
            return {}
        gc.collect()  # a finaliser may remove the entries of objects that are garbage
        return self._scene.measure()

    def _keep_rising(self, before: dict[str, int], since: int) -> dict[str, int]:
        """Keep the suspects that have gained half an item a round. The slack is for items that come and go."""
        sizes = self._measure()
        rising = grown_since(before, sizes, (self.count - since + 1) // 2)
        self.undecided = [growth for growth in self.undecided if growth.key in rising]
        return sizes


def _sharing(additions: list[Addition]) -> dict[str, set[str]]:
    holders: dict[int, set[str]] = collections.defaultdict(set)
    for addition in additions:
        for thing, _ in addition.added:
            holders[id(thing)].add(addition.key)
    return {each.key: {key for thing, _ in each.added for key in holders[id(thing)]} for each in additions}


def _one_for_each_cause(growths: Iterable[Growth], shared: dict[str, set[str]]) -> list[Growth]:
    """Containers that one line adds to are one finding.

    So are those that hold the same new objects, unless different functions add plain data to them.
    """
    kept: list[Growth] = []
    for growth in growths:
        for index, first in enumerate(kept):
            functions = {each.origin.function for each in (first, growth) if each.origin}
            is_shared = first.key in shared[growth.key] and (len(functions) < 2 or growth.may_end)
            if is_shared or (first.origin is not None and first.origin == growth.origin):
                kept[index] = first._replace(left=f"{first.left}, also held by {growth.path}")
                break
        else:
            kept.append(growth)
    return kept
