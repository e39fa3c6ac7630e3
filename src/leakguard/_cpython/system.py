"""Reads files and asks the system, although tests fake files and forbid blocking calls in a running loop."""

import builtins
import linecache
import os
import sys
import tokenize
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import TypeVar

from leakguard._cpython.real import Real, off_loop

T = TypeVar("T")


def working_folder() -> str:
    """If it has been deleted, a path that no file is under."""
    try:
        return Real.getcwd()
    except OSError:
        return os.devnull


def source_line(file: str, line: int) -> str:
    """Empty if it cannot be read."""
    if file.startswith("<"):  # no file, but doctest and shells put their text in this cache
        return linecache.getline(file, line)
    try:
        with Real.file(file) as source:
            lines = source.readall().splitlines(keepends=True)
        encoding, _ = tokenize.detect_encoding(iter(lines).__next__)
        return lines[line - 1].decode(encoding) if line > 0 else ""
    except (OSError, ValueError, SyntaxError, IndexError):
        return ""


def ask(question: Callable[[], T]) -> T | None:
    """Call `question`, which uses psutil. None while a test has faked psutil, or the files that it reads."""
    used = (builtins.open, os.listdir, os.readlink, os.stat, os.getpid)
    replaced = [each for each in used if type(each) is not BuiltinFunctionType]
    mock = getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())
    process = getattr(sys.modules.get("psutil"), "Process", None)
    if type(os) is not ModuleType or any(isinstance(each, mock) for each in (*replaced, process)):  # pyfakefs, or mocks
        return None
    try:
        with off_loop():
            return question()
    except Exception:
        if replaced:  # by a hand-made fake, or by a wrapper that usually passes calls on
            return None
        raise
