"""Relates instances to what they came with: the task that started them, or an inbound connection."""

import collections
import functools
from collections.abc import Callable, Collection

from leakguard._core.ledger import Origin
from leakguard._monitor.growth import Cohorts, fifth_of
from leakguard._monitor.tracked import TrackedSite

MOST_PER_CONNECTION = 4  # from one line, where no live task ties them together
_MOST = 0.8  # the share of a site's instances that speaks for the site
_MOST_GENERATIONS = 10
_BETWEEN_PAUSES = 500


class Kinship:
    """It serves for one count."""

    def __init__(
        self, sites: Collection[TrackedSite], cohort_of: Callable[[Origin], int], window: int, pause: Callable[[], None]
    ) -> None:
        self._sites, self._cohort_of, self._pause = sites, cohort_of, pause
        self._slack = _slack(window)

    @functools.cached_property
    def _living(self) -> dict[int, Origin]:
        living: dict[int, Origin] = {}
        for site in self._sites:
            for start in range(0, len(site.alive), _BETWEEN_PAUSES):
                living.update({origin.serial: origin for origin in site.alive[start : start + _BETWEEN_PAUSES]})
                self._pause()
        return living

    def _young_parent(self, origin: Origin) -> Origin | None:
        """The live task or thread that started it, if that had only just begun itself."""
        parent = self._living.get(origin.parent)
        return parent if parent and self._cohort_of(origin) - self._cohort_of(parent) <= self._slack else None

    def unexplained(self, site: TrackedSite, inbound: Cohorts, contending: Callable[[], Collection[int]]) -> Cohorts:
        """The site's cohorts, less the workers that a pool adds, and what came with a connection that is still open.

        `contending` gives the serials of those that queue for a lock or a pool. No connection explains them.
        """
        spare, left = collections.Counter(inbound), collections.Counter[int]()
        queueing = contending() if inbound else ()
        explained: set[object] = set()
        siblings: collections.Counter[int] = collections.Counter()
        for index, origin in enumerate(site.alive):
            if not index % _BETWEEN_PAUSES:
                self._pause()
            cohort = self._cohort_of(origin)
            if origin.is_worker and (pool := getattr(origin, "pool", None)) is not None:
                left[cohort] += pool.serial not in explained
                explained.add(pool.serial)
            elif not inbound or origin.serial in queueing:
                left[cohort] += 1
            elif (family := self._family_of(origin, siblings)) not in explained:
                if _claim(spare, cohort, self._slack):
                    explained.add(family)
                else:
                    left[cohort] += 1
        return left

    def _family_of(self, origin: Origin, siblings: collections.Counter[int]) -> object:
        """A key that is equal for the instances that one connection may explain together."""
        eldest = origin
        for _ in range(_MOST_GENERATIONS):
            if (parent := self._young_parent(eldest)) is None or not self._cohort_of(parent):
                break
            eldest = parent
        if eldest is not origin:
            return eldest.serial, self._cohort_of(origin) // (self._slack + 1)
        if not origin.parent or origin.parent in self._living:
            return origin.serial
        siblings[origin.parent] += 1
        return origin.parent, None, (siblings[origin.parent] - 1) // MOST_PER_CONNECTION

    def fold(self) -> None:
        """One leak gets one verdict: a site whose instances are the children of another's leak stands under that."""
        site_of = {crowd.count: site for site in self._sites for crowd in site.crowds if not crowd.is_older}
        leaks = [site for site in self._sites if site.verdict not in (None, "died") and not site.is_exempt]
        for site in leaks:  # which grows as verdicts pass up to parents
            members = site.finished if site.verdict == "retained" else site.stuck or site.alive
            some = members[:: len(members) // 200 + 1]
            parents = [self._living.get(origin.parent) for origin in some]
            by_site = collections.Counter(site_of.get(parent.tally) for parent in parents if parent is not None)
            parent, children = by_site.most_common(1)[0] if by_site else (None, 0)
            if parent is None or parent.is_exempt or children < _MOST * len(some) or site in _lineage(parent):
                continue
            if parent.verdict is None and site.verdict == "growing" and self._rise_together(some):
                parent.verdict = "growing"
                leaks.append(parent)
            if parent.verdict in ("growing", "stuck"):
                site.parent = parent
        for site in leaks:
            if site.parent is not None:
                site.parent, site.verdict = _lineage(site)[-1], None

    def _rise_together(self, children: list[Origin]) -> bool:
        """Whether each cohort of them came with new parents, which are then growing too, whatever hides it."""
        young = [parent for parent in map(self._young_parent, children) if parent is not None]
        theirs, ours = ({*map(self._cohort_of, each)} for each in (young, children))
        return len(young) >= _MOST * len(children) and len(theirs) > max(len(ours) / 2, 1)


def less_connections(cohorts: Cohorts, inbound: Cohorts, window: int) -> Cohorts:
    """For the items of a container, of which only the numbers are known."""
    spare = collections.Counter({cohort: MOST_PER_CONNECTION * count for cohort, count in inbound.items()})
    reach = _slack(window) + fifth_of(window)  # containers are measured less often
    return {cohort: count - _claim(spare, cohort, reach, count) for cohort, count in sorted(cohorts.items())}


def _slack(window: int) -> int:
    """The most samples between two things that come together."""
    return max(fifth_of(window), 2)


def _claim(spare: collections.Counter[int], cohort: int, reach: int, wanted: int = 1) -> int:
    """Take connections that came with `cohort` or just before. Returns how many there were."""
    taken = 0
    for earlier in range(cohort - reach, cohort + 1):
        if taken < wanted and (there := spare.get(earlier)):
            spare[earlier] -= (some := min(there, wanted - taken))
            taken += some
    return taken


def _lineage(site: TrackedSite) -> list[TrackedSite]:
    line = [site]
    while (parent := line[-1].parent) is not None:
        line.append(parent)
    return line
