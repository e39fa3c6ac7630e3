"""The report as text: for the terminal, for JUnit errors and for `LeakError`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from leakguard._model import Leak, Verdict
from leakguard._report import summary
from leakguard._report.groups import Fact, Group, grouped
from leakguard._report.words import count, plain

_MOST_GROUPS = 10
_MOST_LISTED = 20
_LABEL_WIDTH = 12
OUR_FAULT = "leakguard: internal error. This is a bug in leakguard itself, not in your code; please report it:"


class Line(NamedTuple):
    text: str
    tone: Literal["plain", "bad", "doubtful", "good"] = "plain"


def report(verdict: Verdict, *, verbose: bool = False) -> list[Line]:
    lines: list[Line] = []
    if verbose or not verdict.rules.probe:
        lines += _blocks(verdict, verbose)
    if verdict.rules.probe:
        lines += map(Line, _probe_tables(verdict))
    for fault in sorted(verdict.record.faults)[:3]:
        lines += [Line(OUR_FAULT, "bad"), *(Line("  " + plain(line)) for line in fault.splitlines())]
    lines += [Line(f"leakguard: {plain(note)}", "doubtful") for note in summary.notes(verdict)]
    tone: Literal["bad", "doubtful", "good"] = "bad" if verdict.failed else "doubtful" if verdict.offending else "good"
    return [*lines, Line(f"leakguard: {summary.conclusion(verdict)}", tone)]


def error_text(leaks: list[Leak], sources: Mapping[str, str]) -> str:
    """The message of a test's error. Its first line stands alone in short summaries."""
    groups = grouped(leaks)
    lines = []
    for group in groups[:_MOST_GROUPS]:
        lines += [f"leakguard: {_headline(group)}", *fact_lines(group.facts(sources))]
    if rest := groups[_MOST_GROUPS:]:
        lines.append(f"and {count(sum(len(group.leaks) for group in rest), 'more leak')}")
    return "\n".join(lines)


def fact_lines(facts: Iterable[Fact]) -> Iterator[str]:
    for label, text, source in facts:
        yield f"  {label:<{_LABEL_WIDTH}}{plain(text)}"
        if source:
            yield f"  {'':<{_LABEL_WIDTH}}  {plain(source[:200])}"


def _headline(group: Group) -> str:
    return f"{group.headline}: {plain(group.first.function)}"


def _blocks(verdict: Verdict, verbose: bool) -> Iterator[Line]:
    groups, remedies = grouped(verdict.offending), summary.Remedies(verdict)
    shown = len(groups) if verbose else _MOST_GROUPS
    for group in groups[:shown]:
        indent = "    " * min(group.depth, 3)
        yield Line(indent + _headline(group), "bad" if verdict.enforced else "doubtful")
        facts = [*group.facts(verdict.record.sources, verbose=verbose), *remedies.facts(group)]
        lines = list(fact_lines(facts))
        if entry := remedies.entry(group):
            lines.append(
                f"  to excuse it for now, add to {plain(verdict.record.exemptions_file or 'exemptions.toml')}:"
            )
            lines += [f"    {line}" for line in entry]
        yield from (Line(indent + line) for line in lines)
        yield Line("")
    if rest := groups[shown:]:
        yield from (Line(_headline(group)) for group in rest[:_MOST_LISTED])
        more = f"and {count(len(rest) - _MOST_LISTED, 'more group')}; " if rest[_MOST_LISTED:] else ""
        yield Line(f"{more}-v and the JSON report describe every one")


def _probe_tables(verdict: Verdict) -> Iterator[str]:
    if rows := [(plain(function), number, packages) for function, number, packages in summary.leak_table(verdict)]:
        width = max(len("function"), *(len(function) for function, _, _ in rows))
        yield f"{'function':<{width}}  leaked  packages"
        for function, number, (first, *others) in rows:
            yield f"{function:<{width}}  {number:>6}  {plain(first)}"
            yield from (f"{'':<{width}}  {'':>6}  {plain(package)}" for package in others)
        yield ""
    for standing in verdict.standings:
        yield plain(f"exemption {standing.number}: {summary.status_of(standing)}: {standing.entry.title}")
