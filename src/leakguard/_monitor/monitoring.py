"""One run of a monitor: its threads, and what it tells the service."""

import contextlib
import functools
import logging
import sys
import traceback
from collections.abc import Callable, Iterator

from leakguard._cpython.own_threads import OwnThread
from leakguard._cpython.real import Real, RLock, get_ident, off_loop, running_loop
from leakguard._monitor import document, endpoint, text
from leakguard._monitor.proofs import Effort
from leakguard._monitor.sampler import MonitorSettings, Occasion, Sampler
from leakguard._monitor.series import MetricsServer
from leakguard._monitor.server import BackgroundServer
from leakguard._monitor.site import Overview, Site
from leakguard._report.terminal import OUR_FAULT
from leakguard._report.words import plain

log = logging.getLogger("leakguard.monitor")

_WORK, _REST = 0.001, 0.0003  # seconds. Without rests, a loop would wait 5 ms for the GIL after each system call.
_IN_VAIN = 0.02  # seconds that a background sample may spend on tasks that are not stuck
_ON_REQUEST = Occasion(Effort(10_000, sys.maxsize), is_sample=True, is_the_programs=True)
_MOST_FAULTS, _AFTER_A_FAULT = 10, 1.0


class _Stopped(BaseException):
    """Cuts a sample short."""


class Monitoring:
    def __init__(
        self, settings: MonitorSettings, on_finding: Callable[[Site], object] | None, *, is_forked: bool
    ) -> None:
        self._settings, self._on_finding = settings, on_finding
        self._sampler = Sampler(settings, is_forked=is_forked)
        self._lock, self._is_stopped = RLock(), False
        self._threads: list[OwnThread] = []
        self._servers: list[BackgroundServer] = []
        self._said: set[str] = set()
        self._has_failed, self._rested_at, self._sampled_at = False, 0.0, Real.clock()
        self._answer, self._answer_until = b"", 0.0
        # A proof takes some 150 microseconds, so `more` is about a twentieth of the interval.
        self._effort = Effort(400, 1000 + int(300 * min(settings.interval or 0, 60)))
        self.patches = self._sampler.session.patches
        self.latest: Overview | None = None

    def start(self, loop: object) -> None:
        """`loop` is the one that is running on this thread, if any."""
        if self._settings.interval is not None:
            self._threads.append(OwnThread(self._keep_sampling, self._fault))
        if (heartbeat := self._sampler.heartbeat) is not None:
            self._threads.append(OwnThread(self._keep_checking, self._fault))
            if loop is not None:
                heartbeat.watch(loop, get_ident())
        if endpoint.IS_SUPPORTED:
            try:
                self._servers.append(endpoint.Endpoint(self._reply, self._fault))
            except OSError as error:
                log.warning("leakguard ps cannot reach this process, since its socket could not be opened: %s", error)
        for thread in (*self._threads, *(server.thread for server in self._servers)):
            thread.start()
        self._say_problems()

    def serve_metrics(self, address: tuple[str, int]) -> None:
        self._servers.append(server := MetricsServer(address, self._fault))
        server.thread.start()

    def stop(self) -> None:
        self._is_stopped = True
        for thread in self._threads:
            thread.stop()
        for server in self._servers:
            server.close()
        self._sampler.close()

    def forget_in_child(self) -> None:
        """A forked child has the sockets, but none of the threads."""
        for server in self._servers:
            server.close(inherited=True)

    def sample_now(self) -> list[Site]:
        self._sample(_ON_REQUEST, None)
        return list(self.latest.sites) if self.latest else []

    def look(self, thread: OwnThread | None = None) -> Overview | None:
        """An overview as of now, which counts as no sample."""
        with self._contained(), self._locked():
            overview = self._take(Occasion(self._effort, is_sample=False), thread)
            return self._sampler.with_histories(overview)
        return None

    def _keep_sampling(self, thread: OwnThread) -> None:
        occasion = Occasion(self._effort._replace(seconds=_IN_VAIN), is_sample=True, is_background=True)
        while thread.sleep(self._sampled_at + (self._settings.interval or 0) - Real.clock()):
            self._sample(occasion, thread)
            self._sampled_at = Real.clock()

    def _keep_checking(self, thread: OwnThread) -> None:
        delay = 0.0
        while (heartbeat := self._sampler.heartbeat) is not None and thread.sleep(delay):
            delay = _AFTER_A_FAULT
            with self._contained():
                delay = heartbeat.check()

    def _sample(self, occasion: Occasion, thread: OwnThread | None) -> None:
        reports = []
        with self._contained(), self._locked():
            self.latest = overview = self._take(occasion, thread)
            reports = [functools.partial(self._report, site, overview) for site in self._sampler.unreported(overview)]
            self._answer_until = 0
        self._say_problems()
        for report in reports:
            if thread is None:
                report()
            else:
                thread.wait(report)  # handlers and callbacks may block, and collection must not wait for them

    def _take(self, occasion: Occasion, thread: OwnThread | None) -> Overview:
        overview = self._sampler.take(occasion, functools.partial(self._pause, thread))
        if self._has_failed:
            overview.unwatched.append("whatever leakguard missed through a bug of its own, which is in the log")
        return overview

    def _report(self, site: Site, overview: Overview) -> None:
        try:
            log.warning("leakguard: %s", "\n".join(text.finding(site, overview)))
            if self._on_finding is not None:
                self._on_finding(site)
        except Exception:
            log.exception("leakguard: on_finding raised")

    def _reply(self, request: bytes, thread: OwnThread) -> bytes:
        """However often `ps` asks, answering takes at most a twentieth of the time."""
        if request == endpoint.LATEST and (latest := self.latest) is not None:
            return document.dumps(latest)
        if (began := Real.clock()) > self._answer_until:
            overview = self.look(thread)
            self._answer = document.dumps(overview) if overview else b""
            self._answer_until = began + 20 * (Real.clock() - began)
        return self._answer

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with off_loop():
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def _pause(self, thread: OwnThread | None) -> None:
        if self._is_stopped:
            raise _Stopped
        if Real.clock() > self._rested_at + _WORK and running_loop() is None:
            (Real.sleep if thread is None else thread.sleep)(_REST)
            self._rested_at = Real.clock()

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except _Stopped:
            pass
        except Exception as error:
            self._fault(error)

    def _fault(self, error: Exception) -> None:
        self._sampler.watch.faults.add("".join(traceback.format_exception(error)))
        self._say_problems()

    def _say_problems(self) -> None:
        watch = self._sampler.watch
        for what in watch.blind - self._said:
            self._said.add(what)
            log.warning("leakguard: not watched: %s", plain(what))
        faults, watch.faults = watch.faults, set()
        self._has_failed |= bool(faults)
        for fault in faults - self._said if len(self._said) < _MOST_FAULTS else ():
            self._said.add(fault)
            log.error("%s\n%s", OUR_FAULT, fault)
