"""The run's side of the trial process: starts it, times it, replaces it and ends it."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

import psutil

from leakguard._cpython.real import Real
from leakguard._trials import Result
from leakguard._trials.messages import INTERRUPT, Deadline, Done, Ready, Request

_INTERRUPTS = 10  # each may end only one fixture's teardown
_BETWEEN_INTERRUPTS = 0.5
_AFTER_CTRL_C = 10.0


class Launch(NamedTuple):
    """How to start a trial process."""

    command: Callable[[str, int, Path], Sequence[str]]  # takes the kind, its end of the socket, and a scratch folder
    cwd: Path
    env: Mapping[str, str]
    seconds: float  # how long the run took to start


class CannotStart(Exception):
    """The message says why."""


class Reply(NamedTuple):
    result: Result | None
    timed_out: bool
    faults: frozenset[str] = frozenset()


class TrialProcess:
    """It has a session of its own, so Ctrl-C reaches only the run, which lets it tear its fixtures down."""

    def __init__(self, launch: Launch, kind: str) -> None:
        self.is_fresh = True  # the next trial will be its worker's first
        self._launch, self._kind = launch, kind
        self._process: subprocess.Popen[bytes] | None = None
        self._worker: psutil.Process | None = None
        self._channel: Connection
        self._limit = 0.0  # for tearing down the wider fixtures
        self._cleanup = contextlib.ExitStack()

    def ask(self, request: Request) -> Reply:
        worker = self._ready_worker()
        self.is_fresh, self._limit = False, 10 + 3 * request.longest_phase
        result = None
        self._send(request)
        while isinstance(message := self._receive(worker), Result):
            result = message
        if isinstance(message, Done):
            if message.spoiled:
                self.retire()
            return Reply(result, message.timed_out, message.faults)
        self._replaced(message)
        return Reply(result, isinstance(message, TimeoutError))

    def retire(self) -> None:
        """The next trial gets a fresh worker."""
        if self._worker is not None and not self.is_fresh:
            self._send(None)
            self._replaced(self._receive(self._worker))

    def close(self, *, interrupted: bool = False) -> None:
        """Let it tear down its fixtures and exit, within a time limit."""
        try:
            if self._process is not None:
                self._channel.close()
                self._await_exit(self._process.pid, _AFTER_CTRL_C if interrupted else 10 + self._limit)
        finally:
            self._kill()

    def _ready_worker(self) -> psutil.Process:
        if self._worker is None:
            log = self._start()
            self._replaced(self._next(30 + 5 * self._launch.seconds), log)
        assert self._worker is not None
        return self._worker

    def _start(self) -> Path:
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory("", "leakguard-", None, True)))
        self._channel, theirs = Pipe()
        with theirs, (folder / "output").open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    self._launch.command(self._kind, theirs.fileno(), folder),
                    cwd=self._launch.cwd,
                    env=self._launch.env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as error:
                self._channel.close()
                raise CannotStart(str(error)) from None
        return folder / "output"

    def _replaced(self, message: object, log: Path | None = None) -> None:
        """A worker has ended, or the first has begun. `log` is given if there must be one now."""
        self._worker, self.is_fresh = None, True
        if isinstance(message, Ready):
            with contextlib.suppress(psutil.Error):
                self._worker = psutil.Process(message.pid)
                return
        lines = [] if log is None else log.read_text("utf-8", "replace").strip().splitlines()
        if isinstance(message, TimeoutError):
            self._kill()
            lines = ["it took too long"]
        self.close()
        if log is not None:
            errors = [line for line in lines if re.search(r"(Error|Exception|ERROR)\w*:", line)]
            raise CannotStart((errors or lines or ["it exited"])[-1].removeprefix("E ").strip("=! ")[:200])

    def _send(self, request: Request | None) -> None:
        with contextlib.suppress(OSError):  # it has died, which the next read shows
            self._channel.send(request)

    def _receive(self, worker: psutil.Process) -> object:
        """The next message that is no `Deadline`. A worker that misses its deadline is interrupted."""
        seconds, interrupts = self._limit, 0
        while True:
            message = self._next(seconds)
            if isinstance(message, Deadline):
                seconds = message.seconds
            elif isinstance(message, TimeoutError) and interrupts < _INTERRUPTS:
                seconds, interrupts = _BETWEEN_INTERRUPTS, interrupts + 1
                with contextlib.suppress(psutil.Error):
                    worker.send_signal(INTERRUPT)
            else:
                return message

    def _next(self, seconds: float) -> object:
        """A message, or the error that stands in its place."""
        try:
            return self._channel.recv() if self._channel.poll(seconds) else TimeoutError()
        except (EOFError, OSError):
            return EOFError()

    @staticmethod
    def _await_exit(pid: int, seconds: float) -> None:
        """It is not reaped, so its pid cannot be reused before `_kill` has signalled its group."""
        deadline = Real.clock() + seconds
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            while process.status() != psutil.STATUS_ZOMBIE and Real.clock() < deadline:
                Real.sleep(0.005)

    def _kill(self) -> None:
        """End the process, its descendants, and the orphans that are still in their process groups."""
        process, self._process, self._worker = self._process, None, None
        if process is not None:
            self._channel.close()
            descendants = []
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(process.pid).children(recursive=True)
            for pid in (process.pid, *(each.pid for each in descendants if each.is_running())):
                with contextlib.suppress(OSError):  # it leads no group
                    os.killpg(pid, signal.SIGKILL)
            process.wait()
        self._cleanup.close()
