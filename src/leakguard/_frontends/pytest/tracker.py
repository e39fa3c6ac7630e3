"""Follows tests and fixtures as they run: names the blame, judges scopes as they end, and fails teardowns."""

import functools
import operator
from collections.abc import Generator
from typing import Any

import pytest

from leakguard._core.findings import in_bulk
from leakguard._core.ledger import NEWEST, Owner, Watch
from leakguard._core.session import Session
from leakguard._exempt.verdict import Tally
from leakguard._frontends.pytest.hooks import TESTS_OWN_LOOP
from leakguard._frontends.pytest.scopes import Scopes
from leakguard._frontends.pytest.settings import Policy, Settings
from leakguard._frontends.pytest.suite import Suite
from leakguard._judge import catch_all, records, waiting
from leakguard._judge.suspects import Docket, note_stragglers
from leakguard._model import InputError, Outcome
from leakguard._report.terminal import error_text


class Tracker:
    def __init__(self, session: Session, nobody: Owner, settings: Settings, suite: Suite, tally: Tally) -> None:
        self._session, self._settings, self._suite, self._tally = session, settings, suite, tally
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
                self._test = self._owner(item, self._policy)
                self._running[1:] = [self._test]
                self._session.switch(self._test)
            except Exception as error:
                self._session.patches.fault(error)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        __tracebackhide__ = True
        owner = None
        if fixturedef.argname != TESTS_OWN_LOOP and self._item is not None and self._watch.open:
            with self._session.contain:
                owner = self._enter_fixture(fixturedef, request, self._item)
        if owner is None:
            return (yield)
        try:
            return (yield)
        except BaseException as error:
            if owner.shared is not None and not isinstance(error, pytest.skip.Exception):
                owner.failed = True
            raise
        finally:
            self._leave(owner)
            # A teardown has no opening hook. Finalizers run last to first, so this one opens it.
            fixturedef.addfinalizer(lambda: self._tear_down(owner, fixturedef))

    def _tear_down(self, owner: Owner, fixturedef: pytest.FixtureDef[Any]) -> None:
        if self._settings.options.judges_sweeps and self._watch.open:
            with self._session.contain:
                catch_all.give_grace(self._session, self._test, fixturedef.func)
        self._enter(owner)

    def _enter_fixture(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest, item: pytest.Item
    ) -> Owner:
        if request.scope == "function":
            owner = self._test.for_fixture(fixturedef.argname)
            fixturedef.addfinalizer(lambda: self._leave(owner))
        else:
            # Its own node's markers, not those of whichever test happened to ask first.
            policy = self._settings.policy.of(request.node)
            owner = self._owner(item, policy)
            owner.fixture = fixturedef.argname
            owner.shared = f"{request.node.nodeid}::{fixturedef.argname}[{getattr(request, 'param_index', 0)}]"
            fixturedef.addfinalizer(lambda: self._end_fixture(owner, policy.scope))
        owner.function = getattr(fixturedef.func, "__name__", None)
        self._enter(owner)
        return owner

    def _end_fixture(self, owner: Owner, scope: str) -> None:
        self._leave(owner)
        owner.ended = True
        if self._item is not None and scope != "session":
            self._scopes.add(owner, scope, self._item)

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
                    self._session.patches.fault(error)

    def _end_test(self, item: pytest.Item, next_item: pytest.Item | None) -> None:
        test = self._test
        self.end_tests()
        if self._policy.scope != "session":
            self._scopes.add(test, self._policy.scope, item)
        due = self._scopes.ended(item, next_item) if self._scopes.waiting else {}
        if NEWEST.serial > test.since and test not in due:
            note_stragglers(self._session, test)
        for when in sorted(set(due.values())) if due else ():
            self._judge({owner for owner in due if due[owner] == when}, when)
        test.ended = True
        for kind in self._session.kinds:
            kind.after_test(test)

    def _judge(self, owners: set[Owner], when: str) -> None:
        since = min(owner.since for owner in owners)
        waiting.judge(Docket(self._session, when, since, lambda owner: owner.lead in owners))

    def end_tests(self) -> None:
        del self._running[1:]
        self._session.switch(self._running[0])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Here, not in `makereport`: the outcome is final, and a plugin that reruns failures has had its say."""
        item = self._item
        if item is None or not self._watch.open:  # it ran in another process, or this is a forked child
            if report.when not in ("setup", "teardown") and not hasattr(report, "node"):  # xdist's workers are watched
                self._watch.unwatched.add("tests that ran in other processes, as under --forked")
            return
        if report.outcome != "passed":
            self._note_trouble(report)
        elif report.when == "call" and self._outcome != "failed":
            self._outcome = "passed"
        if report.when == "teardown":
            self._suite.outcomes[item], self._item = self._outcome, None
            if len(self._watch.findings) > self._counted and self._settings.errors_tests:
                with self._session.contain, in_bulk(len(self._watch.findings) - self._counted):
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
        findings = sorted(self._watch.findings[self._counted :], key=operator.attrgetter("serial"))
        self._counted += len(findings)
        errors = []
        for finding, leak in zip(findings, records.leaks_of(findings), strict=True):
            index, exempt = self._tally.count(leak)
            if not exempt and finding.owner.lead is self._test and not leak.after_failure:
                finding.errored = True
                errors.append(leak if index is None else leak._but({"exemption": index}))
        if errors:
            report.outcome, report.longrepr = "failed", error_text(errors, self._watch.frames.sources)

    def _owner(self, item: pytest.Item, policy: Policy) -> Owner:
        owner = Owner(self._watch)
        owner.test, owner.test_file = item.nodeid, self._suite.name_of(item.path)
        owner.function = getattr(item, "originalname", None)
        owner.allow, owner.enabled = policy.allow, policy.enabled
        owner.give_grace(policy.grace)
        return owner

    def _enter(self, owner: Owner) -> None:
        if self._watch.open:
            with self._session.contain:
                self._running.append(owner)
                self._session.switch(owner)

    def _leave(self, owner: Owner) -> None:
        if self._watch.open and owner in self._running:
            with self._session.contain:
                self._running.remove(owner)
                self._session.switch(self._running[-1])
