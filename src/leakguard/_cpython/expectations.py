"""Knows whether a test is expecting a warning, inside `pytest.warns` or `assertWarns`."""

import functools
import re
from typing import Any

from leakguard._cpython.patches import Patches

# By module: the context manager's class, and its attributes for the category and the pattern.
_CHECKERS = {
    "_pytest.recwarn": ("WarningsChecker", "expected_warning", "match_expr"),
    "unittest.case": ("_AssertWarnsContext", "expected", "expected_regex"),
}


class Expectations:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._open: dict[int, tuple[Any, Any]] = {}
        for module, names in _CHECKERS.items():
            patches.when_imported(module, "expected warnings", functools.partial(self._hook, *names))

    def _hook(self, name: str, category: str, pattern: str, module: Any) -> None:
        def entering(checker: object) -> None:
            self._open[id(checker)] = getattr(checker, category), getattr(checker, pattern)

        self._patches.before(getattr(module, name), "__enter__", entering)
        self._patches.before(getattr(module, name), "__exit__", lambda checker: self._open.pop(id(checker), None))

    def include(self, category: type[Warning], message: str) -> bool:
        return any(
            issubclass(category, expected) and re.search(pattern or "", message)
            for expected, pattern in self._open.copy().values()
        )
