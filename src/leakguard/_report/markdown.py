"""The report as Markdown, for a CI job's summary."""

import re
import string
from collections.abc import Iterator

from leakguard._model import Verdict
from leakguard._report import summary
from leakguard._report.groups import Fact, Group, grouped
from leakguard._report.terminal import OUR_FAULT
from leakguard._report.words import count, plain

SIZE_LIMIT = 1024**2  # GitHub drops a job summary that is any larger
_SPARE = 32 * 1024  # for the heading, and for what the step appends later
_MOST_ROWS = 100
_MOST_GROUPS = 30
_ENTITIES = {ord(char): f"&#{ord(char)};" for char in string.punctuation if char not in "(),./;-='\""}
_ENTITIES |= {ord("<"): "&lt;", ord(">"): "&gt;", ord("&"): "&amp;"}


def report(verdict: Verdict, used: int = 0) -> str:
    """Cut to fit a job summary of `used` bytes. A file already past the limit is not one, so it counts as empty."""
    pieces = [f"## leakguard: {_escaped(summary.conclusion(verdict))}\n"]
    room = SIZE_LIMIT - _SPARE - (used if used <= SIZE_LIMIT else 0)
    for piece in _pieces(verdict):
        room -= len(piece.encode()) + 1
        if room < 0:
            pieces.append("\nThe rest would not fit in a job summary. The JSON report has all of it.")
            break
        pieces.append(piece)
    return "\n".join(pieces) + "\n"


def _code(text: str) -> str:
    """Users' text as code. A code span is easier to read raw, but cannot hold everything inside a table."""
    text = plain(text)
    if text.strip() and not re.search(r"[`|<>]|\\$", text):
        return f"`{text}`"
    return f"<code>{text.translate(_ENTITIES)}</code>"


def _escaped(text: str) -> str:
    """For our own sentences, which may still hold text from a stored report."""
    return re.sub(r"[\\`*_<>\[\]&]", r"\\\g<0>", plain(text[:1000]))


def _pieces(verdict: Verdict) -> Iterator[str]:
    """The report can stop after any of these and still be well formed."""
    if verdict.record.faults:
        yield from (OUR_FAULT, "", _code(min(verdict.record.faults)), "")
    for hang in summary.hangs(verdict.record)[:_MOST_GROUPS]:
        yield from (f"### {_code(summary.hang_headline(hang))}", "")
        # An indented code block, since no text inside one can end it.
        yield from (f"    {plain(line)}" for line in hang.report.splitlines()[:_MOST_ROWS])
        yield ""
    if rows := summary.leak_table(verdict):
        yield "| function | kind | leaked | line | packages |\n|---|---|--:|---|---|"
        for row in rows[:_MOST_ROWS]:
            lines, packages = (", ".join(map(_code, texts[:10])) for texts in (row.lines, row.packages))
            yield f"| {_code(row.function)} | {_code(row.kind)} | {row.leaked} | {lines} | {packages} |"
        yield ""
    groups = grouped(verdict.offending)
    for group in groups[:_MOST_GROUPS]:
        yield from (f"{'####' if group.depth else '###'} {_headline(group)}", "")
        yield from map(_bullet, group.facts(verdict.record.sources, notes=summary.exemption_facts(verdict, group)))
        yield ""
    if rest := groups[_MOST_GROUPS:]:
        yield from (f"### {count(len(rest), 'more group')}", "")
        yield from (f"- {_headline(group)} {_code(group.brief)}" for group in rest)
        yield ""
    if verdict.standings:
        yield "| exemption | status | matched | max | for |\n|--:|---|--:|--:|---|"
        for number, entry_, matched, status, *_ in verdict.standings[: _MOST_ROWS * 10]:
            most = "" if entry_.max is None else f"{entry_.max}{' per process' if entry_.per_process else ''}"
            yield f"| {number} | {status} | {matched} | {most} | {_code(entry_.title)} |"
        yield ""
    for text, details in summary.remarks(verdict):
        yield f"- {_code(text)}"
        yield from (f"  - {_code(line.strip())}" for line in details)


def _headline(group: Group) -> str:
    return f"{_escaped(group.headline)}: {_code(group.first.function)}"


def _bullet(fact: Fact) -> str:
    line = f"- {fact.label} {_code(fact.text)}" if fact.label else f"  - {_code(fact.text)}"
    return f"{line}: {_code(fact.source[:200])}" if fact.source else line
