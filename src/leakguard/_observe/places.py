"""Tells users' code from plumbing, and turns code positions into the report's frames."""

import os
import re
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from leakguard._model import Frame
from leakguard._observe.system import source_line

USER, PLUMBING, LOOP, RUNNER = range(4)
"""A file's role. LOOP is the plumbing that runs callbacks; RUNNER is pytest and what runs its tests."""

_STDLIB = os.path.dirname(os.__file__) + os.sep
_PLUMBING_PACKAGES = ("anyio", "trio", "outcome", "uvloop", "winloop", "leakguard")
_RUNNER_PACKAGES = ("_pytest", "pluggy", "pytest", "pytest_asyncio")
_COMPREHENSION = re.compile(r"(?:^|(?:\.<locals>)?\.)<(?:listcomp|setcomp|dictcomp|genexpr)>$")
_INSIDE_COMPREHENSION = re.compile(r"<(?:listcomp|setcomp|dictcomp|genexpr)>\.")

roles: dict[str, int] = {}  # by file name; read directly where tasks start
modules: dict[str, str] = {}  # likewise, so that an origin need not hold its module


class Place(NamedTuple):
    """A position in code that keeps no frame alive."""

    code: CodeType
    offset: int
    module: str

    @classmethod
    def of(cls, frame: FrameType) -> "Place":
        return cls(frame.f_code, frame.f_lasti, module_of(frame))

    @property
    def function(self) -> str:
        return spell(self.module, self.code.co_qualname)

    @property
    def is_users(self) -> bool:
        return role(self.code.co_filename, self.module) == USER


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else "<unknown>"


def role(file: str, module: str) -> int:
    if file not in roles:
        modules[file] = module
        roles[file] = _work_out_role(file, module)
    return roles[file]


def role_of(frame: FrameType) -> int:
    known = roles.get(frame.f_code.co_filename)
    return role(frame.f_code.co_filename, module_of(frame)) if known is None else known


def _work_out_role(file: str, module: str) -> int:
    package = module.partition(".")[0]
    if package in _RUNNER_PACKAGES:
        return RUNNER
    if package in _PLUMBING_PACKAGES:
        return USER if module.startswith("leakguard.samples") else PLUMBING
    # The standard library is told by place, not by name: projects have modules called `test` or `queue` too.
    if file.startswith("<frozen ") or (file.startswith(_STDLIB) and "-packages" + os.sep not in file[len(_STDLIB) :]):
        return LOOP if module in ("asyncio.events", "asyncio.runners") else PLUMBING
    return USER


def spell(module: str, qualname: str) -> str:
    """`module.qualname`, with comprehensions folded away: only some Pythons give them frames."""
    if "comp>" in qualname or "<genexpr>" in qualname:
        qualname = _COMPREHENSION.sub("", _INSIDE_COMPREHENSION.sub("", qualname)) or "<module>"
    return f"{module}.{qualname}"


class Places:
    """Makes frames, once for each position, and collects the source lines that reports show."""

    def __init__(self, root: Path | str) -> None:
        self.root = str(root).removesuffix(os.sep) + os.sep
        self.sources: dict[str, str] = {}
        self._frames: dict[tuple[int, int], tuple[CodeType, Frame]] = {}  # holding the code keeps its id unique

    def frame(self, place: Place) -> Frame:
        code, offset, _ = place
        known = self._frames.get((id(code), offset))
        if known is not None:
            return known[1]
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        line = next(lines, None) or code.co_firstlineno
        file = code.co_filename
        if file.startswith(self.root):
            file = file.removeprefix(self.root).replace(os.sep, "/")
        if text := source_line(code.co_filename, line).strip():
            self.sources[f"{file}:{line}"] = text
        frame = Frame(place.function, file, line)
        self._frames[id(code), offset] = code, frame
        return frame
