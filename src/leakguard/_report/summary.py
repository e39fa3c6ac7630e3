"""What a verdict comes to, apart from its groups: the sentences and tables that text and Markdown share."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from leakguard._drafts import Subject, as_toml, by_subject, draft
from leakguard._model import Record, Standing, Verdict
from leakguard._report.groups import Fact, Group, blame_of
from leakguard._report.words import count, listing, watched

_MOST_RAISED = 5


def conclusion(verdict: Verdict) -> str:
    record = verdict.record
    offending = len(verdict.offending)
    exempt = len(record.leaks) - offending
    caveats = [
        f"{label}: {', and '.join(causes)}"
        for label, causes in (("incomplete", record.gaps), ("not watched", sorted(record.unwatched)))
        if causes
    ]
    found = count(offending, "leak") + (f", and {exempt:,} exempt" if exempt else "")
    if not offending:
        if caveats:
            return "; ".join([*caveats, f"the rest had {found}"])
        found = f"no new leaks, {exempt:,} exempt" if exempt else "no leaks"
        return f"{found} (watched {watched(record.kinds)})"
    if verdict.rules.probe:
        found += " (a probe applies no exemption and fails nothing)"
    elif verdict.rules.warn:
        found += " (warn mode fails nothing)"
    return "; ".join([found, *caveats])


class Note(NamedTuple):
    """One line of the summary, and the lines that stand under it."""

    text: str
    details: Sequence[str] = ()


def notes(verdict: Verdict, *, verbose: bool = False) -> Iterator[Note]:
    record = verdict.record
    if not verdict.rules.probe:
        yield from _on_entries(verdict)
    if verdict.rules.strict and verdict.enforced:
        if verdict.outdated:
            yield Note("strict: stale and expired exemptions fail the run; pruning deletes the stale ones")
        if not record.is_whole:
            yield Note("strict: a run fails unless all of it was watched")
    if kept := [leak.function for leak in record.leaks if leak.exempt and leak.exemption is None and not leak.allowed]:
        listed = _counted(kept) if verbose else []
        yield Note(f"{len(kept):,} exempt as libraries' own threads{':' if verbose else ' (-v lists them)'}", listed)
    if record.swept:
        sites = sorted(record.swept, key=lambda site: -record.swept[site])
        where = listing([*sites[:3], *([f"{len(sites) - 3:,} more"] if sites[3:] else [])])
        tasks = count(sum(record.swept.values()), "task")
        yield Note(f"only the sweep at {where} ended {tasks}; see --leakguard-sweeps=judge")
    yield from map(Note, _near_leaks(record))


def _on_entries(verdict: Verdict) -> Iterator[Note]:
    blames = collections.defaultdict(list)
    if any(standing.status == "over" for standing in verdict.standings):
        for leak in verdict.record.leaks:
            blames[leak.exemption].append(blame_of(leak))
    for standing in verdict.standings:
        if standing.status in ("expired", "over", "stale"):
            details = list(_overflow(standing, blames[standing.number - 1])) if standing.status == "over" else []
            yield Note(f"exemption {standing.number} is {status_of(standing)}: {standing.entry.title}", details)


def _overflow(standing: Standing, blames: list[str]) -> Iterator[str]:
    if standing.peak <= (standing.entry.max or 0):
        yield f"no worker or shard had more than {standing.peak:,}"
        yield "if it is started once in each, add per_process = true to the entry"
    yield "these count against it, and any of them may be the new one:"
    yield from (f"  {line}" for line in _counted(blames))


def _counted(texts: list[str]) -> list[str]:
    return [text + (f" ({times:,} times)" if times > 1 else "") for text, times in collections.Counter(texts).items()]


def _near_leaks(record: Record) -> Iterator[str]:
    raised = sorted(record.raised, key=str)
    for function, test, error in raised[:_MOST_RAISED]:
        yield f"no leak, but {function}{f' from {test}' if test else ''} raised during the grace: {error}"
    if raised[_MOST_RAISED:]:
        yield f"and {len(raised) - _MOST_RAISED:,} more raised during the grace"
    if record.stragglers:
        yield f"{count(record.stragglers, 'straggler')} outlived a test, then ended; see --leakguard-scope=test"


def status_of(standing: Standing) -> str:
    entry = standing.entry
    matched = f"{standing.matched:,} matched"
    if entry.max is not None:
        matched += f", {standing.peak:,} in one process" if entry.per_process else ""
        matched += f", max {entry.max}"
    detail = {
        "expired": f"on {entry.expires}",
        "over": matched,
        "live": matched,
        "unjudged": standing.doubt,
    }.get(standing.status)
    return f"{standing.status} ({detail})" if detail else standing.status


def leak_table(verdict: Verdict) -> list[tuple[str, int, list[str]]]:
    """Function, leaked instances and packages, the commonest first."""
    counts = collections.Counter(leak.function for leak in verdict.offending)
    packages = collections.defaultdict(set)
    for leak in verdict.offending:
        packages[leak.function].add(leak.package or "(no test)")
    order = sorted(counts, key=lambda function: (-counts[function], function))
    return [(function, counts[function], sorted(packages[function])) for function in order]


class Remedies:
    """What the exemption file has to do with each group, and the entry that would excuse it."""

    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._unoffered = by_subject(verdict.record.leaks)

    def facts(self, group: Group) -> list[Fact]:
        verdict = self._verdict
        indexes = sorted({leak.exemption for leak in group.leaks if leak.exemption is not None})
        texts = [f"exemption {index + 1} is {status_of(verdict.standings[index])}" for index in indexes]
        facts = [Fact("note", text) for text in texts]
        if hint := verdict.near_misses.get(group.first.function):
            facts += [Fact("" if number else "note", line) for number, line in enumerate(hint.split("\n"))]
        return facts

    def entry(self, group: Group) -> list[str]:
        """Offered once for all the groups that it would match: a second copy would never be reached."""
        leaks = self._unoffered.pop(Subject.of(group.first), None)
        return ["[[exemption]]", *as_toml(draft(leaks, self._verdict.record.passing))] if leaks else []
