"""Turns `cr_origin`, which has only a file, a line and a bare name, into the place that made a coroutine."""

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
def _place_of(file: str, line: int, name: str) -> Place:
    module = names.module_of_file(file)
    for code in _codes_in(sys.modules.get(module), file, set()):
        if code.co_name == name and any(number == line for _, _, number in code.co_lines()):
            return _at_line(code, line, module)
    return _at_line(compile("", file, "exec", dont_inherit=True).replace(co_name=name, co_qualname=name), line, module)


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
