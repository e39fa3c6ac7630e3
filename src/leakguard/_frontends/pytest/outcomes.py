"""Makes a failed verdict show in pytest's own outputs: JUnit XML and the last line.

pytest has no public way to do either after the last test, so all our use of its internals for that is here.
"""

from collections.abc import Iterator
from typing import Any

import pytest

from leakguard._model import Leak, Verdict
from leakguard._report import summary, terminal
from leakguard._report.groups import blame_of
from leakguard._report.words import plain


def show_failure(config: pytest.Config, verdict: Verdict) -> None:
    late = [leak for leak in verdict.offending if not leak.errored] if verdict.enforced else []
    others = list(_other_errors(verdict))
    for junit in config.pluginmanager.get_plugins():
        if type(junit).__name__ == "LogXML":
            _add_cases(junit, [*_leak_errors(late, verdict), *others])
    reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
    if hasattr(reporter, "_add_stats"):
        for word, number in (("leaked", len(late)), ("leakguard failed", len(others))):
            if number:
                reporter._add_stats(word, [_error(word, "leakguard: see its summary")] * number)
        reporter._set_main_color()


def _add_cases(junit: Any, errors: list[pytest.TestReport]) -> None:
    for error in errors:
        junit.pytest_runtest_logreport(error)
    if errors:
        junit.pytest_sessionfinish()  # it has written its file once already


def _leak_errors(late: list[Leak], verdict: Verdict) -> Iterator[pytest.TestReport]:
    cases: dict[str, list[Leak]] = {}
    for leak in late:
        if not leak.after_failure:
            cases.setdefault(f"{leak.function} leaked by {blame_of(leak)}", []).append(leak)
    for name, leaks in cases.items():
        yield _error(name, terminal.error_text(leaks, verdict.record.sources))


def _other_errors(verdict: Verdict) -> Iterator[pytest.TestReport]:
    if verdict.enforced and verdict.rules.strict:
        for standing in verdict.outdated:
            text = f"leakguard: exemption {standing.number} is {summary.status_of(standing)}: {standing.entry.title}"
            yield _error(f"exemption {standing.number}", plain(text))
    if faults := verdict.record.faults:
        yield _error("internal error", "\n".join([terminal.OUR_FAULT, *sorted(faults)]))


def _error(name: str, text: str) -> pytest.TestReport:
    # JUnit splits a node id at each `::` before the first bracket, and the name holds the blamed test's id.
    node = f"leakguard::leakguard[{plain(name)}]"
    return pytest.TestReport(node, ("leakguard", None, plain(name)), {}, "failed", text, "teardown")
