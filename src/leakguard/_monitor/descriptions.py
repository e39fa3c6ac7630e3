"""Freezes what the sampler has found into `Site`s, and applies the exemptions."""

import dataclasses
import datetime
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from leakguard._core.findings import fields_of
from leakguard._core.kind import Details
from leakguard._core.ledger import Origin, Owner, Watch
from leakguard._cpython.names import Target
from leakguard._cpython.places import USER
from leakguard._exempt.verdict import Tally
from leakguard._model import Entry, Leak
from leakguard._monitor.containers import GrowingContainer
from leakguard._monitor.lines import LinePicker
from leakguard._monitor.site import Site
from leakguard._monitor.stalls import Stall
from leakguard._monitor.tracked import TrackedSite
from leakguard._monitor.waits import Waits


class Describer:
    """It serves for one count."""

    def __init__(
        self,
        watch: Watch,
        entries: Sequence[Entry],
        lines: LinePicker,
        waits: Waits,
        began: float,
        now: float,
        pause: Callable[[], None],
    ) -> None:
        self._nobody, self._lines, self._waits, self._pause = Owner(watch), lines, waits, pause
        self._began, self._now = began, now
        self._exemptions = Tally(entries, datetime.datetime.now(datetime.UTC).date())

    def mark_exempt(self, sites: Iterable[TrackedSite]) -> None:
        """All the sites that match an entry count against its `max` together."""
        leaks = {site: self._as_leak(site, *self._example(site, by_line=False)) for site in sites}
        for site, leak in leaks.items():
            self._exemptions.count(leak, len(site.alive) + (len(site.finished) if site.verdict == "retained" else 0))
        for site, leak in leaks.items():
            if site.verdict == "died":
                site.is_exempt = self._is_exempt(dataclasses.replace(leak, kind="exception"), site.died)
            else:
                site.is_exempt = self._is_exempt(leak, 0)

    def site(self, site: TrackedSite, *, in_full: bool) -> Site:
        origin, details = self._example(site, by_line=in_full)
        leak, alive = self._as_leak(site, origin, details), site.alive
        is_older = any(crowd.is_older and crowd.alive for crowd in site.crowds)
        return Site(
            **self._shared(leak, details),
            alive=len(alive),
            started=sum(crowd.started for crowd in site.crowds),
            oldest=max(self._now - (self._began if is_older else alive[0].time), 0.0) if alive else 0.0,
            exempt=site.is_exempt,
            verdict=site.verdict,
            stuck=len(site.stuck),
            retained=len(site.finished),
            waits=self._waits.of(site) if in_full else (),
            parent=site.parent.function if site.parent else None,
            died=site.died,
            error=site.death.error if site.death else None,
            held_by=site.held_by,
        )

    def container(self, container: GrowingContainer) -> Site:
        return Site(
            kind="object",
            function=container.path,
            held_by=container.path,
            alive=container.size,
            oldest=max(self._now - container.since, 0.0),
            verdict="growing",
            exempt=self._is_exempt(Leak(kind="object", function=container.path), container.size),
        )

    def stall(self, stall: Stall, is_now: bool, window_began: float) -> Site:
        """It is named after its task's function, if that is own code. In a library's task, after the handler."""
        users = [place for place in stall.stack if place.role == USER]
        own = [*filter(self._lines.is_own, users)]
        handlers = [] if own[:1] == users[:1] else [place for place in reversed(own) if place.is_async]
        entry = next(iter((*handlers, *own)), stall.at)
        details = Details(Target(entry.function, False), stack=stall.stack)
        leak = Leak(**fields_of("blocking", Origin.without_site(Origin, ()), details, self._nobody))
        return Site(
            **self._shared(leak, details),
            alive=int(is_now),
            started=stall.times,
            seconds=round(stall.seconds, 3),
            verdict="blocked" if is_now or stall.last_seen >= window_began else None,
            exempt=self._is_exempt(leak, stall.times),
        )

    def _is_exempt(self, leak: Leak, instances: int) -> bool:
        return self._exemptions.count(leak, instances)[1]

    def _example(self, site: TrackedSite, *, by_line: bool) -> tuple[Origin, Details]:
        """The instance that stands for the site: one that died, or is stuck, or waits where most do."""
        self._pause()
        blank = Details(Target(site.function, False))
        if site.verdict == "died" and site.death is not None:
            return site.death.origin, blank._replace(stack=site.death.traceback)
        if by_line and (lines := self._waits.lines(site)):
            stuck = {origin.serial for origin in site.stuck}
            origin = next((each for line in lines for each in line.origins if each.serial in stuck), None)
            origin = origin or lines[0].origins[0]
        elif (origin := next(iter(site.stuck or site.alive), None)) is None:
            return site.crowds[0].count.first, blank
        return origin, self._waits.details(origin) or blank

    def _as_leak(self, site: TrackedSite, origin: Origin, details: Details) -> Leak:
        origin = origin if site.created_by else Origin.without_site(Origin, ())
        fields = fields_of(site.kind, origin, details, self._nobody)
        return dataclasses.replace(Leak(**fields), function=site.function, created_by=site.created_by)

    def _shared(self, leak: Leak, details: Details) -> dict[str, Any]:
        names = ("kind", "function", "created_by", "origin", "waiting_on", "stack", "callers")
        at = self._lines.of_places(details.stack)
        return {name: getattr(leak, name) for name in names} | {"at": at and self._nobody.watch.frames.of(at)}
