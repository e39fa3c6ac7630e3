"""Turns each count into verdicts."""

import collections
import datetime
import functools
import gc
import os
import shlex
import socket
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from leakguard._core.frames import OwnCode
from leakguard._core.ledger import Origin, Watch
from leakguard._core.session import close_watch
from leakguard._cpython.real import FREE_THREADED, Real
from leakguard._holders import find_holder
from leakguard._judge import records
from leakguard._model import Entry, Options
from leakguard._monitor import usage
from leakguard._monitor.census import Population
from leakguard._monitor.containers import Containers
from leakguard._monitor.descriptions import Describer
from leakguard._monitor.heartbeat import Heartbeat
from leakguard._monitor.kinship import Kinship
from leakguard._monitor.lines import LinePicker
from leakguard._monitor.plot import Plot
from leakguard._monitor.proofs import Effort, Proofs
from leakguard._monitor.site import Overview, Point, Site, Usage
from leakguard._monitor.tracked import SiteKey, TrackedSite
from leakguard._monitor.waits import Waits
from leakguard._waits import awaits

_KINDS = frozenset({"resource", "lock"})  # beside those that every session has
_RUN_FOR_EVER = ("asyncio.Future", "asyncio.Event.wait")
_MOST_ROOTS = 100  # tasks whose variables are searched
_MOST_REPORTED = 10_000


class MonitorSettings(NamedTuple):
    """They are pickled for spawned workers."""

    interval: float | None
    window: int
    blocking: float | None
    entries: Sequence[Entry]
    own: OwnCode
    resources: tuple[str, ...] = ()


class Occasion(NamedTuple):
    """Why an overview is being made, and so how."""

    effort: Effort
    is_sample: bool  # if not, it has fresh counts and proofs, but adds nothing to what growth is judged by
    is_background: bool = (
        False  # nobody reads it but the log and the metrics, so only new findings are described in full
    )
    is_the_programs: bool = False  # the program chose the moment, so a failed task is not about to be awaited


class Sampler:
    """One run of a monitor, from a start to a stop. It is not safe for two threads at once."""

    def __init__(self, settings: MonitorSettings, *, is_forked: bool) -> None:
        self._settings, self._wall_time = settings, datetime.datetime.now(datetime.UTC).timestamp()
        self._began, self._samples = Real.clock(), 0
        self._times = collections.deque([self._began], settings.window)
        self._sites: dict[SiteKey, TrackedSite] = {}
        self._plots: dict[object, Plot] = {}
        self._usage, self._reported = Plot(), set[object]()
        self._full_collections, self._collected_after = _full_collections(), 0
        self._proofs, self._inbound, self._lines = Proofs(), usage.Inbound(), LinePicker(settings.own)
        options = Options(resources=settings.resources)
        self.watch = Watch(_KINDS, settings.own.root, whole_run=False, options=options, own=settings.own, judges=False)
        self.session = records.start(self.watch)
        try:
            self._population = Population(self.session, is_forked=is_forked)
        except BaseException:
            close_watch(self.watch)
            raise
        self._containers = Containers(settings.own, settings.window, self._population.recogniser)
        self.heartbeat: Heartbeat | None = None
        if settings.blocking is not None and FREE_THREADED:
            self.watch.unwatched.add("steps that hold a loop, since this Python has no GIL")
        elif settings.blocking is not None:
            self.heartbeat = Heartbeat(self.session, settings.blocking, self._lines)
            for loop in self._population.older_loops():
                self.heartbeat.watch(loop)

    def close(self) -> None:
        if self.heartbeat is not None:
            self.heartbeat.stop()
        self._population.close()
        close_watch(self.watch)

    def take(self, occasion: Occasion, pause: Callable[[], None]) -> Overview:
        now = Real.clock()
        if occasion.is_sample:
            self._samples += 1
            self._times.append(now)
        sites = self._count(now, pause, is_sample=occasion.is_sample)
        waits = Waits(self.session, sites, self._lines, self.watch, pause)
        kinship = Kinship(sites, self._population.cohort_of, self._settings.window, pause)
        self._prove_stuck(sites, occasion.effort, waits, pause)
        if occasion.is_sample:
            self._judge_growth(sites, kinship, waits, pause)
        seen_by = self._samples - (occasion.is_sample and not occasion.is_the_programs)
        for site in sites:
            site.note_deaths(self._samples, self._population.finished_in, seen_by)
            site.verdict = site.own_verdict()
        seconds, used = round(now - self._began, 3), usage.memory_and_descriptors()
        if occasion.is_sample and used is not None:
            self._usage.add((seconds, *used))
            self._measure_containers(sites, used[0], waits, pause)

        describer = Describer(self.watch, self._settings.entries, self._lines, waits, self._began, now, pause)
        describer.mark_exempt(sites)
        kinship.fold()
        described = [describer.site(site, in_full=not occasion.is_background or self._is_news(site)) for site in sites]
        described += map(describer.container, self._containers.growing())
        if self.heartbeat is not None:
            held, stalls = self.heartbeat.held_now(), self.heartbeat.log.by_line.copy()
            described += (describer.stall(each, key in held, self._times[0]) for key, each in stalls.items())
        described.sort(key=lambda site: site._rank)
        if occasion.is_sample:
            self._plot(described, seconds)
        return Overview(
            pid=os.getpid(),
            host=socket.gethostname(),
            command=shlex.join(map(str, sys.argv)),
            began=self._wall_time,
            seconds=seconds,
            samples=self._samples,
            window=self._settings.window,
            sites=described,
            histories=[],
            usage=() if used is None else (Usage(seconds, *used),),
            sources=dict(self.watch.frames.sources),
            unwatched=sorted(self.watch.blind | self.watch.unwatched),
        )

    def _is_news(self, site: TrackedSite) -> bool:
        """Whether it is about to be logged, by itself or under its parent."""
        head = site.parent or site
        key = (head.kind, head.function, head.created_by), head.verdict == "died"
        return head.verdict is not None and not head.is_exempt and key not in self._reported

    def _plot(self, sites: list[Site], seconds: float) -> None:
        self._plots = {site._key: self._plots.get(site._key) or Plot() for site in sites}
        for site in sites:
            self._plots[site._key].add((seconds, site.alive, site.retained))

    def with_histories(self, overview: Overview) -> Overview:
        def points(site: Site) -> list[Point]:
            earlier = plot.points if (plot := self._plots.get(site._key)) else ()
            return [*map(Point._make, earlier), Point(overview.seconds, site.alive, site.retained)]

        used = (*map(Usage._make, self._usage.points), *overview.usage)
        return overview._replace(histories=[*map(points, overview.sites)], usage=used)

    def unreported(self, overview: Overview) -> list[Site]:
        """The findings of a sample that no earlier call has returned. A site's death is news beside its leak."""
        new = {(site._key, site.verdict == "died"): site for site in overview.findings}
        new = {key: site for key, site in new.items() if key not in self._reported}
        self._reported = {*new} if len(self._reported) > _MOST_REPORTED else {*self._reported, *new}
        return [*new.values()]

    def _count(self, now: float, pause: Callable[[], None], *, is_sample: bool) -> list[TrackedSite]:
        by_site, frame = collections.defaultdict(list), self.watch.frames.of
        for crowd in self._population.count(now, pause, is_sample=is_sample):
            count, lines = crowd.count, () if crowd.is_older else crowd.count.first.lines
            if crowd.started or crowd.deaths or crowd.alive or crowd.finished:
                by_site[count.kind.name, count.function, frame(lines[0]) if lines else None].append(crowd)
        self._sites = {key: self._sites.get(key) or TrackedSite(key, self._settings.window) for key in by_site}
        for key, site in self._sites.items():
            site.update(by_site[key])
        return [*self._sites.values()]

    def _judge_growth(
        self, sites: list[TrackedSite], kinship: Kinship, waits: Waits, pause: Callable[[], None]
    ) -> None:
        number = self._samples
        self._inbound.update(number)
        if (full_collections := _full_collections()) != self._full_collections:
            self._full_collections, self._collected_after = full_collections, number - 1
        for site in sites:
            # A client that this process opened to itself does not explain itself.
            inbound = self._inbound.from_outside if site.kind == "resource" else self._inbound.all
            unexplained = functools.partial(
                kinship.unexplained, site, inbound, functools.partial(waits.contending, site)
            )
            site.growth.add(number, site.cohorts, unexplained)
            site.retention.add(number, site.finished_cohorts)
            if not site.retention.is_growing:
                site.is_retained, site.held_by = False, None
            elif site.held_by is None:
                self._confirm_retained(site, sites, waits, pause)
            pause()

    def _confirm_retained(
        self, site: TrackedSite, sites: list[TrackedSite], waits: Waits, pause: Callable[[], None]
    ) -> None:
        """Finished tasks may be garbage in cycles. They are not if a name leads to them, or a collection left them."""
        finished_in = self._population.finished_in
        if self._samples >= site.next_search:
            # A search that finds nothing has walked the whole heap, so each waits twice as long as the last.
            site.next_search, site.search_gap = self._samples + site.search_gap, 2 * site.search_gap
            settled = [origin for origin in site.finished[-1000:] if finished_in[origin.serial] < self._samples]
            some = (settled or site.finished)[-20:]
            starters = {origin.parent for origin in some}
            roots = [origin() for origin in self.session.origins.tasks.everything() if origin.serial in starters]
            coroutines = [*(task.get_coro() for task in roots if task), *self._long_lived(sites, waits)]
            things = [task for origin in some if (task := origin()) is not None]
            site.held_by = find_holder(things, self._settings.own.holds, coroutines, pause).path
            if site.held_by is not None:
                site.next_search, site.search_gap = 0, self._settings.window
        survivors = sum(count for cohort, count in site.finished_cohorts.items() if cohort <= self._collected_after)
        site.is_retained |= site.held_by is not None or 2 * survivors > len(site.finished)

    def _long_lived(self, sites: list[TrackedSite], waits: Waits) -> list[object]:
        """The coroutine of each site's oldest task, if that is not new. Their variables hold a service's state."""
        oldest: list[Origin] = [site.alive[0] for site in sites if site.alive and site.kind == "task"]
        oldest = [origin for origin in oldest if self._population.cohort_of(origin) < max(self._samples, 2)]
        return [] if FREE_THREADED else [*map(waits.coroutine_of, oldest[:_MOST_ROOTS])]

    def _measure_containers(
        self, sites: list[TrackedSite], memory: int, waits: Waits, pause: Callable[[], None]
    ) -> None:
        def coroutines() -> list[object]:
            healthy = [site for site in sites if site.verdict not in ("growing", "stuck")]
            codes = ((each, getattr(each, "cr_code", None)) for each in self._long_lived(healthy, waits))
            return [each for each, code in codes if code and self._settings.own.is_product(code.co_filename)]

        self._containers.sample(self._samples, memory, self._inbound.all, coroutines, pause)

    def _prove_stuck(self, sites: list[TrackedSite], effort: Effort, waits: Waits, pause: Callable[[], None]) -> None:
        provable = [site for site in sites if any(crowd.alive and crowd.reader.can_be_stuck for crowd in site.crowds)]
        self._proofs.update([site.alive for site in provable], effort, pause)
        for site in provable:
            site.stuck = self._proofs.stuck(site.alive)
            if len(site.stuck) == 1 and awaits.is_main(site.stuck[0]()):
                details = waits.details(site.stuck[0])
                if details is not None and details.waiting_on in _RUN_FOR_EVER:
                    site.stuck = []  # it is how a program waits for Ctrl-C


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])
