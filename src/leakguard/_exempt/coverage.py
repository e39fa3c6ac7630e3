"""Decides whether a run exercised everything that an entry covers."""

from leakguard._exempt.matching import covers, is_under
from leakguard._model import DEFAULT_KINDS, KINDS, Entry, Record
from leakguard._patterns import fits

_GAPS = {"no": "was not collected", "part": "was only partly collected", "failed": "could not be collected"}


class Coverage:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._blind = next(iter([*record.gaps, *(f"not watched: {what}" for what in sorted(record.unwatched))]), None)
        self._any_passed = any("passed" in file.tests.values() for file in record.files.values())
        self._by_paths: dict[tuple[str, ...], str | None] = {}

    def doubt(self, entry: Entry) -> str | None:
        """Why the run may have missed a leak that `entry` is for, or None if it cannot have."""
        if self._blind is not None:
            return self._blind
        pattern = entry.matchers.get("kind")
        # Without a `kind`, the entry may be for any kind that a plain run watches.
        kinds = DEFAULT_KINDS if pattern is None else [kind for kind in KINDS if fits(str(pattern), kind)]
        if off := [kind for kind in kinds if kind not in self._record.kinds]:
            return f"the kind '{off[0]}' was not watched"
        if entry.paths not in self._by_paths:
            self._by_paths[entry.paths] = self._gap(entry)
        return self._by_paths[entry.paths]

    def _gap(self, entry: Entry) -> str | None:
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
        if any("passed" in file.tests.values() for file in files.values()):
            return None
        if any(file.tests or file.collected == "skipped" for file in files.values()):
            return "every test that it covers was skipped"
        return None if self._any_passed else "no test ran"
