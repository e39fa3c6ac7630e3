"""Reads where a task or thread is now, and what that says about why it is still there."""

import functools
import itertools
import re
import sys
import types
from _thread import get_ident
from collections.abc import Sequence
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.peek import outwards, peek
from leakguard._cpython.places import USER, Place, module_of, role_of, variables
from leakguard._cpython.real import OWN_THREADS
from leakguard._cpython.system import source_line

_STOP_METHODS = ("stop", "aclose", "close", "shutdown")
_BLOCKING_BUILTINS = {"accept", "acquire", "get", "poll", "read", "readline", "recv", "recv_into", "recvfrom", "select"}
_BLOCKING_BUILTINS |= {"sleep", "waitpid"}
_PASS_THROUGH = ("wait_for", "__aexit__")  # what they wait in says more, if there is anything


def of_other_threads() -> dict[int, types.FrameType]:
    """The running frame of each, by its ident. Our own would make a cycle, and keep all the rest alive."""
    frames: dict[int, types.FrameType] = peek(sys._current_frames)
    for ident in (get_ident(), *OWN_THREADS):
        frames.pop(ident, None)
    return frames


def of_thread(ident: int | None) -> list[types.FrameType]:
    """Outermost first."""
    frame = sys._getframe(1) if ident == get_ident() else of_other_threads().get(ident or 0)
    while frame is not None and ident == get_ident() and module_of(frame).startswith("leakguard._"):
        frame = frame.f_back  # a caller that held its own frame would make a cycle
    return outwards(frame)[::-1]


def of_coroutine(coroutine: object) -> list[types.FrameType]:
    """Outermost first."""
    return [frame for each in names.await_chain(coroutine) if (frame := names.frame_of(each)) is not None]


def from_entry(frames: list[types.FrameType], function: str) -> list[types.FrameType]:
    """Drop the plumbing that called the entry function."""
    for index, frame in enumerate(frames):
        if role_of(frame) == USER or Place.of(frame).function == function:
            return frames[index:]
    return []


def library_call(frames: Sequence[types.FrameType]) -> str | None:
    """The library function that the user's innermost frame is waiting in, under its public name."""
    inner = list(itertools.takewhile(lambda frame: role_of(frame) != USER, reversed(frames)))[::-1]
    public = [frame for frame in inner if not _is_private(frame.f_code.co_qualname)]
    if not public:
        return None
    frame = next((frame for frame in public if frame.f_code.co_name not in _PASS_THROUGH), public[0])
    return _public_name(module_of(frame), frame.f_code.co_qualname)


def _is_private(qualname: str) -> bool:
    name = qualname.rpartition(".")[2]
    return "<" in qualname or qualname == "worker" or (name.startswith("_") and name != "__aexit__")


@functools.lru_cache(maxsize=256)
def _public_name(module: str, qualname: str) -> str:
    package, first = module.partition(".")[0], qualname.partition(".")[0]
    exported = names.stored(sys.modules.get(package), first) is names.stored(sys.modules.get(module), first)
    return f"{package if exported or package in ('anyio', 'trio') else module}.{qualname}"


def builtin_call(frame: types.FrameType) -> str | None:
    """The blocking built-in, such as `time.sleep`, that a thread is inside. It has no frame, so read the call."""
    line, _, column, _ = next(itertools.islice(frame.f_code.co_positions(), max(frame.f_lasti, 0) // 2, None))
    source = source_line(frame.f_code.co_filename, line or 0).encode()[column:].decode(errors="replace")
    call = re.match(r"([\w.]+)\(", source)
    if call is None:
        return None
    first, *rest = call[1].split(".")
    callee: Any = functools.reduce(names.stored, rest, variables(frame).get(first, frame.f_globals.get(first)))
    if (
        type(callee) in (types.BuiltinFunctionType, types.MethodDescriptorType)
        and callee.__name__ in _BLOCKING_BUILTINS
    ):
        function = names.of_callable(callee).function
        return None if function.startswith("builtins.") else function.lstrip("_")
    return None


def stop_method(target: names.Target, frames: Sequence[types.FrameType]) -> str | None:
    """The method that probably stops the worker, if it belongs to an object that has one."""
    owner = target.bound_to
    if owner is None and not target.generic:
        for frame in frames:
            code = frame.f_code
            if "self" in (*code.co_varnames[:1], *code.co_freevars) and Place.of(frame).function == target.function:
                owner = variables(frame).get("self")
                break
    return None if owner is None or names.is_a(owner, type) else stop_method_of(type(owner))


def stop_method_of(cls: type) -> str | None:
    bases = vars(type)["__mro__"].__get__(cls)
    for name in _STOP_METHODS:
        method = next((vars(base)[name] for base in bases if name in vars(base)), None)
        # A queue's `shutdown` is new in Python 3.13 and is nobody's fix.
        if type(method) is types.FunctionType and method.__module__ not in ("queue", "asyncio.queues"):
            return f"{names.class_name(cls)}.{name}"
    return None
