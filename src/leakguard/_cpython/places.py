"""Positions in code, and whose code that is."""

import functools
import inspect
import os
import sys
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

from leakguard._cpython.peek import peek
from leakguard._cpython.real import FREE_THREADED, getframe

USER, PLUMBING, ENTRY, LOOP, RUNNER = range(5)
"""Roles. USER includes libraries. ENTRY is a function through which things are started, such as `create_task` or a
tracer's replacement for it. LOOP is the plumbing that runs callbacks. RUNNER is pytest and what runs its tests."""

STDLIB = os.path.dirname(os.__file__) + os.sep
# Each with a module that shows it to be the library, and no project's own package of that name.
_PLUMBING = {"anyio": "_core", "trio": "_core", "outcome": "_impl", "uvloop": "loop", "winloop": "loop"}
_PLUMBING |= {"wrapt": "wrappers"}
_LOOPS = ("asyncio.events", "asyncio.runners", "leakguard._cpython.loops")  # the last stands in for uvloop's frames
_RUNNERS = ("_pytest", "pluggy", "pytest", "pytest_asyncio")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Place:
    """A position in code that keeps no frame alive."""

    __slots__ = ("alone", "code", "is_tracer", "module", "offset", "role")

    def __init__(self, code: CodeType, offset: int, module: str) -> None:
        self.code, self.offset, self.module = code, offset, module
        self.role = role(code.co_filename, module)
        self.is_tracer = False  # an ENTRY that is no plumbing
        self.alone: tuple[Place] | None = None  # if it is own code that starts things: a tuple that they can share

    @classmethod
    def of(cls, frame: FrameType) -> "Place":
        return cls(frame.f_code, frame.f_lasti, module_of(frame))

    @property
    def function(self) -> str:
        return spell(self.module, self.code.co_qualname)

    @property
    def is_async(self) -> bool:
        return bool(self.code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else "<unknown>"


def variables(frame: FrameType) -> Mapping[str, Any]:
    """A frame's locals. Without the GIL it can crash to read those of another thread, so they are empty."""
    if FREE_THREADED and getattr(getattr(frame, "f_generator", None), "cr_running", True) and not _is_a_caller(frame):
        return {}
    found: Mapping[str, Any] = peek(getattr, frame, "f_locals")
    return found


def _is_a_caller(frame: FrameType) -> bool:
    caller = getframe().f_back
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is not None


def role_of(frame: FrameType) -> int:
    return role(frame.f_code.co_filename, module_of(frame))


@functools.lru_cache(maxsize=4096)
def role(file: str, module: str) -> int:
    package = module.partition(".")[0]
    if package in _RUNNERS:
        return RUNNER
    if package == "leakguard":
        return USER if module.startswith("leakguard.samples") else LOOP if module in _LOOPS else PLUMBING
    if package in _PLUMBING and f"{package}.{_PLUMBING[package]}" in sys.modules:
        return PLUMBING
    # The standard library is told by place, not by name: projects have modules called `test` or `queue` too.
    if file.startswith("<frozen ") or (file.startswith(STDLIB) and not is_installed(file[len(STDLIB) :])):
        return LOOP if module in _LOOPS else PLUMBING
    return USER


def is_installed(file: str) -> bool:
    return f"site-packages{os.sep}" in file or f"dist-packages{os.sep}" in file


def spell(module: str, qualname: str) -> str:
    """`module.qualname`, with comprehensions folded away: only some Pythons give them frames."""
    if "comp>" in qualname or "<genexpr>" in qualname:
        parts = [part for part in qualname.split(".") if part not in _COMPREHENSIONS]
        qualname = ".".join(parts).removesuffix(".<locals>") or "<module>"
    return f"{module}.{qualname}"
