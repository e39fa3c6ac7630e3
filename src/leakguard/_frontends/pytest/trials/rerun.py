"""Runs one collected test again and again, within time limits, and logs nothing."""

import fnmatch
import functools
import os
from collections.abc import Callable, Generator
from typing import Any

import pytest

import leakguard
from leakguard._core.ledger import Watch, next_serial
from leakguard._core.session import Session
from leakguard._frontends.pytest.trials import hooks
from leakguard._trials import Body, Phase, Result
from leakguard._trials.messages import Request
from leakguard._trials.worker import Channel

_BETWEEN_RUNS = 60.0  # for the twist's own work
_TO_UNWIND = 0.3
# In leakguard's own suite the checker is own code too, and it must not try itself.
_CHECKER = tuple(os.path.join(leakguard.__path__[0], start) for start in ("_", "testing"))


class PytestRerun:
    """A `Rerun`, and the plugin that follows its phases."""

    item: Any

    def __init__(self, tests: pytest.Session, session: Session, watch: Watch, channel: Channel) -> None:
        self.session, self.watch = session, watch
        self.phase: Phase = "shared"
        self.since = 0
        self.is_product: Callable[[str], bool] = functools.cache(self._is_product)
        self._tests, self._channel = tests, channel
        self._items = {item.nodeid: item for item in tests.items}
        self._test_files = {str(item.path) for item in tests.items}
        self._patterns: list[str] = tests.config.getini("python_files")
        self._request = Request("", None, 0, 0, 0)
        self._has_run = self._is_hurried = self._passed = self._fixture_failed = False

    def _is_product(self, file: str) -> bool:
        if not self.watch.own.is_product(file) or file in self._test_files or file.startswith(_CHECKER):
            return False
        # With `*.py`, the patterns say nothing of which files are tests.
        return not any(fnmatch.fnmatch(os.path.basename(file), each) for each in self._patterns if each != "*.py")

    @property
    def timed_out(self) -> bool:
        return self._channel.timed_out

    @property
    def is_spoiled(self) -> bool:
        return self._channel.timed_out or self._fixture_failed

    def choose(self, request: Request) -> bool:
        """False if there is no such test. xdist's `loadgroup` adds the group to each id."""
        self._request = request
        self.item = self._items.get(request.test) or self._items.get(request.test.rpartition("@")[0])
        self._channel.limit(_BETWEEN_RUNS)
        return self.item is not None

    def run(self, body: Body | None = None) -> bool:
        item = self.item
        self.phase, self._is_hurried, self._passed = "shared", False, False
        if self._channel.is_closed or self._channel.timed_out:
            return False
        if body is not None:
            item.runtest = functools.partial(self._run_body, body, item.runtest)
        try:
            with self._channel.interruptible(self._limit()):
                hooks.tear_down_except(self._tests, item)
                self.since = next_serial()
                # Naming its parent as the next test keeps the wider fixtures up.
                item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
        except BaseException:  # pytest lets KeyboardInterrupt through, and an interruption may come between phases
            self._passed, self._fixture_failed = False, True
        finally:
            vars(item).pop("runtest", None)
            hooks.forget_run(item)
        self.phase, self._has_run = "shared", True
        self._channel.limit(_BETWEEN_RUNS)
        return self._passed and not self._channel.timed_out

    def _run_body(self, body: Body, runtest: Callable[[], None]) -> None:
        def call() -> bool:
            self.extend()
            try:
                runtest()
            except BaseException:
                return False
            finally:
                self._channel.limit(_BETWEEN_RUNS)
            return not hooks.take_unittest_failures(self.item)

        instance = getattr(self.item, "instance", None)
        body(call, {**getattr(self.item, "funcargs", {}), **({} if instance is None else {"self": instance})})

    def tear_down(self) -> None:
        self.phase = "shared"
        with self._channel.interruptible(self._limit()):
            hooks.tear_down_except(self._tests, None)

    def extend(self) -> None:
        self._channel.limit(self._limit())

    def deliver(self, result: Result) -> None:
        self._channel.send(result._replace(sources=dict(self.watch.frames.sources) if result.leaks else {}))
        self.extend()

    def hurry(self) -> None:
        self._is_hurried = True
        self.extend()

    def _limit(self) -> float:
        seconds = self._request.seconds
        if self.phase == "shared":
            return 10 + 3 * self._request.longest_phase
        if self._is_hurried:
            return 1 + 5 * self._request.teardown if self.phase == "teardown" else _TO_UNWIND + min(seconds, 1)
        # A worker's first test also pays for the imports and caches that an earlier test paid for in the run.
        return 3 + 5 * seconds + (0 if self._has_run else min(self._request.longest_phase, 30))

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self.extend()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Other plugins' wrappers apply. Those that would rerun the test or fork for it are not called."""
        self._passed = all(report.passed for report in hooks.run_unlogged(item, nextitem))
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        self._enter("setup")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        self._enter("call")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        self._enter("teardown")
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        outer = self.phase
        self._enter("shared")
        try:
            return (yield)
        except BaseException:
            self._fixture_failed = True  # pytest would give the same error to every later test
            raise
        finally:
            self.since = next_serial()
            self._enter(outer)
