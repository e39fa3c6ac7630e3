"""Parses and validates the exemption file."""

import datetime
import difflib
import os
import posixpath
import re
import tomllib
from collections.abc import Collection
from typing import Any

from leakguard._exempt.document import BACKSLASH, Document
from leakguard._model import KINDS, Entry, InputError
from leakguard._patterns import fits

VERSION = 1
NAMING_MATCHERS = ("function", "top_function", "any_function", "created_by", "origin", "name")
_KINDS = (*KINDS, "object")  # only the monitor reports the last
_TEXTS = (*NAMING_MATCHERS, "kind", "reason")
_KEYS = (*_TEXTS, "daemon", "issue", "max", "paths", "expires", "keep", "per_process", "repeated")
_MOST_KEY_PARTS = 100
_STRING_OR_COMMENT = re.compile(
    r"""
    \"\"\" (?: [^"\\] | \\. | "(?!"") )*+ "{0,5}
    | ''' (?: [^'] | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n] | \\. )*+ "?
    | ' [^'\n]*+ '?
    | \# [^\n]*
    """,
    re.VERBOSE | re.DOTALL,
)


def parse(document: Document, folder: str = ".") -> list[Entry]:
    """The document's entries. `folder` is where it lies, relative to the project's root."""
    _check_key_lengths(document)
    try:
        data = tomllib.loads(document.text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{document.path}: not valid TOML: {error}{_line_of(error, document)}") from None
    where = str(document.path)
    try:
        version = data.get("version", VERSION)
        if type(version) is not int:
            raise InputError(f"'version' must be a number with no quotes, not {version!r}")
        if version != VERSION:
            raise InputError(f"unknown version {version!r}; this leakguard reads version = {VERSION}")
        _check_keys(data, ("version", "exemption"))
        tables = data.get("exemption", [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError("each entry must begin with [[exemption]], in double brackets")
        entries = []
        for number, table in enumerate(tables, 1):
            label = next((f" ({key} = {table[key]!r})" for key in NAMING_MATCHERS if key in table), "")
            where = f"{document.path}: exemption {number}{label}"
            entries.append(_entry(table, document, folder))
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return entries


def _check_key_lengths(document: Document) -> None:
    """tomllib needs time and memory in proportion to the square of a dotted key's parts."""
    bare = _STRING_OR_COMMENT.sub(lambda skipped: "\n" * skipped[0].count("\n"), document.text)
    for key in re.finditer(r"[^=,\[\]{}\n]+", bare):
        if key[0].count(".") >= _MOST_KEY_PARTS:
            line = bare.count("\n", 0, key.start()) + 1
            raise InputError(f"{document.path}: line {line} has a key of more than {_MOST_KEY_PARTS} dotted parts")


def _line_of(error: Exception, document: Document) -> str:
    """The faulty line in ASCII, so that a pasted non-breaking space or curly quote is visible."""
    where = re.search(r"at line (\d+)", str(error))
    line = document.text.split("\n")[int(where[1]) - 1] if where else None
    return "" if line is None else f": {line.replace(BACKSLASH, chr(92))[:100]!a}"


def _check_keys(table: dict[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            if key in _KEYS:
                raise InputError(f"{key!r} must come after an [[exemption]] line")
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
            raise InputError(f"unknown key {key!r}; {hint}")


def _entry(table: dict[str, Any], document: Document, folder: str) -> Entry:
    _check_keys(table, _KEYS)
    for key, value in table.items():
        if key in _TEXTS and not (isinstance(value, str) and value.strip()):
            raise InputError(f"{key!r} must be a string that is not empty, not {value!r}")
        if key in ("daemon", "keep", "per_process", "repeated") and not isinstance(value, bool):
            raise InputError(f"{key!r} must be true or false, not {value!r}")
        if key == "max" and not (type(value) is int and value >= 0):
            raise InputError(f"'max' must be a whole number, 0 or more, not {value!r}")
        if key == "issue" and type(value) not in (str, int):
            raise InputError(f"'issue' must be a string, not {value!r}")
    if "reason" not in table:
        raise InputError("it needs a 'reason'")
    if not table.keys() & NAMING_MATCHERS:
        raise InputError(f"it needs at least one of {', '.join(NAMING_MATCHERS)}")
    if not any(fits(table.get("kind", "*"), kind) for kind in _KINDS):
        raise InputError(f"unknown kind {table['kind']!r}; the kinds are {', '.join(_KINDS)}")
    return Entry(
        matchers={key: table[key] for key in (*NAMING_MATCHERS, "kind", "daemon") if key in table},
        reason=table["reason"],
        issue=str(table["issue"]) if "issue" in table else None,
        max=table.get("max"),
        paths=_paths(table["paths"], document, folder) if "paths" in table else (),
        expires=_date(table["expires"]) if "expires" in table else None,
        keep=table.get("keep", False),
        per_process=table.get("per_process", False),
        repeated=table.get("repeated", False),
    )


def _paths(value: object, document: Document, folder: str) -> tuple[str, ...]:
    typed = [value] if isinstance(value, str) else value
    if not (isinstance(typed, list) and typed and all(isinstance(path, str) and path.strip() for path in typed)):
        raise InputError(f"'paths' must be a path or a list of paths, not {value!r}")
    paths = []
    for path in (piece for each in typed for piece in _pieces(each, document)):
        if "::" in path or "\0" in path:
            raise InputError(f"'paths' takes files and folders, not {path!r}; for one test, use the marker's `allow`")
        if os.path.isabs(path):
            path = os.path.relpath(path, document.path.parent)
        paths.append(posixpath.normpath(f"{folder}/{path.strip()}".replace(BACKSLASH, "/").replace("\\", "/")))
    return tuple(paths)


def _pieces(path: str, document: Document) -> list[str]:
    """Split "a.py, b.py" into two paths, unless a file of that name exists."""
    pieces = [piece.strip() for piece in path.split(",") if piece.strip()]
    return pieces if "," in path and pieces and not os.path.lexists(document.path.parent / path) else [path]


def _date(value: object) -> datetime.date:
    try:
        if isinstance(value, str):
            value = datetime.datetime.fromisoformat(value.strip())
    except ValueError:
        pass
    if not isinstance(value, datetime.date):
        raise InputError(f"'expires' must be a date such as 2027-06-30, not {value!r}")
    return datetime.date(value.year, value.month, value.day)
