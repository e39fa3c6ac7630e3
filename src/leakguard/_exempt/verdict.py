"""Counts leaks against entries, and gives each entry its status."""

import collections
import datetime
from collections.abc import Sequence

from leakguard._exempt.coverage import Coverage
from leakguard._exempt.libraries import LISTED_KINDS, library_entries
from leakguard._exempt.matching import Matcher, is_expired
from leakguard._model import Entry, Leak, Record, Rules, Standing, Status, Verdict


class _Counts:
    """How many leaks have matched each entry of one list."""

    def __init__(self, entries: Sequence[Entry], today: datetime.date) -> None:
        self.entries, self._matcher = entries, Matcher(entries, today)
        self.matched = [0] * len(entries)
        self.peak = [0] * len(entries)  # in any one process
        self._by_process: dict[object, int] = collections.defaultdict(int)

    def count(self, leak: Leak, instances: int) -> tuple[int | None, bool]:
        index = self._matcher.first(leak)
        if index is None:
            return None, False
        entry, process = self.entries[index], (index, leak.shard, leak.worker)
        self.matched[index] += instances
        here = self._by_process[process] = self._by_process[process] + instances
        self.peak[index] = max(self.peak[index], here)
        return index, entry.max is None or (here if entry.per_process else self.matched[index]) <= entry.max


class Tally:
    """Counts leaks against the user's entries and the built-in list. Only a count of the merged record is final."""

    def __init__(self, entries: Sequence[Entry] = (), today: datetime.date = datetime.date.min) -> None:
        self.users = _Counts(entries, today)
        self.past_libraries: dict[str, Entry] = {}  # a function, to the built-in entry that it has overflowed
        self._libraries: _Counts | None = None

    def count(self, leak: Leak, instances: int = 1) -> tuple[int | None, bool]:
        """The user's entry that it counts against, and whether it is exempt, if only by the built-in list."""
        if leak.allowed:
            return None, True
        index, exempt = self.users.count(leak, instances) if self.users.entries else (None, False)
        if index is None and leak.kind in LISTED_KINDS:
            self._libraries = self._libraries or _Counts(library_entries(), datetime.date.min)
            listed, exempt = self._libraries.count(leak, instances)
            if listed is not None and not exempt:
                self.past_libraries[leak.function] = self._libraries.entries[listed]
        return index, exempt


def decide(record: Record, entries: Sequence[Entry], today: datetime.date, rules: Rules) -> Verdict:
    """`record` comes from `merge`, so its leaks are in collection order."""
    tally = Tally(entries, today)
    leaks = list(record.leaks)
    # Tests can run in any order. A leak that has already made its test an error must be among the overflow.
    errored = [leak.errored for leak in leaks]
    for position in sorted(range(len(leaks)), key=errored.__getitem__):
        leak = leaks[position]
        index, exempt = tally.count(leak)
        exempt = exempt and not (rules.probe and index is not None)
        if index != leak.exemption or exempt != leak.exempt:
            leaks[position] = leak._but({"exemption": index, "exempt": exempt})
    coverage = Coverage(record)
    standings = []
    for index, (entry, matched, peak) in enumerate(zip(entries, tally.users.matched, tally.users.peak, strict=True)):
        doubt = coverage.doubt(entry)
        status = _status(entry, peak if entry.per_process else matched, doubt, today)
        standings.append(Standing(index + 1, entry, matched, status, doubt, peak))
    hints = {
        function: f"the built-in list excuses {entry.max} in a process\nsomething sets the library up again and again"
        for function, entry in tally.past_libraries.items()
    }
    if entries and leaks:
        from leakguard._exempt.near_misses import hints_by_function

        hints |= hints_by_function(leaks, standings)
    return Verdict(record._replace(leaks=tuple(leaks)), tuple(standings), rules, hints)


def _status(entry: Entry, counted: int, doubt: str | None, today: datetime.date) -> Status:
    if is_expired(entry, today):
        return "expired"
    if counted:
        return "over" if entry.max is not None and counted > entry.max else "live"
    if entry.keep:
        return "kept"
    return "unjudged" if doubt else "stale"
