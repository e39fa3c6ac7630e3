"""Turns `cr_origin`, which has only a file, a line and a bare name, into the place that made a coroutine."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.places import USER, Place


def led_by(lines: tuple[Place, ...], file: str, line: int, name: str) -> tuple[Place, ...]:
    """Begin `lines` at the call that made the coroutine, unless the standard library made it."""
    for index, place in enumerate(lines):
        if (place.code.co_filename, place.code.co_name) == (file, name):
            return (_at_line(place.code, line, place.module), *lines[index + 1 :])
    place = _place_of(file, line, name)
    return (place, *lines) if place.role == USER else lines


@functools.lru_cache(maxsize=1024)
def receivers(file: str, line: int, name: str) -> frozenset[str]:
    """The names of the functions to which a call on that line is an argument: `wait_for` in `wait_for(save(), 1)`."""
    if (code := _code_of(file, line, name)) is None:
        return frozenset()
    spans = [(each, span) for each in dis.get_instructions(code) if (span := _span_of(each)) is not None]
    calls = [span for each, span in spans if each.opname.startswith("CALL")]
    inner = [(start, end) for start, end in calls if start[0] <= line <= end[0]]
    outer = {start for start, end in calls if any(start < first and last < end for first, last in inner)}
    # The name of what a call calls begins where the call does.
    return frozenset(each.argval for each, (start, _) in spans if start in outer and type(each.argval) is str)


def _span_of(instruction: dis.Instruction) -> tuple[Any, Any] | None:
    """The line and column at which its source begins, and at which it ends."""
    if (at := instruction.positions) is None or None in at:
        return None
    return (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)


def _place_of(file: str, line: int, name: str) -> Place:
    unknown = compile("", file, "exec", dont_inherit=True).replace(co_name=name, co_qualname=name)
    return _at_line(_code_of(file, line, name) or unknown, line, names.module_of_file(file))


@functools.lru_cache(maxsize=1024)
def _code_of(file: str, line: int, name: str) -> CodeType | None:
    for code in _codes_in(sys.modules.get(names.module_of_file(file)), file, set()):
        if code.co_name == name and any(number == line for _, _, number in code.co_lines()):
            return code
    return None


def _at_line(code: CodeType, line: int, module: str) -> Place:
    """No instruction has this offset, so reports show the first line of the code."""
    return Place(code.replace(co_firstlineno=line), -1, module)


def _codes_in(namespace: Any, file: str, seen: set[int]) -> Iterator[CodeType]:
    """The code from `file` that a module or class defines, also behind decorators and inside functions."""
    if namespace is None or id(namespace) in seen:
        return
    seen.add(id(namespace))
    for value in [*vars(namespace).values()]:
        if names.is_a(value, type):
            if names.module_of_file(file) == names.stored(value, "__module__"):
                yield from _codes_in(value, file, seen)
            continue
        function = value.fget if type(value) is property else names.unwrap(value)[0]
        if type(function) is FunctionType and function.__code__.co_filename == file:
            yield from _nested(function.__code__)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)
