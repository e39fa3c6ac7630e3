"""`Monitor`, and how it follows a service into its workers."""

import atexit
import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from leakguard import _values as values
from leakguard._core.project import own_code
from leakguard._cpython.real import RLock, off_loop, running_loop
from leakguard._exempt.file import DEFAULT_NAME, Exemptions
from leakguard._model import InputError
from leakguard._monitor.hooks import hook_fork, hook_spawn
from leakguard._monitor.monitoring import Monitoring, log
from leakguard._monitor.sampler import MonitorSettings
from leakguard._monitor.site import Site

_running: "set[Monitor]" = set()


class Monitor:
    """Watches this process for leaks, dead tasks and blocked loops, for as long as it runs.

    It takes a sample every `interval` seconds, or with `None` only when `sample` is called, and judges growth over
    `window` samples. A step may hold a loop for `blocking` seconds, or with `None` for any time. A site that gets a
    verdict is logged once, and passed to `on_finding` on the thread that took the sample. `exemptions` is a path; by
    default `exemptions.toml`, if it is in the working folder. `resources` names more classes that must be closed.
    """

    _monitoring: Monitoring | None = None
    _follows_spawns = False

    def __init__(
        self,
        *,
        interval: float | None = 10.0,
        window: int = 30,
        blocking: float | None = 1.0,
        resources: str | Iterable[str] = (),
        exemptions: str | os.PathLike[str] | None = None,
        on_finding: Callable[[Site], object] | None = None,
    ) -> None:
        if type(window) is not int or window < 2:
            raise InputError(f"window: {window!r} is not a whole number of samples, 2 or more")
        if on_finding is not None and (not callable(on_finding) or inspect.iscoroutinefunction(on_finding)):
            raise InputError(f"on_finding: {on_finding!r} is not a plain function; it is called outside any loop")
        interval = None if interval is None else values.threshold("interval", interval)
        blocking = None if blocking is None else values.threshold("blocking", blocking)
        classes = values.classes("resources", resources)
        with off_loop():
            file = Exemptions(Path(DEFAULT_NAME if exemptions is None else exemptions), ".", required=bool(exemptions))
            self._settings = MonitorSettings(interval, window, blocking, file.entries, own_code(Path.cwd()), classes)
        self._on_finding, self._lock = on_finding, RLock()

    def start(self) -> None:
        """Begin with no history. Nothing happens if it is running."""
        self._start(is_forked=False)

    def stop(self) -> None:
        """Nothing happens unless it is running."""
        with off_loop():
            with self._lock:
                monitoring, self._monitoring = self._monitoring, None
                _running.discard(self)
            if monitoring is not None:
                monitoring.stop()

    def sample(self) -> list[Site]:
        """Take a sample now, on this thread. Sites with a verdict come first."""
        if (monitoring := self._monitoring) is None:
            raise RuntimeError("the monitor is not running: call start(), or use it in a with block")
        return monitoring.sample_now()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.stop()

    def _start(self, *, is_forked: bool) -> None:
        loop = None if is_forked else running_loop()
        with off_loop(), self._lock:
            if self._monitoring is None:
                self._monitoring = Monitoring(self._settings, self._on_finding, is_forked=is_forked)
                _running.add(self)
                self._monitoring.start(loop)
                if self._follows_spawns:
                    hook_spawn(self._monitoring.patches, _start_in_worker, self._settings)

    def _latest(self) -> list[Site]:
        """For metrics: the sites of the last sample, or before the first sample those of this moment."""
        monitoring = self._monitoring
        overview = monitoring and (monitoring.latest or monitoring.look())
        return overview.sites if overview else []

    def _restart_after_fork(self) -> None:
        inherited, self._monitoring, self._lock = self._monitoring, None, RLock()
        if inherited is not None:
            inherited.forget_in_child()
        self._start(is_forked=True)


class ProgramsMonitor(Monitor):
    """That of `leakguard run`, which the workers that multiprocessing spawns get too."""

    _follows_spawns = True

    def serve_metrics(self, address: tuple[str, int]) -> None:
        """From this process alone, until it stops. Raises OSError if the address cannot be had."""
        assert self._monitoring is not None
        self._monitoring.serve_metrics(address)


class _WorkersMonitor(ProgramsMonitor):
    def __init__(self, settings: MonitorSettings) -> None:
        self._settings, self._on_finding, self._lock = settings, None, RLock()


@contextlib.contextmanager
def _in_a_worker() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("leakguard: this worker is not monitored")


def _start_in_worker(settings: MonitorSettings) -> None:
    with _in_a_worker():
        _WorkersMonitor(settings).start()


def _forked_child() -> None:
    for monitor in list(_running):
        with _in_a_worker():
            monitor._restart_after_fork()


@atexit.register
def _stop_all() -> None:
    """Python can abort if a thread is writing a log as it finalises."""
    for monitor in list(_running):
        monitor.stop()


hook_fork(_forked_child)  # after the session's own handler, which has been imported by now
