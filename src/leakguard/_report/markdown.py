"""The report as Markdown, for a CI job's summary."""

import re
import string
from collections.abc import Iterator

from leakguard._model import Verdict
from leakguard._report import summary
from leakguard._report.groups import Fact, grouped
from leakguard._report.terminal import OUR_FAULT
from leakguard._report.words import plain

_MOST_ROWS = 100  # a job summary has a size limit
_MOST_GROUPS = 30
_ENTITIES = {ord(char): f"&#{ord(char)};" for char in string.punctuation if char not in "(),./;-='\""}
_ENTITIES |= {ord("<"): "&lt;", ord(">"): "&gt;", ord("&"): "&amp;"}


def report(verdict: Verdict) -> str:
    return "\n".join(_lines(verdict)) + "\n"


def _code(text: str) -> str:
    """Users' text as code. A code span is easier to read raw, but cannot hold everything inside a table."""
    text = plain(text)
    if text.strip() and not re.search(r"[`|<>]|\\$", text):
        return f"`{text}`"
    return f"<code>{text.translate(_ENTITIES)}</code>"


def _lines(verdict: Verdict) -> Iterator[str]:
    yield from (f"## leakguard: {summary.conclusion(verdict)}", "")
    if verdict.record.faults:
        yield from (OUR_FAULT, "", _code(min(verdict.record.faults)), "")
    if rows := summary.leak_table(verdict):
        yield from ("| function | leaked | packages |", "|---|--:|---|")
        for function, number, packages in rows[:_MOST_ROWS]:
            yield f"| {_code(function)} | {number} | {', '.join(map(_code, packages[:10]))} |"
        yield ""
    groups, remedies = grouped(verdict.offending), summary.Remedies(verdict)
    for group in groups[:_MOST_GROUPS]:
        yield from (f"{'####' if group.depth else '###'} {group.headline}: {_code(group.first.function)}", "")
        yield from map(_bullet, [*group.facts(verdict.record.sources), *remedies.facts(group)])
        if entry := remedies.entry(group):  # each line starts with a key, so none can end the fence
            yield from ("", "To excuse it for now:", "", "```toml", *entry, "```")
        yield ""
    if groups[_MOST_GROUPS:]:
        yield from (f"The JSON report describes the other {len(groups) - _MOST_GROUPS:,} groups.", "")
    if verdict.standings:
        yield from ("| exemption | status | matched | max | for |", "|--:|---|--:|--:|---|")
        for number, entry_, matched, status, _ in verdict.standings[: _MOST_ROWS * 10]:
            most = "" if entry_.max is None else entry_.max
            yield f"| {number} | {status} | {matched} | {most} | {_code(entry_.title)} |"
        yield ""
    yield from (f"- {_code(note)}" for note in summary.notes(verdict))


def _bullet(fact: Fact) -> str:
    line = f"- {fact.label} {_code(fact.text)}" if fact.label else f"  - {_code(fact.text)}"
    return f"{line}: {_code(fact.source[:200])}" if fact.source else line
