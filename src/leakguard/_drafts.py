"""The exemption that would excuse a leak: what reports offer to paste, and what a baseline writes."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from leakguard._model import Entry, Frame, Leak, Passing

_SURROGATES = re.compile("[\ud800-\udfff]+")  # TOML cannot hold them


class Subject(NamedTuple):
    """What one drafted entry is about. It holds no line number, so it survives edits."""

    function: str
    kind: str
    created_by: str | None

    @classmethod
    def of(cls, leak: Leak) -> "Subject":
        # `asyncio.sleep` or an idle pool worker could be anyone's, so the entry names the creator too.
        return cls(leak.function, leak.kind, leak._creator if leak.generic else None)

    def covers(self, passing: Passing) -> bool:
        same = (passing.function, passing.kind) == (self.function, self.kind)
        return same and self.created_by in (None, passing.created_by)


def draft(leaks: list[Leak], passing: Iterable[Passing]) -> Entry:
    """An entry for leaks that share a subject."""
    subject = Subject.of(leaks[0])
    matchers = {key: _SURROGATES.sub("*", value) for key, value in subject._asdict().items() if value is not None}
    sites = sorted({_describe(site) for site in {leak.created_by for leak in leaks} if site})
    reason = "Started outside the project's code."
    if sites:
        reason = f"Started by {', '.join(sites[:2])}{' and others' if sites[2:] else ''}."
    if any(map(subject.covers, passing)):
        reason += " No max: some instances ended by themselves, so the count depends on the machine's speed."
        return Entry(matchers=matchers, reason=reason)
    return Entry(matchers=matchers, reason=reason, max=len(leaks))


def _describe(site: Frame) -> str:
    """The file is committed, so it names no path that only this machine has."""
    is_projects = site._short_file == site.file and not os.path.isabs(site.file)
    return f"{site.function} ({site.file})" if is_projects else site.function


def by_subject(leaks: Iterable[Leak]) -> dict[Subject, list[Leak]]:
    """The leaks that no entry matches, by subject, narrower subjects of a function first."""
    subjects: dict[Subject, list[Leak]] = {}
    for leak in leaks:
        if leak.exemption is None and not leak.allowed:
            subjects.setdefault(Subject.of(leak), []).append(leak)
    order = sorted(subjects, key=lambda each: (each.function, each.kind, each.created_by is None, each.created_by))
    return {subject: subjects[subject] for subject in order}


def as_toml(entry: Entry) -> list[str]:
    """A drafted entry's `key = value` lines."""
    lines = [f"{key} = {_quote(str(value))}" for key, value in entry.matchers.items()]
    if entry.max is not None:
        lines.append(f"max = {entry.max}")
    return [*lines, f"reason = {_quote(entry.reason)}"]


def _quote(text: str) -> str:
    """A TOML string that is also safe to print: no control character, and no CI command."""
    text = _SURROGATES.sub("?", text).replace("\\", "\\\\").replace('"', '\\"').replace("##[", "#\\u0023[")
    escaped = (char if char.isprintable() else f"\\U{ord(char):08X}" for char in text)
    return f'"{"".join(escaped)}"'
