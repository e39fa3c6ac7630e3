"""Turns places in code into the report's frames, and tells own code from libraries'."""

import os
import re
import sysconfig
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from leakguard._cpython.places import STDLIB, Place, is_installed
from leakguard._cpython.system import source_line
from leakguard._model import Frame

_TEST_CODE = re.compile(r"(^|[/\\])(tests?[/\\]|(conftest|tests?|test_[^/\\]*|[^/\\]*_test)\.py$)")
_SCRIPTS = sysconfig.get_path("scripts") + os.sep  # console scripts, such as .venv/bin/uvicorn, are installed code


class OwnCode(NamedTuple):
    """The project's files: those under its root that are not installed there, and its installed `files`."""

    root: str
    files: frozenset[str] = frozenset()

    def holds(self, file: str) -> bool:
        root = self.root.removesuffix(os.sep) + os.sep
        if file.startswith(_SCRIPTS) and not root.startswith(_SCRIPTS):
            return False
        if file in self.files:
            return True
        if file.startswith(STDLIB) and not root.startswith(STDLIB):  # as with a conda environment in the project
            return False
        return file.startswith(root) and not is_installed(file[len(root) :])

    def is_product(self, file: str) -> bool:
        """Whether it is own code, and no test file, `conftest.py` or helper in a folder of tests."""
        return self.holds(file) and not _TEST_CODE.search(file.removeprefix(self.root))


class Frames:
    """Makes each frame once, and collects the source lines that reports show."""

    def __init__(self, root: Path | str) -> None:
        self.root = str(root).removesuffix(os.sep) + os.sep
        self.sources: dict[str, str] = {}
        self._made: dict[tuple[int, int, str], tuple[CodeType, Frame]] = {}  # holding the code keeps its id unique

    def of(self, place: Place) -> Frame:
        code, offset = place.code, place.offset
        known = self._made.get(key := (id(code), offset, place.module))
        if known is not None:
            return known[1]
        lines = (line for start, end, line in code.co_lines() if start <= offset < end)
        line = next(lines, None) or code.co_firstlineno
        file = code.co_filename
        if file.startswith(self.root) and (self.root.startswith(_SCRIPTS) or not file.startswith(_SCRIPTS)):
            file = file.removeprefix(self.root).replace(os.sep, "/")
        if text := source_line(code.co_filename, line).strip():
            self.sources[f"{file}:{line}"] = text
        frame = Frame(place.function, file, line)
        self._made[key] = code, frame
        return frame
