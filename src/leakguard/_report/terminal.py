"""The report as text: for the terminal, for JUnit errors and for `LeakError`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from leakguard._model import Leak, Verdict
from leakguard._report import summary
from leakguard._report.groups import Fact, Group, grouped
from leakguard._report.words import count, plain

_MOST_GROUPS = 10
_MOST_LISTED = 100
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
    for text, details in summary.notes(verdict, verbose=verbose):
        lines += [Line(f"leakguard: {plain(text)}", "doubtful"), *(Line(f"  {plain(line)}") for line in details)]
    is_clean = verdict.record.is_whole and not verdict.offending
    tone: Literal["bad", "doubtful", "good"] = "bad" if verdict.failed else "good" if is_clean else "doubtful"
    return [*lines, Line(f"leakguard: {plain(summary.conclusion(verdict))}", tone)]


def error_text(leaks: list[Leak], sources: Mapping[str, str]) -> str:
    """The message of a test's error. Its first line stands alone in short summaries."""
    groups = grouped(leaks)
    lines = []
    for group in groups[:_MOST_GROUPS]:
        notes = []
        if (index := group.first.exemption) is not None:
            notes = [
                Fact("note", f"exemption {index + 1} is over its max, and the new leak may be another"),
                Fact("", "test's; leakguard's summary lists them all"),
            ]
        lines += [f"leakguard: {_headline(group)}", *fact_lines(group.facts(sources, notes=notes))]
    return "\n".join([*lines, *_in_brief(groups[_MOST_GROUPS:])])


def fact_lines(facts: Iterable[Fact]) -> Iterator[str]:
    for label, text, source in facts:
        yield f"  {label.ljust(_LABEL_WIDTH)}{plain(text)}"
        if source:
            yield f"  {' ' * _LABEL_WIDTH}  {plain(source[:200])}"


def _headline(group: Group) -> str:
    return f"{plain(group.headline)}: {plain(group.first.function)}"


def _in_brief(groups: list[Group]) -> Iterator[str]:
    """Every group; or where there are more than anyone would read, a sample."""
    most = len(groups) if len(groups) <= _MOST_LISTED else _MOST_GROUPS
    for group in groups[:most]:
        yield from (_headline(group), f"  {plain(group.brief)}")
    if rest := groups[most:]:
        yield f"and {count(sum(len(group.leaks) for group in rest), 'more leak')} in {count(len(rest), 'group')}"


def _blocks(verdict: Verdict, verbose: bool) -> Iterator[Line]:
    groups, remedies = grouped(verdict.offending), summary.Remedies(verdict)
    shown = len(groups) if verbose else _MOST_GROUPS
    for group in groups[:shown]:
        indent = "    " * min(group.depth, 3)
        yield Line(indent + _headline(group), "bad" if verdict.enforced else "doubtful")
        facts = group.facts(verdict.record.sources, verbose=verbose, notes=remedies.facts(group))
        lines = list(fact_lines(facts))
        if entry := remedies.entry(group):
            lines.append(
                f"  to excuse it for now, add to {plain(verdict.record.exemptions_file or 'exemptions.toml')}:"
            )
            lines += [f"    {line}" for line in entry]
        yield from (Line(indent + line) for line in lines)
        yield Line("")
    if rest := groups[shown:]:
        yield from map(Line, _in_brief(rest))
        yield Line("-v and the JSON report describe every one")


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
