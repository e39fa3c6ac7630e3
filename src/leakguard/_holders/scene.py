"""Measures the heap between rounds, and walks again only the parts that have changed."""

import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakguard._holders import hooks
from leakguard._holders.paths import BOUNDED_ITEMS, ITEMS, Trail
from leakguard._holders.roots import Root, is_library, loaded_modules, module_roots, modules_in, unset_globals
from leakguard._holders.walk import Walk

PATHS = ""  # the key for the number of paths


class Survey:
    """One walk, with a fast test of whether another would find the same."""

    def __init__(self, walk: Walk, roots: list[Root]) -> None:
        self.walk, self.trails, self._roots = walk, walk.counted(), _identities(roots)
        trails = list(walk.trails())
        self.paths = len(trails)
        # A cache with a bound changes with nearly every call, and cannot be a finding.
        things = [
            thing
            for trail in trails
            if ITEMS in trail.children or BOUNDED_ITEMS not in trail.children
            for thing in trail.objects
        ]
        self._sizers = [sizer for sizer in map(hooks.sizer, things) if sizer is not None]
        # A large container is only measured: to list its items could cost more than the walk did.
        self._owners = [thing for thing in things if (sizer := hooks.sizer(thing)) is None or sizer() < 10_000]
        self._owners += [part for thing in self._owners for part in self._parts(thing)]
        self._state = self._read()

    def _parts(self, thing: Any) -> Iterable[object]:
        """The cells and dicts in which it keeps its references."""
        if type(thing) is types.FunctionType:
            return thing.__closure__ or ()
        return [each for each in gc.get_referents(thing) if type(each) is dict and not self.walk.has_reached(each)]

    def _read(self) -> tuple[list[int], list[int]]:
        referents = gc.get_referents(*self._owners)
        is_atom = map(hooks.ATOMS.__contains__, map(id, map(type, referents)))
        others = itertools.compress(referents, map(operator.not_, is_atom))
        return list(map(operator.call, self._sizers)), list(map(id, others))

    def is_current(self, roots: list[Root]) -> bool:
        return self._roots == _identities(roots) and self._state == self._read()

    def close(self) -> None:
        self._sizers, self._owners, self.trails = [], [], {}
        self.walk.close()


def _identities(roots: list[Root]) -> list[int]:
    return [id(thing) for _, thing in roots if id(type(thing)) not in hooks.ATOMS]


class Region:
    """What some roots hold, beyond what the `outer` region does. It keeps its latest two surveys."""

    def __init__(
        self,
        roots: Callable[[], Iterable[Root]],
        classes: Callable[[str], bool],
        outer: "Region | None" = None,
        *,
        enters_loops: bool = False,
    ) -> None:
        self.roots, self._classes, self._outer = roots, classes, outer
        self._enters_loops = enters_loops
        self._surveys: list[Survey] = []

    @property
    def latest(self) -> Survey:
        return self._surveys[-1]

    @property
    def earlier(self) -> Survey:
        return self._surveys[0]

    def trails(self) -> Iterable[Trail]:
        return self.latest.walk.trails() if self._surveys else ()

    def survey(self) -> Survey:
        roots = list(self.roots())
        if len(self._surveys) > 1:
            self._surveys.pop(0).close()
        if not (self._surveys and self.latest.is_current(roots)):
            walk = Walk(beyond=self._outer.latest.walk if self._outer else None, enters_loops=self._enters_loops)
            walk.add(roots, self._classes)
            walk.finish()
            self._surveys.append(Survey(walk, roots))
        return self.latest

    def close(self) -> None:
        while self._surveys:
            self._surveys.pop().close()


class Modules:
    """What modules hold. The project's are surveyed in full. Of libraries', only the containers that grow are."""

    def __init__(self, is_watched: Callable[[str], bool], is_own: Callable[[str], bool]) -> None:
        """Both are asked about a file. An own module that is not watched is no library either."""
        self._is_watched, self._is_own = is_watched, is_own
        self.watched: frozenset[str] = frozenset()
        self.region = Region(lambda: module_roots(self.watched.__contains__), self.is_watched)
        self.is_whole = True
        self._clear_index()

    def _clear_index(self) -> None:
        self._indexed: set[str] = set()
        self._loaded = 0
        self._unset: list[tuple[str, dict[str, Any], str]] = []  # a library may make its container on first use
        self._containers: dict[int, Root] = {}  # by id, in the order of `_sizers` and `_sizes`
        self._depths: dict[int, int] = {}  # of their paths
        self._sizers: list[Callable[[], int]] = []
        self._sizes: list[int] = []

    def is_watched(self, module: str) -> bool:
        return module in self.watched

    def index(self, *, afresh: bool = False) -> None:
        """Find the containers of the libraries that are new since the last call, or else of all."""
        if afresh:
            self._clear_index()
        roots = [
            Root(name, namespace.get(key)) for name, namespace, key in self._unset if namespace.get(key) is not None
        ]
        new: set[str] = set()
        if self._loaded != len(sys.modules):
            self._loaded, self.watched, own = len(sys.modules), modules_in(self._is_watched), modules_in(self._is_own)
            new = {name for name, _ in loaded_modules() if name not in own and is_library(name)} - self._indexed
            self._indexed |= new
            self._unset += unset_globals(new.__contains__)
        if roots or new:
            self._unset = [each for each in self._unset if each[1].get(each[2]) is None]
            with Walk() as walk:
                walk.add([*roots, *module_roots(new.__contains__)], new.__contains__)
                walk.finish()
                self.is_whole &= walk.is_whole
                self.note(walk.trails())

    def note(self, trails: Iterable[Trail]) -> None:
        """Add the containers on these paths to the index."""
        for trail in trails:
            if ITEMS in trail.children:
                name = trail.spell(names_variables=False)
                for thing in trail.objects:
                    if id(thing) not in self._containers and (sizer := hooks.sizer(thing)) is not None:
                        self._containers[id(thing)] = Root(name, thing)
                        self._depths[id(thing)] = trail.depth
                        self._sizers.append(sizer)
                        self._sizes.append(sizer())

    def shorter_path(self, trail: Trail) -> str | None:
        """A library's own name for the container on this path, if that has fewer steps."""
        if len(trail.objects) == 1 and self._depths.get(key := id(trail.objects[0]), trail.depth) < trail.depth:
            return self._containers[key].name
        return None

    def grown(self) -> Iterator[Root]:
        """The libraries' containers that are larger than at the last call, or than when they were indexed."""
        before, self._sizes = self._sizes, list(map(operator.call, self._sizers))
        return itertools.compress(self._containers.values(), map(operator.gt, self._sizes, before))

    def close(self) -> None:
        self.region.close()
        self._clear_index()


class Scene:
    """All that one series of rounds watches: modules, the `given` roots, what grows in libraries, then `schedulers`."""

    def __init__(
        self,
        modules: Modules,
        given: Callable[[], Iterable[Root]] = tuple,
        schedulers: Callable[[], Iterable[Root]] = tuple,
        known: frozenset[str] = frozenset(),
    ) -> None:
        """Libraries' containers whose paths are `known` to grow are left out. They get larger with every test."""
        self.modules, self._known = modules, known
        self._suspects: dict[int, Root] = {}
        self.given = Region(given, lambda module: False, modules.region)
        self.libraries = Region(self._suspects.values, lambda module: False, self.given)
        self.schedulers = Region(schedulers, lambda module: False, self.libraries, enters_loops=True)
        self.regions = (modules.region, self.given, self.libraries, self.schedulers)
        self.is_whole = True

    def measure(self) -> dict[str, int]:
        """The size of each container and chain, by its key."""
        self._suspects.update({id(root.thing): root for root in self.modules.grown() if root.name not in self._known})
        surveys = [region.survey() for region in self.regions]
        self.is_whole &= self.modules.is_whole and all(survey.walk.is_whole for survey in surveys)
        sizes = {key: trail.count for survey in surveys for key, trail in survey.trails.items()}
        return sizes | {PATHS: sum(survey.paths for survey in surveys)}

    def region_of(self, key: str) -> Region | None:
        return next((region for region in self.regions if key in region.latest.trails), None)

    def close(self) -> None:
        # What a library's container has gained may be what the next series adds to.
        self.modules.note(self.libraries.trails())
        for region in (self.given, self.libraries, self.schedulers):
            region.close()
        self._suspects.clear()
