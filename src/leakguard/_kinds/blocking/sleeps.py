"""Reads the length of a `time.sleep` off its line. On a busy machine the meters can account for only part of it."""

import functools
import itertools
import re
import sys
from types import BuiltinFunctionType
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.system import source_line
from leakguard._kinds.blocking.watchdog import Position

_CALL = re.compile(r"([\w.]+)\(([\w.]+)\)")


def stated_length(position: Position) -> float:
    """If it is a call of `time.sleep` with a number or a module's constant: the seconds. Otherwise 0."""
    code, offset, module = position
    line, _, start, end = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    call = _CALL.fullmatch(source_line(code.co_filename, line or 0).encode()[start:end].decode(errors="replace"))
    if call is None:
        return 0

    def value_of(text: str) -> Any:
        if re.fullmatch(r"\d+\.?\d*|\.\d+", text):
            return float(text)
        first, *_ = path = text.split(".")
        is_local = first in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return None if is_local else functools.reduce(names.stored, path, sys.modules.get(module))

    function, seconds = value_of(call[1]), value_of(call[2])
    is_sleep = type(function) is BuiltinFunctionType and (function.__module__, function.__name__) == ("time", "sleep")
    return seconds if is_sleep and type(seconds) in (int, float) else 0
