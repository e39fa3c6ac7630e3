"""Follows each test from a thread: fails it on a deadlock, and explains it if it is slow or is ended from outside."""

import collections
import contextlib
import itertools
import os
import sys
from collections.abc import Generator
from typing import Literal

import pytest

from leakguard._core.ledger import Watch, next_serial
from leakguard._core.session import Session
from leakguard._cpython.own_threads import OwnThread
from leakguard._cpython.real import FREE_THREADED, Real, get_ident, off_loop
from leakguard._frontends.pytest.hangs import hooks
from leakguard._frontends.pytest.hangs.signals import Interrupter, Sigterm
from leakguard._frontends.pytest.settings import Settings
from leakguard._frontends.wait_report import WaitReport, WaitReporter, with_retries
from leakguard._model import Hang
from leakguard._report.words import plain
from leakguard._waits.crashes import EarlierCrash, crash_of, crashes
from leakguard._waits.deadlocks import DeadlockDetector
from leakguard._waits.graph import WaitGraph
from leakguard._waits.unblock import unblock

_TICK = 0.1  # seconds between two wakings of the thread
_BETWEEN_CHECKS = 0.2
_SHARE = 0.05  # of a core, which is the most that checks take in a long test
_LONGEST_TICK = 2.0  # any more, and the process was stopped
_THROWS = 2  # a test that swallows this many failures is interrupted from outside its loop
_Cause = Literal["deadlock", "slow", "timeout", "signal"]


class _Test:
    """The test's thread sets `phase`. All that changes otherwise is the watching thread's."""

    def __init__(self, item: pytest.Item) -> None:
        self.item, self.thread, self.since = item, get_ident(), next_serial()
        self.phase: _Phase | None = None
        self.seconds = 0.0  # without the time in a debugger
        self.causes: set[str] = set()  # that have been reported


class _Phase:
    """Setup, call or teardown."""

    detector: DeadlockDetector | None = None
    due = _BETWEEN_CHECKS  # seconds until the next check
    deadlock: str | None = None  # the wait report with which it must fail
    note: str | None = None  # the wait report of a timeout
    throws = 0


def _fail(report: str) -> None:
    """Unlike `pytest.fail` this frame is not hidden, so pytest does not add that all frames were."""
    raise pytest.fail.Exception(report, pytrace=False)


class Hangs:
    def __init__(self, config: pytest.Config, session: Session, watch: Watch, settings: Settings) -> None:
        self.found: list[Hang] = []
        self._config, self._session, self._watch, self._settings = config, session, watch, settings
        self._test: _Test | None = None
        self._collected = collections.deque[EarlierCrash](maxlen=20)  # of tasks that are gone
        self._thread: OwnThread | None = None
        self._stderr: int | None = None
        with contextlib.suppress(OSError):  # pytest's capture is suspended now, so this is the real one
            self._stderr = os.dup(2)
        config.add_cleanup(self._close)

    def _start(self) -> None:
        patches = self._session.patches
        self._sigterm, self._interrupter = Sigterm(), Interrupter()
        self._thread = OwnThread(self._follow, patches.fault)
        hooks.hook_timeouts(patches, self._timed_out)
        hooks.hook_ctrl_c(self._session, self._interrupted)
        self._session.loops.each_class(lambda cls: hooks.hook_lost_errors(patches, cls, self._note_crash))
        try:
            self._thread.start()
        except RuntimeError as error:
            self._watch.unwatched.add(f"hangs, since no thread could be started ({error})")

    def pytest_sessionfinish(self) -> None:
        self._test = None
        if self._thread is not None and self._watch.open:
            self._thread.stop()
            self._sigterm.close()
            self._interrupter.close()

    def _close(self) -> None:
        self.pytest_sessionfinish()
        if self._stderr is not None:
            with contextlib.suppress(OSError):
                os.close(self._stderr)

    # On the test's thread.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if self._thread is None and self._watch.open:
            with self._session.contain:
                self._start()
        self._test = _Test(item)
        return (yield from self._run_phase())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        return (yield from self._run_phase())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        __tracebackhide__ = True
        try:
            return (yield from self._run_phase())
        finally:
            self._test = None
            if self._thread is not None and self._sigterm.is_armed:
                self._sigterm.disarm()

    def _run_phase(self) -> Generator[None]:
        __tracebackhide__ = True
        if (test := self._test) is None:
            return (yield)
        phase = test.phase = _Phase()
        try:
            result = yield
        except KeyboardInterrupt:
            self._interrupted()
            raise
        except BaseException as error:
            if phase.deadlock is None:
                if phase.note is not None:
                    error.add_note(phase.note)
                    phase.note = None
                raise
        finally:
            test.phase = None
            if phase.note is not None:  # the test has swallowed the timeout
                self._print(phase.note)
        if phase.deadlock is not None:  # whatever the test made of the exception that ended its wait
            _fail(phase.deadlock)
        return result

    def _interrupted(self) -> None:
        if (test := self._test) is not None and "signal" not in test.causes and self._watch.open:
            with self._session.contain:
                self._print(self._report(test, "signal", f"Ctrl-C in {test.item.nodeid}"))

    def _timed_out(self) -> None:
        """pytest-timeout is about to raise in the test's thread, or to end the process from a thread of its own."""
        if (test := self._test) is not None and self._watch.open:
            text = self._report(test, "timeout", f"timeout in {test.item.nodeid}")
            if get_ident() == test.thread and test.phase is not None:
                test.phase.note = text
            else:
                self._print(text)

    def _note_crash(self, error: BaseException) -> None:
        self._collected.append(crash_of(error, next_serial()))

    # On the watching thread.

    def _follow(self, thread: OwnThread) -> None:
        earlier = None
        try:
            while thread.sleep(_TICK):
                test, passed = self._test, min(thread.woke_at - thread.slept_at, _LONGEST_TICK)
                if self._sigterm.has_arrived():
                    self._terminate(test)
                if test is not None and test is earlier:
                    self._sigterm.arm()
                    self._tick(test, passed)
                elif self._sigterm.is_armed:
                    self._sigterm.disarm()
                earlier = test
        finally:
            self._sigterm.disarm()

    def _terminate(self, test: _Test | None) -> None:
        try:
            if test is not None:
                self._print(self._report(test, "signal", f"SIGTERM in {test.item.nodeid}"))
        finally:
            self._sigterm.die()

    def _tick(self, test: _Test, passed: float) -> None:
        if (phase := test.phase) is None:
            return
        phase.due -= passed
        test.seconds += passed
        is_slow = 0 < self._settings.hang <= test.seconds and "slow" not in test.causes
        # Without the GIL, reading another thread's frames is too risky for a test that may yet pass quickly.
        if not is_slow and (phase.due > 0 or FREE_THREADED):
            return
        began = hooks.cpu_time()
        with self._session.contain:
            if hooks.is_debugging():
                test.seconds = 0
            elif is_slow:
                test.causes.add("slow")  # once, even if the report fails
                self._print(self._report(test, "slow", f"{test.item.nodeid} has run for {self._settings.hang:g} s"))
            elif self._is_innermost_run():
                self._check(test, phase)
        # Among very many tasks a check is expensive. The first few still follow each other closely.
        affordable = min((hooks.cpu_time() - began) / _SHARE, test.seconds / 4)
        phase.due = max(_BETWEEN_CHECKS, affordable)

    def _is_innermost_run(self) -> bool:
        """A test may call `pytest.main`, whose own watcher then answers for a deadlock."""
        return [watch for watch in self._session.watches if watch.whole_run][-1:] == [self._watch]

    def _check(self, test: _Test, phase: _Phase) -> None:
        rules = self._settings.rules
        fails = not (rules.warn or rules.probe) and self._settings.policy.of(test.item).enabled
        if "deadlock" in test.causes and not fails:
            return
        if phase.detector is None:
            phase.detector = DeadlockDetector(self._session, test.thread, test.since, hooks.spare_threads(self._config))
        if (deadlock := phase.detector.check()) is None or test.phase is not phase:
            return
        graph, thread = deadlock
        phase.detector = None
        text = phase.deadlock or self._report(test, "deadlock", "deadlock", graph)
        if not fails:
            self._print(f"{text}\nleakguard: {plain(test.item.nodeid)} is left waiting")
            return
        phase.deadlock, phase.throws = text, phase.throws + 1
        error = pytest.fail.Exception(text, pytrace=False)

        def interrupt() -> None:
            if not self._interrupter.raise_in(test.thread, error, lambda: test.phase is phase) and phase.throws == 1:
                self._print(f"{text}\nleakguard: {plain(test.item.nodeid)} cannot be interrupted on this thread")

        if phase.throws > _THROWS:
            interrupt()
        else:
            unblock(graph, thread, error, interrupt)

    # On any thread.

    def _report(self, test: _Test, cause: _Cause, headline: str, graph: WaitGraph | None = None) -> str:
        handled = sys.exception()

        def write() -> WaitReport:
            current = graph or WaitGraph(self._session)
            if type(handled) is KeyboardInterrupt:
                current.rewind(handled.__traceback__)
            gone = [each for each in [*self._collected] if each.serial > test.since]
            crashed = itertools.chain(crashes(self._session, test.since), gone)
            writer = WaitReporter(current, self._watch.own, self._watch.frames)
            return writer.write(f"leakguard: {headline}", test.thread, crashed)

        report = with_retries(write)
        test.causes.add(cause)
        self.found.append(Hang(cause, test.item.nodeid, report.text, report.at))
        return report.text

    def _print(self, text: str) -> None:
        if self._stderr is not None:
            with contextlib.suppress(OSError), off_loop(), Real.file(self._stderr, "w", closefd=False) as stderr:
                left = memoryview(f"\n{text}\n".encode(errors="backslashreplace"))
                while left and (written := stderr.write(left)):
                    left = left[written:]
