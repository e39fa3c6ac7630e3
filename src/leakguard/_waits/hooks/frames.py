"""Reads variables, `with` blocks and the current call out of coroutines and frames, without running any of them.

Before Python 3.13, reading `f_locals` leaves a copy in the frame, which keeps deleted variables alive. So a suspended
coroutine is read through the collector, and a thread's frame only when it is in a `with` or a call on a lock.
"""

import bisect
import dis
import functools
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.places import USER, Place, module_of, role, variables

# These bypass a metaclass, which could run a user's code.
_NAME_OF, _BASES_OF = vars(type)["__name__"].__get__, vars(type)["__mro__"].__get__
_EXITS = ("__aexit__", "__exit__")
_METHODS = (types.MethodType, types.BuiltinFunctionType)
_NO_VARIABLES = (types.CodeType, types.FrameType, str, types.NoneType)
_BEFORE_ENTER = {"BEFORE_WITH", "LOAD_SPECIAL", "SWAP", "COPY", "CALL"}
_NEUTRAL = {"PRECALL", "EXTENDED_ARG", "PUSH_NULL"}
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST", "LOAD_NAME")


def values_of(coroutine: object) -> list[Any]:
    """The variables and the stack of a suspended coroutine or generator, in order, with cells opened."""
    values = []
    for value in gc.get_referents(coroutine):
        if type(value) is types.CellType:
            values += gc.get_referents(value)
        elif type(value) not in _NO_VARIABLES:
            values.append(value)
    return values


def self_of(coroutine: object) -> Any:
    """The object whose method a suspended coroutine is."""
    owner = names.code_of(coroutine).co_qualname.partition(".")[0]
    return next((value for value in values_of(coroutine) if has_base(value, owner)), None)


def has_base(thing: object, *class_names: str) -> bool:
    return any(_NAME_OF(base) in class_names for base in _BASES_OF(type(thing)))


def bases_of(cls: type) -> tuple[type, ...]:
    bases: tuple[type, ...] = _BASES_OF(cls)
    return bases


def is_plumbing(code: types.CodeType) -> bool:
    """Whether it is the standard library's, anyio's, trio's, pytest's or ours."""
    return _is_plumbing(code.co_filename, len(sys.modules))


@functools.lru_cache(maxsize=1024)
def _is_plumbing(file: str, number_of_modules: int) -> bool:
    return role(file, _modules_by_file(number_of_modules).get(file, "<unknown>")) != USER


@functools.lru_cache(maxsize=1)
def _modules_by_file(number_of_modules: int) -> dict[str, str]:
    modules = [(name, module) for name, module in sys.modules.copy().items() if type(module) is types.ModuleType]
    return {file: name for name, module in modules if type(file := vars(module).get("__file__")) is str}


def entered_by_coroutine(coroutine: object) -> list[tuple[Any, Place | None]]:
    """The context managers that a suspended coroutine is inside, each with the place of its `with`."""
    code = names.code_of(coroutine)
    if not _with_blocks_possible(code) or (frame := names.frame_of(coroutine)) is None:
        return []
    blocks = _with_blocks(code, frame.f_lasti)
    managers = list(_managers_among(values_of(coroutine))) if blocks else []
    # One that is still being entered is on the stack too, after the others.
    if len(managers) - len(blocks) not in (0, 1):
        return [(manager, None) for manager in managers]
    found: list[tuple[Any, Place | None]] = []
    for manager, start in zip(managers, blocks, strict=False):
        found.append((manager, Place(code, start, module_of(frame))))
        generator = names.stored(manager, "gen") if has_base(manager, "_GeneratorContextManagerBase") else None
        if names.is_coroutine(generator):  # what `contextlib.contextmanager` wraps
            found += entered_by_coroutine(generator)
    return found


def _managers_among(values: list[Any]) -> Iterator[Any]:
    for index, value in enumerate(values):
        if type(value) in _METHODS and getattr(value, "__name__", None) in _EXITS:
            yield value.__self__
        elif type(value) in (types.FunctionType, types.MethodDescriptorType) and value.__name__ in _EXITS:
            yield from values[index + 1 : index + 2]  # from Python 3.14, the method and its object lie apart


def entered_by_frame(frame: types.FrameType) -> list[tuple[Any, Place | None]]:
    """The same for a running frame, whose stack is hidden. Only `with name.attribute` can be read."""
    code = frame.f_code
    starts = _with_blocks(code, frame.f_lasti) if _with_blocks_possible(code) else []
    return [(_manager_entered_at(frame, start), Place(code, start, module_of(frame))) for start in starts]


def called_at(frame: types.FrameType, *methods: str) -> Any:
    """The object on which a frame is calling one of `methods` with no arguments. A `with` calls `__enter__`."""
    instructions, index = _instruction_at(frame.f_code, frame.f_lasti)
    now = instructions[index]
    if now.opname == "BEFORE_WITH" or (now.opname == "CALL" and instructions[index - 1].opname == "LOAD_SPECIAL"):
        return _manager_entered_at(frame, now.offset) if "__enter__" in methods else None
    if now.opname not in ("CALL", "PRECALL") or now.arg or now.is_jump_target:
        return None
    index -= 1
    while instructions[index].opname in _NEUTRAL:
        index -= 1
    method = instructions[index]
    if method.opname not in ("LOAD_METHOD", "LOAD_ATTR") or method.argval not in methods or method.is_jump_target:
        return None
    return _evaluate(frame, instructions, index - 1)


def attributes_on_line(frame: types.FrameType) -> list[str]:
    """The attributes and methods that its current line names."""
    line, loads = frame.f_lineno, ("LOAD_METHOD", "LOAD_ATTR")
    on_line = (each for each in _instructions(frame.f_code) if each.positions and each.positions.lineno == line)
    return [each.argval for each in on_line if each.opname in loads]


def _manager_entered_at(frame: types.FrameType, offset: int) -> Any:
    instructions, index = _instruction_at(frame.f_code, offset)
    if instructions[index].opname == "BEFORE_WITH":
        first = index
    elif instructions[index - 1].opname == "LOAD_SPECIAL":  # from Python 3.14
        first = index - 5
    else:
        return None
    if any(each.is_jump_target or each.opname not in _BEFORE_ENTER for each in instructions[first : index + 1]):
        return None
    return _evaluate(frame, instructions, first - 1)


def _evaluate(frame: types.FrameType, instructions: list[dis.Instruction], index: int) -> Any:
    """The value of the dotted name whose last instruction is at `index`. None for any other expression."""
    attributes: list[str] = []
    while (last := instructions[index]).opname in ("LOAD_ATTR", "EXTENDED_ARG"):
        if last.is_jump_target:
            return None
        attributes[:0] = [last.argval] if last.opname == "LOAD_ATTR" else []
        index -= 1
    name = last.argval[-1] if type(last.argval) is tuple and last.argval else last.argval
    if last.opname == "LOAD_GLOBAL":
        value = frame.f_globals.get(name)
    elif last.opname.startswith(_LOCAL_LOADS):
        value = variables(frame).get(name)
    else:
        return None
    return functools.reduce(names.stored, attributes, value)


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _instruction_at(code: types.CodeType, offset: int) -> tuple[list[dis.Instruction], int]:
    instructions = _instructions(code)
    return instructions, max(bisect.bisect_right(instructions, offset, key=lambda each: each.offset) - 1, 0)


def _with_blocks_possible(code: types.CodeType) -> bool:
    return bool(code.co_exceptiontable) and dis.opmap["WITH_EXCEPT_START"] in code.co_code[::2]


@functools.lru_cache(maxsize=1024)
def _with_blocks(code: types.CodeType, offset: int) -> list[int]:
    """For each `with` block around `offset`, outermost first: the offset of the instruction that entered it."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    starts: list[int] = []
    for _ in entries:  # each handler lies within the block of the next one out
        if (entry := next((each for each in entries if each.start <= offset < each.end), None)) is None:
            break
        offset = entry.target
        instructions, index = _instruction_at(code, offset)
        if [each.opname for each in instructions[index : index + 2]] == ["PUSH_EXC_INFO", "WITH_EXCEPT_START"]:
            body = min(each.start for each in entries if each.target == offset)
            starts.insert(0, instructions[_instruction_at(code, body - 1)[1]].offset)
    return starts
