"""One run of a monitor: its two threads, and what it tells the service."""

import contextlib
import json
import logging
import threading
import traceback
from collections.abc import Callable, Iterator

from leakguard._cpython.real import Real, RLock, off_loop, running_loop
from leakguard._monitor import document, endpoint, text
from leakguard._monitor.proofs import Effort
from leakguard._monitor.sampler import Sampler, Settings
from leakguard._monitor.site import Process, Site
from leakguard._report.terminal import OUR_FAULT
from leakguard._report.words import plain

log = logging.getLogger("leakguard.monitor")

_WORK, _REST = 0.001, 0.0003  # seconds. A loop would else wait 5 ms for the interpreter after each system call.
_IN_VAIN = 0.02  # seconds that a background sample may spend on tasks that are not stuck
_JOIN_TIMEOUT = 5.0
_MOST_FAULTS = 10


class _Stopped(BaseException):
    """Cuts a sample short."""


class Run:
    def __init__(self, settings: Settings, on_finding: Callable[[Site], object] | None, *, is_forked: bool) -> None:
        self._settings, self._on_finding = settings, on_finding
        self._sampler = Sampler(settings, is_forked=is_forked)
        self._lock, self._stopping = RLock(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._said: set[str] = set()
        self._has_failed, self._rested_at = False, 0.0
        self._answer, self._answer_until = b"", 0.0
        # A proof takes some 50 microseconds, so `more` is about a twentieth of the interval.
        self._effort = Effort(400, 1000 + int(1000 * min(settings.interval or 0, 60)))
        self.patches = self._sampler.session.patches
        self.latest: Process | None = None
        self.endpoint: endpoint.Endpoint | None = None

    def start(self) -> None:
        if self._settings.interval is not None:
            self._spawn(self._keep_sampling, "leakguard-monitor")
        if endpoint.IS_SUPPORTED:
            try:
                self.endpoint = endpoint.Endpoint(self._document)
            except OSError as error:
                log.warning("leakguard ps cannot reach this process, since its socket could not be opened: %s", error)
            else:
                self._spawn(self._serve, "leakguard-ps")
        self._say_problems()

    def stop(self) -> None:
        self._stopping.set()
        if self.endpoint is not None:
            self.endpoint.stop()
        for thread in self._threads:
            if thread.ident != threading.get_ident():  # `on_finding` may stop the monitor
                thread.join(_JOIN_TIMEOUT)
        self._sampler.close()

    def _spawn(self, target: Callable[[], None], name: str) -> None:
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _keep_sampling(self) -> None:
        while not self._stopping.wait(min(self._settings.interval or 0, threading.TIMEOUT_MAX)):
            self.sample(self._effort._replace(seconds=_IN_VAIN))

    def _serve(self) -> None:
        assert self.endpoint is not None
        with contextlib.closing(self.endpoint), self._contained():
            self.endpoint.serve()

    def sample(self, effort: Effort) -> list[Site]:
        new, sources = [], {}
        with self._contained(), self._locked():
            self.latest = process = self._sampler.take(effort, self._pause, is_sample=True)
            new, sources, self._answer_until = self._sampler.unreported(process), dict(process.sources), 0
        self._say_problems()
        for site in new:
            try:
                log.warning("leakguard: %s", "\n".join(text.finding(site, sources)))
                if self._on_finding is not None:
                    self._on_finding(site)
            except Exception:
                log.exception("leakguard: on_finding raised")
        return list(self.latest.sites) if self.latest else []

    def look(self) -> Process | None:
        with self._contained(), self._locked():
            process = self._sampler.take(self._effort, self._pause, is_sample=False)
            if self._has_failed:
                process.unwatched.append("whatever leakguard missed through a bug of its own, which is in the log")
            return self._sampler.with_histories(process)
        return None

    def _document(self) -> bytes:
        """However often `ps` asks, answering takes at most a twentieth of the time."""
        if (began := Real.clock()) > self._answer_until:
            process = self.look()
            self._answer = json.dumps(document.as_data(process)).encode() if process else b""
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

    def _pause(self) -> None:
        if self._stopping.is_set():
            raise _Stopped
        if Real.clock() > self._rested_at + _WORK and running_loop() is None:
            Real.sleep(_REST)
            self._rested_at = Real.clock()

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except _Stopped:
            pass
        except Exception as error:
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
