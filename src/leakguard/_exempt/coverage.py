"""Decides whether a run exercised everything that an entry covers."""

from collections.abc import Mapping

from leakguard._exempt.matching import covers, is_under
from leakguard._model import BASIC_KINDS, KINDS, TRIAL_KINDS, Entry, Record
from leakguard._patterns import fits

_GAPS = {"no": "was not collected", "part": "was only partly collected", "failed": "could not be collected"}


class Coverage:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._blind = next(iter([*record.gaps, *(f"not watched: {what}" for what in sorted(record.unwatched))]), None)
        self._any_passed = any("passed" in file.tests.values() for file in record.files.values())
        self._hung = {hang.test: "did not finish" for hang in record.hangs if hang.test and hang.cause != "slow"}
        self._untried = {test: f"was not tried: {why}" for why, tests in record.untried.items() for test in tests}
        self._gaps: dict[tuple[tuple[str, ...], bool], str | None] = {}

    def doubt(self, entry: Entry) -> str | None:
        """Why the run may have missed a leak that `entry` is for, or None if it cannot have."""
        if self._blind is not None:
            return self._blind
        pattern = entry.matchers.get("kind")
        # The file format fixes these three for an entry with no `kind`, whatever the default kinds are.
        kinds = BASIC_KINDS if pattern is None else [kind for kind in KINDS if fits(str(pattern), kind)]
        if not kinds:
            return "only the monitor watches its kind"
        for kind in kinds:
            if kind not in self._record.kinds:
                return f"the kind '{kind}' was not watched"
            if kind in TRIAL_KINDS and not self._record.trials.get(kind):
                return f"no {kind} trial ran"
        if entry.repeated and not self._record.repeated:
            return "it needs --leakguard-cancel=repeated"
        needs_trials = any(kind in TRIAL_KINDS for kind in kinds)
        if (key := (entry.paths, needs_trials)) not in self._gaps:
            self._gaps[key] = self._gap(entry, self._untried | self._hung if needs_trials else self._hung)
        return self._gaps[key]

    def _gap(self, entry: Entry, unfinished: Mapping[str, str]) -> str | None:
        """`unfinished` says, by node id, what kept a test that ran from being checked in full."""
        record = self._record
        for path in entry.paths:
            if path not in record.searched and not any(is_under(path, root) for root in record.searched):
                return f"the run did not look in {path}"
        if entry.paths:
            files = {name: file for name, file in record.files.items() if covers(entry, name)}
        else:
            files = {
                name: file for name, file in record.files.items() if name in record.suite or file.collected != "no"
            }
        for name, file in files.items():
            if file.collected in _GAPS:
                return f"{name} {_GAPS[file.collected]}"
            for test, outcome in file.tests.items():
                if outcome in ("unreached", "failed"):
                    return f"{test} {'failed' if outcome == 'failed' else 'did not run'}"
        for test, why in unfinished.items():
            if covers(entry, test.partition("::")[0]):
                return f"{test} {why}"
        if any("passed" in file.tests.values() for file in files.values()):
            return None
        if any(file.tests or file.collected == "skipped" for file in files.values()):
            return "every test that it covers was skipped"
        return None if self._any_passed else "no test ran"
