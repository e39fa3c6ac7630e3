"""One guarded pytest run, from its first conftest to its verdict and its exit."""

import os
import posixpath
from collections.abc import Generator
from typing import Any

import pytest

from leakguard._core.findings import in_bulk
from leakguard._core.ledger import Owner, Watch
from leakguard._core.project import own_code
from leakguard._core.session import close_watch
from leakguard._exempt.file import DEFAULT_NAME, Exemptions, relative
from leakguard._exempt.merge import merge
from leakguard._exempt.verdict import Tally
from leakguard._frontends import outputs
from leakguard._frontends.abandon import Abandoned
from leakguard._frontends.pytest import xdist
from leakguard._frontends.pytest.hangs import Hangs
from leakguard._frontends.pytest.machinery import is_plugins_own
from leakguard._frontends.pytest.settings import Settings
from leakguard._frontends.pytest.suite import Suite, with_uncollected
from leakguard._frontends.pytest.tracker import Tracker
from leakguard._judge import records
from leakguard._model import TRIAL_KINDS, InputError, Record, Verdict
from leakguard._report import github, terminal
from leakguard._report.words import plain

_CUT_SHORT = (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR)


class Run:
    def __init__(self, config: pytest.Config, flags: object) -> None:
        root = config.rootpath
        try:
            self._settings = settings = Settings(config, flags)
            path = settings.exemptions or root / DEFAULT_NAME
            self._exemptions_name = relative(path, root)
            required = settings.exemptions is not None and not settings.baselines
            folder = posixpath.dirname(self._exemptions_name) or "."
            self._exemptions = Exemptions(path, folder, required=required, root=root)
            if settings.action is not None:
                self._exemptions.check_writable()
        except InputError as error:
            raise pytest.UsageError(f"leakguard: {plain(str(error))}") from None
        self._config = config
        self._inbox = xdist.Inbox()
        self._unprinted: list[terminal.Line] = []
        self._watch = Watch(
            settings.kinds,
            root,
            whole_run=True,
            options=settings.options,
            is_machinery=is_plugins_own,
            own=own_code(root),
        )
        self._nobody = Owner(self._watch)
        self._nobody.give_grace(settings.policy.grace)
        self._session = records.start(self._watch)
        config.add_cleanup(lambda: close_watch(self._watch))
        self._session.switch(self._nobody)
        self._trials = None
        if settings.kinds.intersection(TRIAL_KINDS):
            from leakguard._frontends.pytest.trials import TrialsPlugin

            self._trials = TrialsPlugin(config, self._session, settings)
        if self._watch.blind and Verdict(Record(), (), settings.rules, {}).enforced:
            raise pytest.UsageError(f"leakguard: not watched: {plain('; '.join(sorted(self._watch.blind)))}")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        """The tracker registers this late so that it sees each report before the session counts failures."""
        self._suite = Suite(self._config)
        tally = Tally(self._exemptions.entries, self._exemptions.today)
        self._tracker = Tracker(self._session, self._nobody, self._settings, self._suite, tally)
        register = self._config.pluginmanager.register
        register(self._tracker, "leakguard-tracker")
        self._hangs = Hangs(self._config, self._session, self._watch, self._settings)
        register(self._hangs, "leakguard-hangs")
        register(self._inbox, "leakguard-inbox")
        if self._trials is not None:
            register(self._trials, "leakguard-trials")
        if self._judges_staleness:
            register(self._suite, "leakguard-suite")

    @property
    def _judges_staleness(self) -> bool:
        """Whether anyone will ask which tests exist: this process, xdist's controller, or a reader of the report."""
        return bool(self._exemptions.entries or self._settings.json or xdist.worker_id(self._config))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.type is KeyboardInterrupt:  # pytest also ends a run with a subclass, and with `pytest.exit`
            self._watch.interrupted = True

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        """Registered after the conftests and before the terminal and xdist, so it ends between the two."""
        try:
            return (yield)
        finally:
            if self._watch.open:  # not in a forked child
                self._finish(session)

    def _finish(self, session: pytest.Session) -> None:
        config, contain = self._config, self._session.contain
        judging = not config.getoption("collectonly")
        try:
            with contain:
                self._tracker.end_tests()
                if judging:
                    records.judge_the_rest(self._session, self._nobody, "at the end of the run")
        finally:
            with contain:
                Abandoned(self._session, self._nobody.since)
        if self._watch.interrupted:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        with in_bulk(len(self._watch.findings)):
            self._report(session, judging)

    def _report(self, session: pytest.Session, judging: bool) -> None:
        config = self._config
        record = records.record_of(self._watch, xdist.worker_id(config))
        record = record._replace(leaks=record.leaks if judging else (), hangs=tuple(self._hangs.found))
        if record.leaks or self._judges_staleness:
            record = record._replace(files=self._suite.files())
        close_watch(self._watch)
        if xdist.worker_id(config) is not None:
            xdist.send(config, record)
            return
        record = record._replace(incomplete=record.incomplete or session.exitstatus in _CUT_SHORT)
        record = merge([record, *self._inbox.records(record.kinds)])
        if self._trials is not None and judging and not record.incomplete:
            record = self._trials.conduct(record)
            if record.incomplete:
                session.exitstatus = pytest.ExitCode.INTERRUPTED
        verdict, status = self._conclude(record, judging)
        if verdict.failed:
            from leakguard._frontends.pytest.outcomes import show_failure

            show_failure(config, verdict)
        is_blind = verdict.record.blind and verdict.enforced
        session.exitstatus = pytest.ExitCode.USAGE_ERROR if is_blind else session.exitstatus or status

    def _conclude(self, record: Record, judging: bool) -> tuple[Verdict, pytest.ExitCode]:
        """Decide, and write what was asked for. One file that cannot be written does not cost the others."""
        config, settings, exemptions = self._config, self._settings, self._exemptions
        if self._judges_staleness:
            record = with_uncollected(record, config, exemptions.entries)
        verdict = exemptions.decide(record._replace(exemptions_file=self._exemptions_name), settings.rules)
        changes: list[str] = []
        errors = []
        try:
            if settings.action is not None and judging:
                verdict, changes = exemptions.update(settings.action, verdict)
        except InputError as error:
            errors.append(error)
        for path, write in ((settings.json, outputs.write_json), (settings.markdown, outputs.append_markdown)):
            try:
                if path is not None:
                    write(path, verdict)
            except InputError as error:
                errors.append(error)
        self._unprinted = [
            *(terminal.Line(plain(line)) for line in changes),
            *terminal.report(verdict, verbose=config.getoption("verbose", 0) > 0),
            *(terminal.Line(f"leakguard: {plain(str(error))}", "bad") for error in errors),
            *map(terminal.Line, github.annotations(verdict, config.rootpath, os.environ)),
        ]
        failed = pytest.ExitCode.TESTS_FAILED if verdict.failed else pytest.ExitCode.OK
        return verdict, pytest.ExitCode.USAGE_ERROR if errors else failed

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines, self._unprinted = self._unprinted, []
        if len(lines) > 1:
            terminalreporter.write_sep("=", "leakguard")
        for line in lines:
            terminalreporter.write_line(line.coloured if terminalreporter.hasmarkup else line.text)

    def pytest_unconfigure(self) -> None:
        """pytest skips its summary under `--no-summary`, and after `pytest.exit` with a status of its own."""
        if (reporter := self._config.pluginmanager.get_plugin("terminalreporter")) is not None:
            self.pytest_terminal_summary(reporter)
