"""Works out what a baseline or a prune should change, and says so in words."""

import collections
import datetime
from typing import NamedTuple

from leakguard._drafts import by_subject, draft
from leakguard._exempt.matching import Matcher
from leakguard._model import Entry, Passing, Standing, Verdict


class Changes(NamedTuple):
    """Entries are known by their index in the file."""

    add: list[Entry]
    delete: set[int]
    new_max: dict[int, int]
    notes: list[str]

    @property
    def edits(self) -> bool:
        return bool(self.add or self.delete or self.new_max)


def baseline(verdict: Verdict, today: datetime.date) -> Changes:
    changes = Changes([], set(), {}, [])
    for standing in verdict.standings:
        if standing.status == "over":
            changes.new_max[standing.number - 1] = standing.matched
            changes.notes.append(f"raised max from {standing.entry.max} to {standing.matched}: {standing.entry.title}")
    subjects = by_subject(verdict.record.leaks)
    drafts = [draft(leaks, verdict.record.passing) for leaks in subjects.values()]
    # A `*` in a function's name is a wildcard, so one draft can take another's leaks. Count as a run will.
    matcher = Matcher(drafts, today)
    counts = collections.Counter(matcher.first(leak) for leaks in subjects.values() for leak in leaks)
    for index, entry in enumerate(drafts):
        if counts[index]:
            changes.add.append(entry if entry.max is None else entry._replace(max=counts[index]))
            limit = "no max (some ended by themselves)" if entry.max is None else f"max {counts[index]}"
            changes.notes.append(f"added, with {limit}: {entry.title}")
    return changes


def prune(verdict: Verdict) -> Changes:
    changes = Changes([], set(), {}, [])
    passing = collections.defaultdict(set)  # by entry: the sorts of leak that it excuses, if they also end unaided
    for leak in verdict.record.leaks:
        passing[leak.exemption].add(Passing(leak.kind, leak.function, leak._creator))
    for index, standing in enumerate(verdict.standings):
        entry = standing.entry
        if standing.status == "stale":
            changes.delete.add(index)
            changes.notes.append(f"deleted, stale: {entry.title}")
        elif why := _reason_to_leave(standing, bool(passing[index] & verdict.record.passing)):
            changes.notes.append(f"left, {why}: {entry.title}")
        elif entry.max is not None and standing.matched < entry.max:
            changes.new_max[index] = standing.matched
            changes.notes.append(f"lowered max from {entry.max} to {standing.matched}: {entry.title}")
    return changes


def _reason_to_leave(standing: Standing, some_ended: bool) -> str | None:
    entry = standing.entry
    if standing.status == "expired":
        return f"expired on {entry.expires} (renew it or delete it)"
    if standing.status == "over":
        return f"over its max ({standing.matched} of {entry.max})"
    if entry.keep:
        return "marked keep"
    if standing.matched and (entry.max is None or standing.matched == entry.max):
        return None
    if standing.doubt:
        return f"unjudged ({standing.doubt})"
    return "its count depends on the machine's speed (some ended by themselves)" if some_ended else None
