"""Makes a failed verdict show in pytest's own outputs: its errors, JUnit XML and its last line."""

import copy
import itertools
from collections.abc import Iterator

import pytest

from leakguard._frontends.pytest import hooks
from leakguard._model import Leak, Verdict
from leakguard._report import summary, terminal
from leakguard._report.groups import blame_of
from leakguard._report.words import plain


def show_failure(config: pytest.Config, verdict: Verdict) -> None:
    offending = verdict.offending if verdict.enforced else []
    late = [leak for leak in offending if not leak.errored]
    others = list(_other_errors(verdict))
    if hooks.junit_is_green(config):  # a plugin dropped the tests' errors, so add every leak
        unshown = offending
    else:
        # A failed test gets no second error. One that xfailed, or passed on a rerun, shows no failure, so it does.
        files = verdict.record.files.values()
        failed = {test for file in files for test, outcome in file.tests.items() if outcome == "failed"}
        unshown = [leak for leak in late if not (leak.after_failure and leak.test in failed)]
    hooks.add_to_junit(config, itertools.chain(_leak_errors(unshown, verdict), others))
    for word, number in (("leaked", len(late)), ("leakguard failed", len(others))):
        hooks.add_to_last_line(config, word, [_error(word, "leakguard: see its summary")] * number)
    _shorten_errors(config, verdict)


def _shorten_errors(config: pytest.Config, verdict: Verdict) -> None:
    """Cut an error to one line in the terminal if our summary describes it. Other plugins keep the whole text."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    errors = getattr(reporter, "stats", {}).get("error", [])
    texts = terminal.short_errors(verdict, verbose=config.getoption("verbose", 0) > 0) if errors else {}
    for index, error in enumerate(errors):
        is_ours = (
            error.when == "teardown" and isinstance(error.longrepr, str) and error.longrepr.startswith("leakguard:")
        )
        if is_ours and error.nodeid in texts:
            errors[index] = copy.copy(error)
            errors[index].longrepr = texts[error.nodeid]


def _leak_errors(leaks: list[Leak], verdict: Verdict) -> Iterator[pytest.TestReport]:
    cases: dict[str, list[Leak]] = {}
    for leak in leaks:
        what = "leaked by" if leak._info.next_step is None else f"({leak._info.headline.format(leak._info.noun)}) in"
        cases.setdefault(f"{leak.function} {what} {blame_of(leak)}", []).append(leak)
    for name, members in cases.items():
        yield _error(name, terminal.error_text(members, verdict.record.sources))


def _other_errors(verdict: Verdict) -> Iterator[pytest.TestReport]:
    if verdict.enforced and verdict.rules.strict:
        for standing in verdict.outdated:
            text = f"leakguard: exemption {standing.number} is {summary.status_of(standing)}: {standing.entry.title}"
            yield _error(f"exemption {standing.number}", plain(text))
        if not verdict.record.is_whole and not verdict.record.faults:
            yield _error("incomplete", plain(f"leakguard: {summary.conclusion(verdict)}"))
    if faults := verdict.record.faults:
        yield _error("internal error", "\n".join([terminal.OUR_FAULT, *sorted(faults)]))


def _error(name: str, text: str) -> pytest.TestReport:
    # JUnit splits a node id at each `::` before the first bracket, and the name holds the blamed test's id.
    node = f"leakguard::leakguard[{plain(name)}]"
    return pytest.TestReport(node, ("leakguard", None, plain(name)), {}, "failed", text, "teardown")
