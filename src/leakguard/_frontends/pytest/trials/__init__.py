"""Notes which tests passed, and has their trials run once the tests are over."""

import json
import os
import shlex
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from leakguard._core.ledger import next_serial
from leakguard._core.session import Session
from leakguard._cpython.real import Real
from leakguard._exempt.file import relative
from leakguard._frontends.pytest.settings import Settings
from leakguard._kinds.task.trio_tasks import TrioTasks
from leakguard._model import TRIAL_KINDS, Record
from leakguard._trials import PassedTest
from leakguard._trials.hooks import interpreter_flags
from leakguard._trials.process import Launch
from leakguard._trials.runner import TrialLog, TrialRunner

_FACTS = "leakguard_trial"  # an attribute of each passed teardown's report, which xdist carries to the controller
_COVERAGE = ("COV_CORE_", "COVERAGE_PROCESS_")  # variables that turn coverage on in a child process
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "from leakguard._frontends.pytest.trials.host import main; main()"
)


class TrialsPlugin:
    """It is made before the conftest files are imported, so the trial process starts as this one did."""

    def __init__(self, config: pytest.Config, session: Session, settings: Settings) -> None:
        self._config, self._session, self._settings = config, session, settings
        self._path = [os.fspath(entry) for entry in sys.path]
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(_COVERAGE)}
        self._began, self._startup = Real.clock(), 0.0
        self._since = 0
        self._was_stopped = False
        self._order: list[str] = []
        self._seconds: dict[str, float] = {}
        self._longest_phase = 0.0
        self._troubled: set[str] = set()
        self._facts: dict[str, dict[str, Any]] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._order = [item.nodeid for item in session.items]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._order = list(ids)

    def pytest_runtest_logstart(self) -> None:
        self._startup = self._startup or Real.clock() - self._began
        self._since = next_serial()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown" and report.passed:  # so far: a leak may yet make it an error
            with self._session.contain:
                setattr(report, _FACTS, self._facts_of(item))
        return report

    def _facts_of(self, item: pytest.Item) -> dict[str, Any]:
        policy = self._settings.policy.of(item)
        loops, trio_tasks = self._session.loops, self._session.kind(TrioTasks).table.everything()
        return {
            "wanted": policy.enabled and policy.trials,
            "file": relative(item.path, self._config.rootpath),
            "allow": list(policy.allow),
            "used_asyncio": loops.last_driven > self._since or bool(loops.running_elsewhere()),
            "used_trio": bool(trio_tasks) and trio_tasks[-1].serial > self._since,
        }

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = report.nodeid
        self._seconds[test] = self._seconds.get(test, 0) + max(report.duration, 0)
        self._longest_phase = max(self._longest_phase, report.duration)
        if facts := getattr(report, _FACTS, None):
            self._facts[test] = {**facts, "teardown": max(report.duration, 0)}
        elif not report.passed:
            self._troubled.add(test)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._was_stopped = bool(session.shouldfail)

    def conduct(self, record: Record) -> Record:
        """The record with the trials' findings. It is incomplete if Ctrl-C has ended them."""
        log, progress = TrialLog(), _Progress(self._config)
        tests = self._passed_tests(log)
        replayed, _, name = (self._settings.replay or "").partition(":")
        try:
            for kind in [replayed] if replayed else sorted(self._settings.kinds.intersection(TRIAL_KINDS)):
                TrialRunner(
                    kind=kind,
                    tests=tests,
                    leaks=record.leaks,
                    level=self._settings.trial_levels.get(kind),
                    replay=name if replayed else None,
                    launch=Launch(self._command, self._config.invocation_params.dir, self._env, self._startup),
                    log=log,
                    longest_phase=self._longest_phase,
                    progress=progress.show,
                    replay_command=self._replay_command,
                ).conduct()
        except KeyboardInterrupt:
            record = record._replace(incomplete=True)
        progress.clear()
        return log.added_to(record._replace(repeated=self._settings.trial_levels.get("cancellation") == "repeated"))

    def _passed_tests(self, log: TrialLog) -> list[PassedTest]:
        tests: list[PassedTest] = []
        if self._config.getoption("setuponly", False):
            return tests
        for test in dict.fromkeys([*self._order, *self._facts]):
            if test in self._troubled or (facts := self._facts.get(test)) is None:
                continue
            if not facts["wanted"]:
                log.skip("left out by the marker", test)
            elif self._was_stopped:
                log.skip("the run was stopped by -x or --maxfail", test)
            elif os.name != "posix":
                log.skip("trials need a POSIX system", test)
            else:
                seen = facts["teardown"], facts["used_asyncio"], facts["used_trio"]
                tests.append(PassedTest(test, facts["file"], self._seconds[test], *seen, tuple(facts["allow"])))
        return tests

    def _command(self, kind: str, channel: int, folder: Path) -> list[str]:
        arguments = [os.fspath(each) for each in self._config.invocation_params.args]
        if hasattr(self._config.option, "no_cov"):  # pytest-cov starts before any hook could stop it
            arguments.insert(0, "--no-cov")
        # The trial process imports its own modules before pytest starts, which is nothing to warn of.
        end = arguments.index("--") if "--" in arguments else len(arguments)
        arguments.insert(end, "-Wignore::pytest.PytestAssertRewriteWarning")
        ours = [json.dumps(self._path), kind, str(channel), str(folder), sys.argv[0]]
        return [sys.executable, *interpreter_flags(), "-c", _BOOTSTRAP, *ours, *arguments]

    def _replay_command(self, test: PassedTest, trial: str) -> str:
        file = os.path.relpath(self._config.rootpath / test.file, self._config.invocation_params.dir)
        return shlex.join(["pytest", f"{file}::{test.id.partition('::')[2]}", f"--leakguard-replay={trial}"])


class _Progress:
    """One line that is rewritten on a terminal. In a log, a line every few seconds."""

    def __init__(self, config: pytest.Config) -> None:
        self._writer = config.get_terminal_writer() if config.pluginmanager.has_plugin("terminalreporter") else None
        self._is_live = sys.stdout.isatty()
        self._due = 0.0

    def show(self, text: str) -> None:
        if self._writer is None or Real.clock() < self._due:
            return
        if not self._due and self._writer.width_of_current_line:
            self._writer.line()
        line = f"leakguard: {text}"
        self._writer.write(
            f"\r\x1b[K{line[: self._writer.fullwidth - 1]}" if self._is_live else f"{line}\n", flush=True
        )
        self._due = Real.clock() + (0.1 if self._is_live else 10)

    def clear(self) -> None:
        if self._writer is not None and self._is_live and self._due:
            self._writer.write("\r\x1b[K", flush=True)
