"""Follows tests and fixtures as they run: names the blame, judges scopes as they end, and fails teardowns."""

import dataclasses
import functools
from collections.abc import Generator
from typing import Any

import pytest

from leakguard._exempt.verdict import Tally
from leakguard._frontends.pytest.scopes import Scopes
from leakguard._frontends.pytest.settings import Policy, Settings
from leakguard._frontends.pytest.suite import Suite
from leakguard._judge import grace, records
from leakguard._judge.suspects import Trial, note_stragglers
from leakguard._model import InputError, Outcome
from leakguard._observe.ledger import NEWEST, Blame, Watch
from leakguard._observe.watcher import Watcher
from leakguard._report.terminal import error_text


class Tracker:
    def __init__(self, watcher: Watcher, nobody: Blame, settings: Settings, suite: Suite, tally: Tally) -> None:
        self._watcher, self._settings, self._suite, self._tally = watcher, settings, suite, tally
        self._watch: Watch = nobody.watch
        self._scopes = Scopes()
        self._policies: dict[pytest.Item, Policy] = {}  # only those that a marker changes
        self._running = [nobody]  # then the test, then the fixtures that are being set up or torn down
        self._item: pytest.Item | None = None
        self._test, self._policy = nobody, settings.policy
        self._outcome: Outcome = "unreached"
        self._counted = 0  # findings that the tally has seen

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        default = self._settings.policy
        inherited = functools.cache(default.of)
        try:
            for item in session.items:
                marked = "leakguard" in [marker.name for marker in item.own_markers]
                policy = default.of(item) if marked or item.parent is None else inherited(item.parent)
                if policy is not default:
                    self._policies[item] = policy
        except InputError as error:
            raise pytest.UsageError(f"leakguard: {error}") from None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        """A wrapper, because a plain hook is not called once an earlier one has failed or skipped the test."""
        __tracebackhide__ = True
        if self._watch.open:
            try:  # in the hooks that every test passes, `try` is measurably cheaper than `with contain`
                self._item, self._outcome = item, "unreached"
                self._policy = self._policies.get(item, self._settings.policy)
                self._test = self._blame(item, self._policy)
                self._running[1:] = [self._test]
                self._watcher.switch(self._test)
            except Exception as error:
                self._watcher.patches.fault(error)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        blame = None
        # pytest-asyncio's loop for one test is that test's own.
        if fixturedef.argname != "_function_scoped_runner" and self._item is not None and self._watch.open:
            with self._watcher.contain:
                blame = self._enter_fixture(fixturedef, request, self._item)
        if blame is None:
            return (yield)
        try:
            return (yield)
        except BaseException as error:
            if blame.shared is not None and not isinstance(error, pytest.skip.Exception):
                blame.failed = True
            raise
        finally:
            self._leave(blame)
            # A teardown has no opening hook. Finalizers run last to first, so this one opens it.
            fixturedef.addfinalizer(lambda: self._enter(blame))

    def _enter_fixture(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest, item: pytest.Item
    ) -> Blame:
        if request.scope == "function":
            blame = self._test.for_fixture(fixturedef.argname)
            fixturedef.addfinalizer(lambda: self._leave(blame))
        else:
            # Its own node's markers, not those of whichever test happened to ask first.
            policy = self._settings.policy.of(request.node)
            blame = self._blame(item, policy)
            blame.fixture = fixturedef.argname
            blame.shared = f"{request.node.nodeid}::{fixturedef.argname}[{getattr(request, 'param_index', 0)}]"
            fixturedef.addfinalizer(lambda: self._end_fixture(blame, policy.scope))
        self._enter(blame)
        return blame

    def _end_fixture(self, blame: Blame, scope: str) -> None:
        self._leave(blame)
        blame.ended = True
        if self._item is not None and scope != "session":
            self._scopes.add(blame, scope, self._item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            if item is self._item and self._watch.open:
                try:
                    self._end_test(item, nextitem)
                except Exception as error:
                    self._watcher.patches.fault(error)

    def _end_test(self, item: pytest.Item, next_item: pytest.Item | None) -> None:
        test = self._test
        self.end_tests()
        if self._policy.scope != "session":
            self._scopes.add(test, self._policy.scope, item)
        due = self._scopes.ended(item, next_item) if self._scopes.waiting else {}
        if NEWEST[0] > test.since and test not in due:
            note_stragglers(self._watcher, test)
        for when in sorted(set(due.values())) if due else ():
            self._judge({blame for blame in due if due[blame] == when}, when)
        test.ended = True

    def _judge(self, blames: set[Blame], when: str) -> None:
        since = min(blame.since for blame in blames)
        grace.judge(Trial(self._watcher, when, since, lambda blame: blame.lead in blames))

    def end_tests(self) -> None:
        del self._running[1:]
        self._watcher.switch(self._running[0])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Here, not in `makereport`: the outcome is final, and a plugin that reruns failures has had its say."""
        item = self._item
        if item is None or not self._watch.open:  # xdist's controller, or a forked child
            return
        if report.outcome != "passed":
            self._note_trouble(report)
        elif report.when == "call" and self._outcome != "failed":
            self._outcome = "passed"
        if report.when == "teardown":
            self._suite.outcomes[item], self._item = self._outcome, None
            if len(self._watch.findings) > self._counted and self._settings.errors_tests:
                with self._watcher.contain:
                    self._fail_for_leaks(report)

    def _note_trouble(self, report: pytest.TestReport) -> None:
        if not report.skipped:  # failed, or about to be rerun
            self._test.failed, self._outcome = True, "failed"
        elif hasattr(report, "wasxfail"):
            self._test.failed = True
            if report.when == "call" and self._outcome != "failed":
                self._outcome = "passed"  # it ran, and went as expected
        if self._outcome == "unreached":
            self._outcome = "skipped"

    def _fail_for_leaks(self, report: pytest.TestReport) -> None:
        findings = sorted(self._watch.findings[self._counted :], key=lambda finding: finding.serial)
        self._counted += len(findings)
        errors = []
        for finding, leak in zip(findings, records.leaks_of(findings), strict=True):
            index, exempt = self._tally.count(leak)
            if not exempt and finding.blame.lead is self._test and not leak.after_failure:
                finding.fields["errored"] = True
                errors.append(leak if index is None else dataclasses.replace(leak, exemption=index))
        if errors:
            report.outcome, report.longrepr = "failed", error_text(errors, self._watch.places.sources)

    def _blame(self, item: pytest.Item, policy: Policy) -> Blame:
        blame = Blame(self._watch)
        blame.test, blame.test_file = item.nodeid, self._suite.name_of(item.path)
        blame.grace, blame.allow, blame.enabled = policy.grace, policy.allow, policy.enabled
        return blame

    def _enter(self, blame: Blame) -> None:
        if self._watch.open:
            with self._watcher.contain:
                self._running.append(blame)
                self._watcher.switch(blame)

    def _leave(self, blame: Blame) -> None:
        if self._watch.open and blame in self._running:
            with self._watcher.contain:
                self._running.remove(blame)
                self._watcher.switch(self._running[-1])
