"""Applies changes to the exemption file's text, and leaves every other byte as it was."""

import dataclasses
import re
from typing import Any

import tomlkit
from tomlkit.items import AoT, Array

from leakguard._drafts import as_toml
from leakguard._exempt.changes import Changes
from leakguard._exempt.document import Document
from leakguard._exempt.entries import parse
from leakguard._model import InputError

_CUT = "\0"  # no TOML file can hold it
_COMMENTS = re.compile(r"(?:[ \t]*#[^\n]*(?:\n|\Z))*")
_BLANKS = re.compile(r"(?:[ \t]*\r?\n)*")


def rewrite(document: Document, changes: Changes) -> Document:
    try:
        tree = tomlkit.parse(document.text)
    except ValueError as error:
        raise InputError(f"{document.path}: cannot be rewritten: {error}") from None
    tables: Any = tree.get("exemption")
    for index, most in changes.new_max.items():
        tables[index]["max"] = most
    if isinstance(tables, Array):  # exemption = [{...}, {...}]
        for index in sorted(changes.delete, reverse=True):
            del tables[index]
        tables.extend(tomlkit.value(f"{{{', '.join(as_toml(entry))}}}") for entry in changes.add)
        text = tree.as_string()
    else:
        text = _without(tree, tables, changes.delete) if changes.delete else tree.as_string()
        newline = document.newline
        for entry in changes.add:
            if text and not text.endswith("\n"):
                text += newline
            if text and not text.endswith(newline * 2):
                text += newline
            text += "".join(line + newline for line in ["[[exemption]]", *as_toml(entry)])
    result = dataclasses.replace(document, text=text)
    _check(document, changes, result)
    return result


def _without(tree: tomlkit.TOMLDocument, tables: AoT, doomed: set[int]) -> str:
    """tomlkit files the comments above an entry under the one before, so it only marks where entries lie."""
    for table in tables:
        table.trivia.indent = _CUT + table.trivia.indent
        last: Any = [item for key, item in table.value.body if key is not None][-1]
        last.trivia.trail += _CUT
    text, *pieces = tree.as_string().split(_CUT)
    gap, text = text, ""  # a gap is the comments and blank lines before an entry
    for index, (entry, next_gap) in enumerate(zip(pieces[::2], pieces[1::2], strict=True)):
        if index not in doomed:
            text, gap = text + gap + entry, next_gap
            continue
        # Its own comments are those that touch it. One that touches two entries belongs to the lower.
        lines = re.findall(r"[^\n]*\n", gap)
        while lines and lines[-1].lstrip().startswith("#"):
            lines.pop()
        gap, below = "".join(lines), _rest(_COMMENTS, next_gap)
        is_last = index == len(tables) - 1
        if not below and not is_last:
            below = next_gap
        if not (text + gap).strip() or (lines and not lines[-1].strip()):
            below = _rest(_BLANKS, below)
        if is_last and not below:
            while lines and not lines[-1].strip():
                lines.pop()
        gap = "".join(lines) + below
    return text + gap


def _rest(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub("", text, count=1)


def _check(old: Document, changes: Changes, new: Document) -> None:
    """Nothing is written unless it reads back as intended."""
    kept = [
        dataclasses.replace(entry, max=changes.new_max.get(index, entry.max))
        for index, entry in enumerate(parse(old))
        if index not in changes.delete
    ]
    found = parse(new)
    if found[: len(kept)] != kept or len(found) != len(kept) + len(changes.add):
        raise InputError(f"{old.path}: cannot be rewritten without changing other entries, so it was left alone")
