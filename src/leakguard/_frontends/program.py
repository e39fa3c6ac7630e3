"""Runs any Python program as if it were a test binary."""

import os
import signal
import sys
from pathlib import Path

from leakguard._core.ledger import Owner, Watch
from leakguard._core.project import own_code
from leakguard._core.session import close_watch
from leakguard._frontends.abandon import Abandoned
from leakguard._frontends.launch import CannotRun, Launcher, programs_part
from leakguard._judge import records
from leakguard._model import InputError, Options, Record

_INTERRUPTED = 128 + signal.SIGINT


class Program:
    """Constructing it runs the program to its end."""

    def __init__(self, launcher: Launcher, *, kinds: frozenset[str], grace: float | None, options: Options) -> None:
        watch = Watch(kinds, Path.cwd(), whole_run=True, options=options, own=own_code(Path.cwd()))
        nobody = Owner(watch)
        nobody.give_grace(grace)
        session = records.start(watch)
        try:
            if watch.blind:
                raise InputError(f"not watched: {'; '.join(sorted(watch.blind))}")
            session.switch(nobody)
            self._ending: BaseException | None = None  # its frames' variables stay alive until the verdict
            self.status = self._execute(launcher)
            if not watch.open:  # a forked child that ran on to the program's end
                raise SystemExit(self.status)
            with session.contain:
                records.judge_the_rest(session, nobody, "at the end of the program")
            if watch.has_forked:
                watch.unwatched.add("what runs inside the program's worker processes")
            if watch.interrupted:
                self.status = self.status or _INTERRUPTED
            Abandoned(session, nobody.since)
        finally:
            close_watch(watch)
        self.record: Record = records.record_of(watch)

    def _execute(self, launcher: Launcher) -> int:
        _unwind_on_sigterm()
        try:
            launcher.run()
        except CannotRun:
            raise
        except SystemExit as request:
            self._ending = request
            if request.code is None or isinstance(request.code, int):
                return request.code or 0
            print(request.code, file=sys.stderr)
            return 1
        except BaseException as error:
            self._ending, trace = error, programs_part(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0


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
