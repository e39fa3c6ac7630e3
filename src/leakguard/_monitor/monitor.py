"""`Monitor`."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from leakguard import _values as values
from leakguard._core.project import own_code
from leakguard._cpython.real import RLock, off_loop
from leakguard._exempt.file import DEFAULT_NAME, Exemptions
from leakguard._model import InputError
from leakguard._monitor.hooks import hook_fork, hook_spawn
from leakguard._monitor.proofs import Effort
from leakguard._monitor.run import Run, log
from leakguard._monitor.sampler import Settings
from leakguard._monitor.site import Site

DEFAULT_INTERVAL = 10.0
_ON_REQUEST = Effort(10_000, sys.maxsize)
_running: "set[Monitor]" = set()


class Monitor:
    """Watches this process's tasks, threads and child processes for leaks, for as long as it runs.

    It takes a sample every `interval` seconds, or with `None` only when `sample` is called, and judges growth over
    `window` samples. A site that gets a verdict is logged once, and passed to `on_finding` on the thread that took the
    sample. `exemptions` is a path; by default `exemptions.toml`, if it is in the working folder.
    """

    _run: Run | None = None
    _follows_spawns = False

    def __init__(
        self,
        *,
        interval: float | None = DEFAULT_INTERVAL,
        window: int = 30,
        exemptions: str | os.PathLike[str] | None = None,
        on_finding: Callable[[Site], object] | None = None,
    ) -> None:
        if type(window) is not int or window < 2:
            raise InputError(f"window: {window!r} is not a whole number of samples, 2 or more")
        if on_finding is not None and (not callable(on_finding) or inspect.iscoroutinefunction(on_finding)):
            raise InputError(f"on_finding: {on_finding!r} is not a plain function; it is called outside any loop")
        interval = None if interval is None else values.threshold("interval", interval)
        with off_loop():
            file = Exemptions(Path(DEFAULT_NAME if exemptions is None else exemptions), ".", required=bool(exemptions))
            self._settings = Settings(interval, window, file.entries, own_code(Path.cwd()))
        self._on_finding, self._lock = on_finding, RLock()

    def start(self) -> None:
        """Begin with no history. Nothing happens if it is running."""
        self._start(is_forked=False)

    def stop(self) -> None:
        """Nothing happens unless it is running."""
        with off_loop():
            with self._lock:
                run, self._run = self._run, None
                _running.discard(self)
            if run is not None:
                run.stop()

    def sample(self) -> list[Site]:
        """Take a sample now, on this thread. Sites with a verdict come first."""
        if (run := self._run) is None:
            raise RuntimeError("the monitor is not running: call start(), or use it in a with block")
        return run.sample(_ON_REQUEST)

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
        with off_loop(), self._lock:
            if self._run is None:
                self._run = Run(self._settings, self._on_finding, is_forked=is_forked)
                _running.add(self)
                self._run.start()
                if self._follows_spawns:
                    hook_spawn(self._run.patches, _start_in_worker, self._settings)

    def _latest(self) -> list[Site]:
        """For metrics: the last sample, or before the first a look that counts as none."""
        run = self._run
        process = run and (run.latest or run.look())
        return process.sites if process else []

    def _restart_after_fork(self) -> None:
        inherited, self._run, self._lock = self._run, None, RLock()
        if inherited is not None and inherited.endpoint is not None:
            inherited.endpoint.close(inherited=True)
        self._start(is_forked=True)


class ProgramsMonitor(Monitor):
    """That of `leakguard run`, which the workers that multiprocessing spawns get too."""

    _follows_spawns = True


class _WorkersMonitor(ProgramsMonitor):
    def __init__(self, settings: Settings) -> None:
        self._settings, self._on_finding, self._lock = settings, None, RLock()


@contextlib.contextmanager
def _in_a_worker() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("leakguard: this worker is not monitored")


def _start_in_worker(settings: Settings) -> None:
    with _in_a_worker():
        _WorkersMonitor(settings).start()


def _forked_child() -> None:
    for monitor in list(_running):
        with _in_a_worker():
            monitor._restart_after_fork()


hook_fork(_forked_child)  # after the session's own handler, which has been imported by now
