"""The sentences and tables of a verdict that the text and Markdown reports share."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from leakguard._model import KINDS, PRESETS, TRIAL_KINDS, Hang, Leak, Record, Standing, Verdict
from leakguard._report.groups import Fact, Group, blame_of, file_and_line, grouped
from leakguard._report.words import count, listing

_MOST_RAISED = 5
_FEW = 3
_ENDINGS = {"deadlock": "deadlocked", "timeout": "timed out", "signal": "interrupted"}


def conclusion(verdict: Verdict) -> str:
    """The last line. It says "no leaks" only of a run that was watched to its end and that passes."""
    record = verdict.record
    offending = len(verdict.offending)
    exempt = len(record.leaks) - offending
    troubles = [*_strict_failures(verdict), *_caveats(record)]
    if offending:
        found = count(offending, "leak") + (f", and {exempt:,} exempt" if exempt else "")
        if verdict.rules.probe:
            found += " (a probe applies no exemption and fails nothing)"
        elif verdict.rules.warn:
            found += " (warn mode fails nothing)"
        return "; ".join([found, *troubles])
    if any(_caveats(record)):
        troubles.append(f"the rest had only {exempt:,} exempt" if exempt else "nothing was found in the rest")
    if troubles:
        return "; ".join(troubles)
    found = f"no new leaks, {exempt:,} exempt" if exempt else "no leaks"
    return f"{found} ({limits})" if (limits := "; ".join(_limits(record))) else found


def is_clean(verdict: Verdict) -> bool:
    return not (verdict.offending or any(_caveats(verdict.record)))


def _strict_failures(verdict: Verdict) -> Iterator[str]:
    if verdict.rules.strict and verdict.enforced:
        statuses = collections.Counter(standing.status for standing in verdict.outdated)
        if stale := statuses["stale"]:
            yield f"failed for {count(stale, 'stale exemption')}: run --leakguard-prune"
        if expired := statuses["expired"]:
            yield f"failed for {count(expired, 'expired exemption')}: renew or delete"


def _caveats(record: Record) -> Iterator[str]:
    """Why the run may have missed leaks of the kinds that were on."""
    causes = collections.Counter[str](cause for cause, _ in {(hang.cause, hang.test) for hang in hangs(record)})
    yield from (f"{count(causes[cause], 'test')} {ending}" for cause, ending in _ENDINGS.items() if cause in causes)
    for label, gaps in (("incomplete", record.gaps), ("not watched", sorted(record.unwatched))):
        if gaps:
            yield f"{label}: {', and '.join(gaps)}"


def _limits(record: Record) -> Iterator[str]:
    """What a clean run did not check. Kinds that neither `all` nor a flag of their own turns on are left out."""
    if untried := {test for tests in record.untried.values() for test in tests}:
        yield f"{count(len(untried), 'test')} not tried"
    if off := [kind for kind in KINDS if kind not in record.kinds and kind in (*PRESETS["all"], *TRIAL_KINDS)]:
        yield f"off: {', '.join(off)}"


def hangs(record: Record) -> list[Hang]:
    """Those that ended a test. A test that was merely slow is only in the JSON report."""
    return [hang for hang in record.hangs if hang.cause != "slow"]


def hang_headline(hang: Hang) -> str:
    return f"{hang.test or 'the run'} {_ENDINGS[hang.cause]}"


class Remark(NamedTuple):
    """One line of the summary, and the lines that stand under it."""

    text: str
    details: Sequence[str] = ()


def remarks(verdict: Verdict, *, verbose: bool = False) -> Iterator[Remark]:
    record = verdict.record
    if not verdict.rules.probe:
        yield from _on_entries(verdict)
    if verdict.rules.strict and verdict.enforced and not record.is_whole:
        yield Remark("strict: a run fails unless all of it was watched")
    if kept := [leak.function for leak in record.leaks if leak.exempt and leak.exemption is None and not leak.allowed]:
        listed = _counted(kept) if verbose else []
        yield Remark(f"{len(kept):,} exempt as libraries' own threads{':' if verbose else ' (-v lists them)'}", listed)
    if record.swept:
        where = listing(_first_few(sorted(record.swept, key=lambda site: -record.swept[site])))
        tasks = count(sum(record.swept.values()), "task")
        yield Remark(f"only the sweep at {where} ended {tasks}; see --leakguard-sweeps=judge")
    yield from map(Remark, _raised_in_the_grace(record))
    if record.abandoned:
        yield Remark("abandoned, since they would not end:", sorted(record.abandoned))
    if verbose and record.stragglers and record.passing:
        names = sorted({f"{each.kind} {each.function}" for each in record.passing})
        yield Remark("these outlived a test, and then ended by themselves:", names)
    yield from _on_trials(record, verbose)
    if verdict.offending and not verbose:
        ran_tests = record.exemptions_file is not None  # `leakguard run` has no baseline
        verb = "run" if verdict.rules.probe else "add"  # the two flags exclude one another
        how = f"{verb} --leakguard-baseline" if ran_tests else "-v gives the entries"
        yield Remark(f"to excuse these for now, {how}")


def _on_trials(record: Record, verbose: bool) -> Iterator[Remark]:
    if kinds := [kind for kind in KINDS if kind in record.trials or (kind in TRIAL_KINDS and kind in record.kinds)]:
        yield Remark("ran " + listing(count(record.trials.get(kind, 0), f"{kind} trial") for kind in kinds))
    for reason, tests in record.untried.items():
        yield Remark(f"{count(len(tests), 'test')} not tried: {reason}", tests if verbose else _first_few(tests))


def _first_few(texts: Sequence[str]) -> list[str]:
    return [*texts[:_FEW], *([f"{len(texts) - _FEW:,} more"] if texts[_FEW:] else [])]


def _on_entries(verdict: Verdict) -> Iterator[Remark]:
    blames = collections.defaultdict(list)
    if any(standing.status == "over" for standing in verdict.standings):
        for leak in verdict.record.leaks:
            blames[leak.exemption].append(blame_of(leak))
    for standing in verdict.standings:
        if standing.status in ("expired", "over", "stale"):
            details = list(_overflow(standing, blames[standing.number - 1])) if standing.status == "over" else []
            yield Remark(f"exemption {standing.number} is {status_of(standing)}: {standing.entry.title}", details)


def _overflow(standing: Standing, blames: list[str]) -> Iterator[str]:
    if standing.peak <= (standing.entry.max or 0):
        yield f"no worker or shard had more than {standing.peak:,}"
        yield "if it is started once in each, add per_process = true to the entry"
    yield "these count against it, and any of them may be the new one:"
    yield from (f"  {line}" for line in _counted(blames))


def _counted(texts: list[str]) -> list[str]:
    return [text + (f" ({times:,} times)" if times > 1 else "") for text, times in collections.Counter(texts).items()]


def _raised_in_the_grace(record: Record) -> Iterator[str]:
    raised = sorted(record.raised, key=str)
    for function, test, error in raised[:_MOST_RAISED]:
        yield f"no leak, but {function}{f' from {test}' if test else ''} raised during the grace: {error}"
    if raised[_MOST_RAISED:]:
        yield f"and {len(raised) - _MOST_RAISED:,} more raised during the grace"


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


class TableRow(NamedTuple):
    function: str
    kind: str
    leaked: int
    lines: list[str]
    packages: list[str]


def leak_table(verdict: Verdict) -> list[TableRow]:
    """A row for each function and kind, the commonest first."""
    members: dict[tuple[str, str], list[Leak]] = {}
    for leak in verdict.offending:
        members.setdefault((leak.function, leak.kind), []).append(leak)
    rows = []
    for (function, kind), leaks in members.items():
        lines = dict.fromkeys(file_and_line(site) for group in grouped(leaks) if (site := group.site))
        packages = sorted({leak.package or "(no test)" for leak in leaks})
        rows.append(TableRow(function, kind, len(leaks), _first_few(list(lines)), packages))
    return sorted(rows, key=lambda row: (-row.leaked, row.function, row.kind))


def exemption_facts(verdict: Verdict, group: Group) -> list[Fact]:
    """Why the entries that match the group, or nearly match it, do not excuse it."""
    indexes = sorted({leak.exemption for leak in group.leaks if leak.exemption is not None})
    facts = [Fact("note", f"exemption {index + 1} is {status_of(verdict.standings[index])}") for index in indexes]
    if hint := verdict.near_misses.get(group.first.function):
        facts += [Fact("" if number else "note", line) for number, line in enumerate(hint.split("\n"))]
    return facts
