"""Applies changes to the exemption file's text, and leaves every other byte as it was."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from typing import Any

import tomlkit
from tomlkit.items import AoT, Array

from leakguard._drafts import as_toml
from leakguard._exempt.changes import Changes
from leakguard._exempt.document import Document
from leakguard._exempt.entries import parse
from leakguard._model import Entry, InputError

_START, _END = "\x00", "\x01"  # no TOML file can hold them


def rewrite(document: Document, changes: Changes) -> Document:
    try:
        tree = tomlkit.parse(document.text)
    except ValueError as error:
        raise InputError(f"{document.path}: cannot be rewritten: {error}") from None
    tables: Any = tree.get("exemption")
    unedited = tree.as_string()
    for index, most in changes.new_max.items():
        tables[index]["max"] = most
    if isinstance(tables, Array):  # exemption = [{...}, {...}]
        for index in sorted(changes.delete, reverse=True):
            del tables[index]
        inline = (", ".join(as_toml(entry)).replace("\n", "") for entry in changes.add)
        tables.extend(tomlkit.value(f"{{{pairs}}}") for pairs in inline)
        text = tree.as_string()
    else:
        # tomlkit respells some headers, so only the lines that we edited are taken from it.
        versions = zip(_lines(document.text), _lines(unedited), _lines(tree.as_string()), strict=True)
        lines = [typed if before == after else after for typed, before, after in versions]
        text = "".join(_without(lines, _spans(tree, tables), changes.delete) if changes.delete else lines)
        text = _appended(text, changes.add, document.newline)
    result = dataclasses.replace(document, text=text)
    _check(document, changes, result)
    return result


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)  # `splitlines` also splits at characters that a string may hold


def _spans(tree: tomlkit.TOMLDocument, tables: AoT) -> list[range]:
    """Each entry's lines, from its header to its last value."""
    for table in tables:
        table.trivia.indent += _START
        last: Any = [item for key, item in table.value.body if key is not None][-1]
        last.trivia.trail = _END + last.trivia.trail
    lines = _lines(tree.as_string())
    starts, ends = ([number for number, line in enumerate(lines) if mark in line] for mark in (_START, _END))
    return [range(start, end + 1) for start, end in zip(starts, ends, strict=True)]


def _without(lines: list[str], spans: list[range], doomed: set[int]) -> list[str]:
    """Drop entries with their own comments: those that touch them. One that touches two belongs to the lower."""
    inside = {number for span in spans for number in span}

    def run(numbers: range, fits: Callable[[str], bool]) -> list[int]:
        return list(itertools.takewhile(lambda number: number not in inside and fits(lines[number].strip()), numbers))

    dropped: set[int] = set()
    before: list[int] = []  # the lines that stay, of the first `seen`
    seen = 0
    for index in sorted(doomed):
        span = spans[index]
        above = run(range(span.start - 1, -1, -1), lambda line: line.startswith("#"))
        below = run(range(span.stop, len(lines)), lambda line: line.startswith("#"))
        if span.stop + len(below) in inside:
            below = []
        dropped.update(above, span, below)
        # One of the two gaps around it goes too: the lower, unless nothing else would part its neighbours.
        before += (number for number in range(seen, span.start - len(above)) if number not in dropped)
        seen = span.stop
        after = run(range(span.stop + len(below), len(lines)), lambda line: not line)
        if not before or not lines[before[-1]].strip():
            dropped.update(after)
        if span.stop + len(below) + len(after) == len(lines):
            dropped.update(itertools.takewhile(lambda number: not lines[number].strip(), reversed(before)))
    return [line for number, line in enumerate(lines) if number not in dropped]


def _appended(text: str, entries: list[Entry], newline: str) -> str:
    if not entries:
        return text
    while text and not text.endswith(newline * 2):
        text += newline
    return text + newline.join(
        "\n".join(["[[exemption]]", *as_toml(each), ""]).replace("\n", newline) for each in entries
    )


def _check(old: Document, changes: Changes, new: Document) -> None:
    """Nothing is written unless it reads back as intended."""
    kept = [
        entry._replace(max=changes.new_max.get(index, entry.max))
        for index, entry in enumerate(parse(old))
        if index not in changes.delete
    ]
    found = parse(new)
    if found[: len(kept)] != kept or len(found) != len(kept) + len(changes.add):
        raise InputError(f"{old.path}: cannot be rewritten without changing other entries, so it was left alone")
