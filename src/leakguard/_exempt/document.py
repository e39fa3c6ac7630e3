"""The exemption file as text: read in whatever form an editor saved it, and written back in that form."""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from leakguard._files import read_at_most, replace_file
from leakguard._model import InputError

SIZE_LIMIT = 4 * 1024 * 1024
BACKSLASH = "\ue05c"
"""Stands in for a Windows separator typed into a `paths` string, where TOML would see a bad or wrong escape."""

_LIMIT = f"an exemption file may hold {SIZE_LIMIT // 1024**2} MiB at most"
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_PATHS = re.compile(r"^[ \t]*paths[ \t]*=[ \t]*(?:\[[^\]=]*\]|[^\n]*)", re.MULTILINE)
_ESCAPE = re.compile(r"\\\\|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\")


@dataclass(frozen=True)
class Document:
    path: Path
    text: str = "version = 1\n"
    mark: bytes = b""

    @classmethod
    def read(cls, path: Path) -> "Document":
        try:
            data = read_at_most(path, SIZE_LIMIT)
        except OSError as error:
            raise InputError(f"{path}: cannot read the exemption file: {error.strerror}") from None
        if data is None:
            raise InputError(f"{path}: too large: {_LIMIT}")
        mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
        try:
            text = data[len(mark) :].decode(_MARKS.get(mark, "utf-8"))
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}: line {line} is not valid UTF-8; save the file as UTF-8") from None
        if BACKSLASH in text:
            raise InputError(f"{path}: the private-use character U+{ord(BACKSLASH):X} must be written as an escape")
        return cls(path, _PATHS.sub(lambda paths: _ESCAPE.sub(_hide_separator, paths[0]), text), mark)

    @property
    def newline(self) -> str:
        return "\r\n" if self.text.partition("\n")[0].endswith("\r") else "\n"

    def write(self, last_check: Callable[[], None]) -> None:
        data = self.mark + self.text.replace(BACKSLASH, "\\").encode(_MARKS.get(self.mark, "utf-8"))
        if len(data) > SIZE_LIMIT:
            raise InputError(f"{self.path}: it would grow too large, so it was left alone: {_LIMIT}")
        replace_file(self.path, data, last_check)


def _hide_separator(escape: re.Match[str]) -> str:
    return BACKSLASH if escape[0] == "\\" else escape[0]
