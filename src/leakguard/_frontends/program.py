"""Runs any Python program as if it were a test binary."""

import os
import runpy
import signal
import sys
import traceback
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType

from leakguard._core.ledger import Owner, Watch
from leakguard._core.project import own_code
from leakguard._core.session import close_watch
from leakguard._cpython.places import USER, role_of
from leakguard._frontends.abandon import Abandoned
from leakguard._judge import records
from leakguard._model import InputError, Options, Record

_INTERRUPTED = 128 + signal.SIGINT


class Program:
    """Constructing it runs the program to its end."""

    def __init__(
        self,
        command: list[str],
        *,
        is_module: bool,
        kinds: frozenset[str],
        grace: float,
        options: Options,
        within: AbstractContextManager[object],
    ) -> None:
        if not is_module and not os.path.exists(command[0]):
            raise InputError(f"{command[0]}: no such script")
        watch = Watch(kinds, Path.cwd(), whole_run=True, options=options, own=own_code(Path.cwd()))
        nobody = Owner(watch)
        nobody.grace = grace
        session = records.start(watch)
        try:
            if watch.blind:
                raise InputError(f"not watched: {'; '.join(sorted(watch.blind))}")
            session.switch(nobody)
            self._globals: object = None  # holds the program's objects until the verdict, as a real `__main__` would
            with within:
                self.status = self._execute(command, is_module)
            if not watch.open:  # a forked child that ran on to the program's end
                raise SystemExit(self.status)
            with session.contain:
                records.judge_the_rest(session, nobody, "at the end of the program")
            if watch.has_forked:
                watch.unwatched.add("what runs inside the program's worker processes")
            if watch.interrupted:
                self.status = self.status or _INTERRUPTED
            self.abandoned = Abandoned(session, nobody.since)
        finally:
            close_watch(watch)
        self.record: Record = records.record_of(watch)

    def _execute(self, command: list[str], is_module: bool) -> int:
        target = command[0] if is_module else os.path.abspath(command[0])
        sys.argv = list(command)
        if not sys.flags.safe_path:
            sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
        _unwind_on_sigterm()
        try:
            if is_module:
                self._globals = runpy.run_module(target, run_name="__main__", alter_sys=True)
            else:
                self._globals = runpy.run_path(target, run_name="__main__")
        except SystemExit as request:
            self._globals = request
            if request.code is None or isinstance(request.code, int):
                return request.code or 0
            print(request.code, file=sys.stderr)
            return 1
        except BaseException as error:
            self._globals, trace = error, error.__traceback__
            frames = [frame for frame, _ in traceback.walk_tb(trace)]
            if isinstance(error, ImportError | OSError) and all(map(_is_launcher, frames)):
                raise InputError(f"cannot run {command[0]}: {error}") from None
            while trace is not None and _is_launcher(trace.tb_frame):
                trace = trace.tb_next
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0


def _is_launcher(frame: FrameType) -> bool:
    return role_of(frame) != USER and frame.f_globals.get("__name__") != "__main__"


def _unwind_on_sigterm() -> None:
    """By default SIGTERM ends a process on the spot, with no verdict. A program's own handler replaces this one."""
    pid = os.getpid()

    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != pid:  # a forked child dies of it as usual
            signal.raise_signal(number)
        raise SystemExit(128 + number)

    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, unwind)
