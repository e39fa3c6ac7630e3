"""The report as text: for the terminal, for JUnit errors and for `LeakError`."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from leakguard._drafts import Subject, as_toml, by_subject, draft
from leakguard._model import Leak, Verdict
from leakguard._report import summary
from leakguard._report.groups import Fact, Group, grouped
from leakguard._report.words import count, plain

_MOST_IN_SUMMARY = 25  # groups that are described in full
_MOST_IN_ERROR = 10
_MOST_LISTED = 100
_LABEL_WIDTH = 12
_STYLES = {"bad": "1;31", "doubtful": "33", "good": "32", "own line": "1;36"}  # ANSI
_FILE_AND_LINE = re.compile(r"(?<![^\s(])([^\s(]+\.py):\d+")
OUR_FAULT = "leakguard: internal error. This is a bug in leakguard itself, not in your code; please report it:"

Tone = Literal["plain", "bad", "doubtful", "good"]


class Line(NamedTuple):
    text: str
    tone: Tone = "plain"

    @property
    def coloured(self) -> str:
        """In its tone's colour. In a plain line, each `file:line` of the user's project stands out."""
        if self.text.startswith("::"):  # an annotation, which a CI runner parses
            return self.text
        return _FILE_AND_LINE.sub(_highlighted, self.text) if self.tone == "plain" else _styled(self.text, self.tone)


def _highlighted(match: re.Match[str]) -> str:
    is_library = "-packages/" in match[1].replace("\\", "/") or os.path.isabs(match[1])
    return match[0] if is_library else _styled(match[0], "own line")


def _styled(text: str, style: str) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"


def report(verdict: Verdict, *, verbose: bool = False, with_hangs: bool = False) -> list[Line]:
    """`with_hangs` is for a stored report. A live run has printed each wait report already."""
    lines: list[Line] = []
    for hang in summary.hangs(verdict.record) if with_hangs else ():
        lines.append(Line(plain(summary.hang_headline(hang)), "bad"))
        lines += [*(Line(f"  {plain(line)}") for line in hang.report.splitlines()), Line("")]
    if verbose or not verdict.rules.probe:
        lines += _blocks(verdict, verbose)
    if verdict.rules.probe:
        lines += map(Line, _probe_tables(verdict))
    for fault in sorted(verdict.record.faults)[:3]:
        lines += [Line(OUR_FAULT, "bad"), *(Line("  " + plain(line)) for line in fault.splitlines())]
    for text, details in summary.remarks(verdict, verbose=verbose):
        lines += [Line(f"leakguard: {plain(text)}", "doubtful"), *(Line(f"  {plain(line)}") for line in details)]
    tone: Tone = "bad" if verdict.failed else "good" if summary.is_clean(verdict) else "doubtful"
    return [*lines, Line(f"leakguard: {plain(summary.conclusion(verdict))}", tone)]


def error_text(leaks: list[Leak], sources: Mapping[str, str]) -> str:
    """The message of a test's error. Its first line stands alone in short summaries."""
    groups = grouped(leaks)
    lines = []
    for group in groups[:_MOST_IN_ERROR]:
        notes = []
        if (index := group.first.exemption) is not None:
            notes = [
                Fact("note", f"exemption {index + 1} is over its max, and the new leak may be another"),
                Fact("", "test's; leakguard's summary lists them all"),
            ]
        lines += [f"leakguard: {plain(group.title)}", *fact_lines(group.facts(sources, notes=notes))]
    return "\n".join([*lines, *_in_brief(groups[_MOST_IN_ERROR:])])


def short_errors(verdict: Verdict, *, verbose: bool) -> dict[str | None, str]:
    """By node id, a one-line error for each test whose leaks `report` describes in full."""
    groups = grouped(verdict.offending)
    undescribed = {leak.test for group in groups[_described(groups, verbose) :] for leak in group.leaks}
    by_test: dict[str | None, list[Leak]] = {}
    for leak in verdict.offending:
        if leak.errored and leak.test not in undescribed:
            by_test.setdefault(leak.test, []).append(leak)
    texts = {}
    for test, leaks in by_test.items():
        first, *others = grouped(leaks)
        more = f", and {len(leaks) - len(first.leaks):,} more" if others else ""
        texts[test] = f"leakguard: {plain(first.title)}{more} (see below)"
    return texts


def fact_lines(facts: Iterable[Fact]) -> Iterator[str]:
    facts = list(facts)
    width = max([_LABEL_WIDTH, *(len(fact.label) + 2 for fact in facts if len(fact.label) >= _LABEL_WIDTH)])
    for label, text, source in facts:
        yield f"  {label.ljust(width)}{plain(text)}"
        if source:
            yield f"  {' ' * width}  {plain(source[:200])}"


def _described(groups: list[Group], verbose: bool) -> int:
    """How many of the groups the summary describes in full."""
    return len(groups) if verbose or len(groups) <= _MOST_IN_SUMMARY else _MOST_IN_ERROR


def _in_brief(groups: list[Group]) -> Iterator[str]:
    """Two lines for each group. Where there are more than anyone would read, only for the first few."""
    most = len(groups) if len(groups) <= _MOST_LISTED else _MOST_IN_ERROR
    for group in groups[:most]:
        yield from (plain(group.title), f"  {plain(group.brief)}")
    if rest := groups[most:]:
        yield f"and {count(sum(len(group.leaks) for group in rest), 'more leak')} in {count(len(rest), 'group')}"


def _blocks(verdict: Verdict, verbose: bool) -> Iterator[Line]:
    record, groups = verdict.record, grouped(verdict.offending)
    shown = _described(groups, verbose)
    unoffered = by_subject(record.leaks) if verbose else {}
    for group in groups[:shown]:
        indent = "    " * min(group.depth, 3)
        yield Line(indent + plain(group.title), "bad" if verdict.enforced else "doubtful")
        notes = summary.exemption_facts(verdict, group)
        lines = list(fact_lines(group.facts(record.sources, "verbose" if verbose else "short", notes)))
        # One entry may match several groups. It is offered once, since a second copy would never be reached.
        if leaks := unoffered.pop(Subject.of(group.first), None):
            lines.append(f"  to excuse it for now, add to {plain(record.exemptions_file or 'exemptions.toml')}:")
            lines += [f"    {pair}" for pair in ["[[exemption]]", *as_toml(draft(leaks, record))]]
        yield from (Line(indent + line) for line in lines)
        if verbose or group is groups[shown - 1]:
            yield Line("")
    if rest := groups[shown:]:
        yield from map(Line, _in_brief(rest))
        yield Line("-v and the JSON report describe every one")


def _probe_tables(verdict: Verdict) -> Iterator[str]:
    if rows := summary.leak_table(verdict):
        table: list[tuple[str, ...]] = [("leaked", "kind", "line", "function, and the tests' packages")]
        for row in rows:
            packages = [f"  {package}" for package in row.packages if row.packages != ["."]]
            columns = [f"{row.leaked:>6}"], [row.kind], row.lines, [row.function, *packages]
            table += itertools.zip_longest(*(map(plain, column) for column in columns), fillvalue="")
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield from ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        yield ""
    for standing in verdict.standings:
        yield plain(f"exemption {standing.number}: {summary.status_of(standing)}: {standing.entry.title}")
