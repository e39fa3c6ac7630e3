"""What a verdict comes to, apart from its groups: the sentences and tables that text and Markdown share."""

import collections
from collections.abc import Iterator

from leakguard._drafts import Subject, as_toml, by_subject, draft
from leakguard._model import Standing, Verdict
from leakguard._report.groups import Fact, Group
from leakguard._report.words import count, watched

_MOST_RAISED = 5


def conclusion(verdict: Verdict) -> str:
    record = verdict.record
    offending = len(verdict.offending)
    exempt = len(record.leaks) - offending
    if not offending:
        found = f"no new leaks, {exempt:,} exempt" if exempt else "no leaks"
        return f"{found} (watched {watched(record.kinds)})"
    found = count(offending, "leak") + (f", and {exempt:,} exempt" if exempt else "")
    if verdict.rules.probe:
        return f"{found} (a probe applies no exemption and fails nothing)"
    return found + (" (warn mode fails nothing)" if verdict.rules.warn else "")


def notes(verdict: Verdict) -> Iterator[str]:
    record = verdict.record
    if not verdict.rules.probe:
        for standing in verdict.standings:
            if standing.status in ("expired", "over", "stale"):
                yield f"exemption {standing.number} is {status_of(standing)}: {standing.entry.title}"
        if verdict.rules.strict and verdict.enforced and verdict.outdated:
            yield "strict: stale and expired exemptions fail the run; pruning deletes the stale ones"
    raised = sorted(record.raised, key=str)
    for function, test, error in raised[:_MOST_RAISED]:
        yield f"no leak, but {function}{f' from {test}' if test else ''} raised during the grace: {error}"
    if raised[_MOST_RAISED:]:
        yield f"and {len(raised) - _MOST_RAISED:,} more raised during the grace"
    if record.stragglers:
        yield f"{count(record.stragglers, 'straggler')} outlived a test, then ended; see --leakguard-scope=test"
    if record.crashed:
        yield "a worker crashed, so its leaks are unknown"


def status_of(standing: Standing) -> str:
    entry = standing.entry
    detail = {
        "expired": f"on {entry.expires}",
        "over": f"{standing.matched:,} matched, max {entry.max}",
        "live": f"{standing.matched:,} matched" + ("" if entry.max is None else f", max {entry.max}"),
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
        self._unoffered = by_subject(verdict.offending)

    def facts(self, group: Group) -> list[Fact]:
        verdict = self._verdict
        indexes = sorted({leak.exemption for leak in group.leaks if leak.exemption is not None})
        texts = [f"exemption {index + 1} is {status_of(verdict.standings[index])}" for index in indexes]
        if hint := verdict.near_misses.get(group.first.function):
            texts.append(hint)
        return [Fact("note", text) for text in texts]

    def entry(self, group: Group) -> list[str]:
        """Offered once for all the groups that it would match: a second copy would never be reached."""
        leaks = self._unoffered.pop(Subject.of(group.first), None)
        return ["[[exemption]]", *as_toml(draft(leaks, self._verdict.record.passing))] if leaks else []
