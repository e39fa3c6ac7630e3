"""Works out what a baseline or a prune should change, and says so in words."""

import collections
import datetime
from typing import NamedTuple

from leakguard._drafts import by_subject, draft
from leakguard._exempt import near_misses
from leakguard._exempt.matching import Matcher
from leakguard._model import TRIAL_KINDS, Entry, Leak, Passing, Standing, Verdict


class Changes(NamedTuple):
    """`delete` and `new_max` refer to entries by their index in the file."""

    add: list[Entry]
    delete: set[int]
    new_max: dict[int, int]
    notes: list[str]

    @property
    def edits(self) -> bool:
        return bool(self.add or self.delete or self.new_max)


def baseline(verdict: Verdict, today: datetime.date, *, with_paths: bool = False) -> Changes:
    changes = Changes([], set(), {}, [])
    for standing in verdict.standings:
        if standing.status == "over":
            changes.new_max[standing.number - 1] = standing.counted
            changes.notes.append(f"raised max from {standing.entry.max} to {standing.counted}: {standing.entry.title}")
    subjects = by_subject(verdict.record.leaks)
    drafts = [draft(leaks, verdict.record) for leaks in subjects.values()]
    if with_paths:
        drafts = [entry._replace(paths=_files(leaks)) for entry, leaks in zip(drafts, subjects.values(), strict=True)]
    # A draft with a `*` can match another draft's leaks, so count with the matcher that a run uses.
    matcher = Matcher(drafts, today)
    counts = collections.Counter(matcher.first(leak) for leak in verdict.record.leaks if leak.exemption is None)
    for index, entry in enumerate(drafts):
        if counts[index]:
            changes.add.append(entry if entry.max is None else entry._replace(max=counts[index]))
            limit = "no max (some ended by themselves)" if entry.max is None else f"max {counts[index]}"
            if with_paths and not entry.paths:
                limit += " and no paths (a test in any file could be blamed)"
            changes.notes.append(f"added, with {limit}: {entry.title}")
    return changes


def _files(leaks: list[Leak]) -> tuple[str, ...]:
    """Their test files, or none if another order of the tests could blame another file."""
    files = set()
    for leak in leaks:
        if leak.test is None or leak.test_file is None or leak.kind in TRIAL_KINDS:
            return ()
        if leak.shared is not None and not leak.shared.startswith(leak.test.partition("::")[0] + "::"):
            return ()
        files.add(leak.test_file)
    return tuple(sorted(files))


def prune(verdict: Verdict) -> Changes:
    changes = Changes([], set(), {}, [])
    claimed = collections.defaultdict(list)
    for leak in verdict.record.leaks:
        claimed[leak.exemption].append(leak)
    unmatched = near_misses.unmatched(claimed[None], verdict.standings)
    for index, standing in enumerate(verdict.standings):
        entry = standing.entry
        needed = _needed(entry, claimed[index])
        some_ended = any(_as_passing(leak) in verdict.record.passing for leak in claimed[index])
        if why := _reason_to_leave(standing, needed, some_ended, unmatched):
            changes.notes.append(f"left, {why}: {entry.title}")
        elif standing.status == "stale":
            changes.delete.add(index)
            changes.notes.append(f"deleted, stale: {entry.title}")
        elif entry.max is not None and needed < entry.max:
            changes.new_max[index] = needed
            changes.notes.append(f"lowered max from {entry.max} to {needed}: {entry.title}")
    return changes


def _as_passing(leak: Leak) -> Passing:
    return Passing(leak.kind, leak.function, leak._creator)


def _needed(entry: Entry, leaks: list[Leak]) -> int:
    """The lowest `max` that holds however the tests are spread, since one process may run them all."""
    if not entry.per_process:
        return len(leaks)
    peaks: dict[Passing, int] = {}
    for (key, *_), number in collections.Counter(
        (_as_passing(leak), leak.shard, leak.worker) for leak in leaks
    ).items():
        peaks[key] = max(number, peaks.get(key, 0))
    return sum(peaks.values())


def _reason_to_leave(standing: Standing, needed: int, some_ended: bool, unmatched: list[Leak]) -> str | None:
    entry = standing.entry
    if standing.status == "expired":
        return f"expired on {entry.expires} (renew it or delete it)"
    if standing.status == "over":
        return f"over its max ({standing.counted} of {entry.max})"
    if entry.keep:
        return "marked keep"
    if standing.matched and (entry.max is None or needed >= entry.max):
        return None
    if standing.doubt:
        return f"unjudged ({standing.doubt})"
    for leak in unmatched:
        if hint := near_misses.hint(standing, leak):
            return f"it may be meant for {leak.function} ({hint})"
    return "its count depends on the machine's speed (some ended by themselves)" if some_ended else None
