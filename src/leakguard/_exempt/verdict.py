"""Counts leaks against entries, and gives each entry its status."""

import dataclasses
import datetime
from collections.abc import Sequence

from leakguard._exempt.coverage import Coverage
from leakguard._exempt.matching import Matcher, is_expired
from leakguard._model import Entry, Leak, Record, Rules, Standing, Status, Verdict


class Tally:
    """Counts leaks as they come. Only a tally of the merged record has the last word on `max`."""

    def __init__(self, entries: Sequence[Entry], today: datetime.date) -> None:
        self.matched = [0] * len(entries)
        self._entries, self._matcher = entries, Matcher(entries, today)

    def count(self, leak: Leak) -> tuple[int | None, bool]:
        """The entry that it counts against, and whether it is exempt."""
        index = self._matcher.first(leak)
        if index is None:
            return None, leak.allowed
        self.matched[index] += 1
        most = self._entries[index].max
        return index, most is None or self.matched[index] <= most


def decide(record: Record, entries: Sequence[Entry], today: datetime.date, rules: Rules) -> Verdict:
    """`record` comes from `merge`, so its leaks are in collection order."""
    tally = Tally(entries, today)
    leaks = list(record.leaks)
    # Tests can run in any order. A leak that has already made its test an error must be among the overflow.
    for position in sorted(range(len(leaks)), key=lambda position: leaks[position].errored):
        leak = leaks[position]
        index, exempt = tally.count(leak)
        exempt = leak.allowed if rules.probe else exempt
        if (index, exempt) != (leak.exemption, leak.exempt):
            leaks[position] = dataclasses.replace(leak, exemption=index, exempt=exempt)
    coverage = Coverage(record)
    standings = []
    for index, (entry, matched) in enumerate(zip(entries, tally.matched, strict=True)):
        doubt = coverage.doubt(entry)
        standings.append(Standing(index + 1, entry, matched, _status(entry, matched, doubt, today), doubt))
    hints = {}
    if entries and leaks:
        from leakguard._exempt.near_misses import near_misses

        hints = near_misses(leaks, standings)
    return Verdict(record._replace(leaks=tuple(leaks)), tuple(standings), rules, hints)


def _status(entry: Entry, matched: int, doubt: str | None, today: datetime.date) -> Status:
    if is_expired(entry, today):
        return "expired"
    if matched:
        return "over" if entry.max is not None and matched > entry.max else "live"
    if entry.keep:
        return "kept"
    return "unjudged" if doubt else "stale"
