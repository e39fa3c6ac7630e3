"""Turns each census into sites with verdicts."""

import collections
import dataclasses
import datetime
import gc
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from leakguard._core.findings import fields_of
from leakguard._core.frames import OwnCode
from leakguard._core.kind import Details
from leakguard._core.ledger import Origin, Owner, Watch
from leakguard._core.session import close_watch
from leakguard._cpython import names, tasks
from leakguard._cpython.real import FREE_THREADED, Real, running_loop
from leakguard._exempt.verdict import Tally
from leakguard._judge import records
from leakguard._kinds._coroutines import describe_coroutine
from leakguard._model import Entry, Frame, Leak
from leakguard._monitor.census import Census, Crowd
from leakguard._monitor.growth import horizon
from leakguard._monitor.history import History
from leakguard._monitor.proofs import Effort, Proofs
from leakguard._monitor.site import Point, Process, Site
from leakguard._waits.hooks import stuck

Key = tuple[str, str, Frame | None]
_RUN_FOR_EVER = ("asyncio.Future", "asyncio.Event.wait")


class Settings(NamedTuple):
    """They are pickled for spawned workers."""

    interval: float | None
    window: int
    entries: Sequence[Entry]
    own: OwnCode


class Sampler:
    """One run of a monitor, from a start to a stop. It is not safe for two threads at once."""

    def __init__(self, settings: Settings, *, is_forked: bool) -> None:
        self._settings, self._wall_time = settings, datetime.datetime.now(datetime.UTC).timestamp()
        self._began = Real.clock()
        self._times = collections.deque([self._began], horizon(settings.window) + 1)
        self._samples = self._collected_at = 0
        self._histories: dict[Key, History] = {}
        self._proofs = Proofs()
        self.watch = Watch(frozenset(), settings.own.root, whole_run=False, own=settings.own)
        self._reader = Owner(self.watch)  # it is blamed for nothing
        self.session = records.start(self.watch)
        try:
            self._census = Census(self.session, is_forked=is_forked)
        except BaseException:
            close_watch(self.watch)
            raise

    def close(self) -> None:
        self._census.close()
        close_watch(self.watch)

    def take(self, effort: Effort, pause: Callable[[], None], *, is_sample: bool) -> Process:
        """What is no sample has fresh counts and proofs, but adds nothing to what growth is judged by."""
        now = Real.clock()
        if is_sample:
            self._samples += 1
            self._times.append(now)
        sites = self._count(now, pause)
        if is_sample:
            self._judge_growth(sites, now, pause)
        ours = [
            [crowd for crowd in crowds if crowd.tally.kind is self._census.starts.tasks] for crowds in sites.values()
        ]
        self._proofs.update([_alive(crowds) for crowds in ours if crowds], effort, pause)
        described = []
        for key, crowds in sites.items():
            described.append(self._describe(key, crowds, now))
            pause()
        ranked = sorted(self._exempt(described), key=lambda site: site._rank)
        return Process(
            pid=os.getpid(),
            command=shlex.join(map(str, sys.argv)),
            began=self._wall_time,
            seconds=round(now - self._began, 3),
            samples=self._samples,
            window=self._settings.window,
            sites=ranked,
            histories=[],
            sources=dict(self.watch.frames.sources),
            unwatched=sorted(self.watch.blind),
        )

    def with_histories(self, process: Process) -> Process:
        def points(site: Site) -> list[Point]:
            history = self._histories.get(_key_of(site))
            return [*(history.points if history else ()), Point(process.seconds, site.alive, site.retained)]

        return process._replace(histories=[*map(points, process.sites)])

    def unreported(self, process: Process) -> list[Site]:
        """The findings of a sample that no earlier call has returned."""
        new = [site for site in process.findings if not self._histories[_key_of(site)].is_reported]
        for site in new:
            self._histories[_key_of(site)].is_reported = True
        return new

    def _count(self, now: float, pause: Callable[[], None]) -> dict[Key, list[Crowd]]:
        sites, frame = collections.defaultdict(list), self.watch.frames.of
        for crowd in self._census.take(now, list(self._times), self._samples + 1 - len(self._times), pause):
            tally, lines = crowd.tally, () if crowd.is_older else crowd.tally.first.lines
            if crowd.started or crowd.alive or crowd.finished:
                sites[tally.kind.name, tally.function, frame(lines[0]) if lines else None].append(crowd)
        return sites

    def _judge_growth(self, sites: Mapping[Key, list[Crowd]], now: float, pause: Callable[[], None]) -> None:
        number, window = self._samples, self._settings.window
        self._histories = {key: self._histories.get(key) or History(window) for key in sites}
        # A finished task may be garbage in a cycle, which a large heap's collector leaves for hours. So the collector
        # runs before that verdict is given, though at most once in a window.
        is_collected = not gc.isenabled()
        may_collect = not is_collected and (not self._collected_at or number - self._collected_at >= window)
        if may_collect and any(self._would_be_retained(key, crowds) for key, crowds in sites.items()):
            self._collected_at, is_collected = number, True
            gc.collect()
            recounted = self._count(now, pause)
            for key, crowds in sites.items():
                crowds[:] = recounted.get(key, ())
        for key, crowds in sites.items():
            history, finished = self._histories[key], _sum(crowd.finished for crowd in crowds)
            history.alive.add(number, _sum(crowd.cohorts for crowd in crowds))
            history.finished.add(number, finished)
            history.is_retained = history.finished.is_growing and (history.is_retained or is_collected)
            alive = sum(len(crowd.alive) for crowd in crowds)
            history.add(Point(round(now - self._began, 3), alive, sum(finished.values())))

    def _would_be_retained(self, key: Key, crowds: list[Crowd]) -> bool:
        history, finished = self._histories[key], _sum(crowd.finished for crowd in crowds)
        return bool(finished) and not history.is_retained and history.finished.would_grow(self._samples, finished)

    def _describe(self, key: Key, crowds: list[Crowd], now: float) -> tuple[Site, Leak]:
        alive, history = _alive(crowds), self._histories.get(key)
        proved = self._proofs.stuck(alive)
        shown = next(iter(proved or alive), None)
        details = self._details(shown, key[1]) if shown else None
        origin = shown or (crowds[0].tally.first if crowds else None)
        if origin is None or key[2] is None:
            origin = Origin.without_site(Origin, ())
        fields = fields_of(key[0], origin, details or Details(names.Target(key[1], False)), self._reader)
        leak = dataclasses.replace(Leak(**fields), function=key[1], created_by=key[2])
        if len(proved) == 1 and leak.waiting_on in _RUN_FOR_EVER and stuck.is_main(proved[0]()):
            proved = []  # it is how a program waits for Ctrl-C
        is_older = any(crowd.is_older and crowd.alive for crowd in crowds)
        began = self._began if is_older else abs(alive[0].time) if alive else now
        retained = sum(sum(crowd.finished.values()) for crowd in crowds)
        site = Site(
            kind=leak.kind,
            function=leak.function,
            created_by=leak.created_by,
            origin=leak.origin,
            alive=len(alive),
            started=sum(crowd.started for crowd in crowds),
            oldest=max(now - began, 0.0),
            waiting_on=leak.waiting_on,
            stack=leak.stack,
            verdict="stuck" if proved else history.verdict(len(alive), retained) if history else None,
            stuck=len(proved),
            retained=retained,
            callers=leak.callers,
        )
        return site, leak

    def _details(self, origin: Origin, function: str) -> Details | None:
        if (thing := origin()) is None:
            return None
        kind = origin.tally.kind
        is_ours = kind is self._census.starts.tasks and thing.get_loop() is running_loop()
        if FREE_THREADED and kind.name != "process" and not is_ours:
            return None  # without the GIL, it can crash to read a frame that another thread may run
        if kind is not self._census.starts.tasks:
            details: Details | None = kind.describe(origin, thing)
            return details
        # As a generic target, its variables are not read. Up to Python 3.12, that would keep their values alive.
        details = describe_coroutine(thing.get_coro(), names.Target(function, True), thing.get_name())
        return details._replace(waiting_on=details.waiting_on or tasks.awaited_future(thing))

    def _exempt(self, described: list[tuple[Site, Leak]]) -> Iterable[Site]:
        """All the sites that match an entry count against its `max` together."""
        tally = Tally(self._settings.entries, datetime.datetime.now(datetime.UTC).date())
        for site, leak in described:
            tally.count(leak, site.alive + (site.retained if site.verdict == "retained" else 0))
        return (dataclasses.replace(site, exempt=tally.count(leak, 0)[1]) for site, leak in described)


def _key_of(site: Site) -> Key:
    return site.kind, site.function, site.created_by


def _alive(crowds: list[Crowd]) -> list[Origin]:
    if len(crowds) == 1:
        return crowds[0].alive
    return sorted((origin for crowd in crowds for origin in crowd.alive), key=lambda origin: origin.serial)


def _sum(counts: Iterable[Mapping[int, int]]) -> dict[int, int]:
    total: collections.Counter[int] = collections.Counter()
    for each in counts:
        total.update(each)
    return total
