"""Knows whether a test expects a warning: inside `pytest.warns` or `assertWarns`, or by taking it from `recwarn`."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from leakguard._cpython.patches import Patches

# By module: the context manager's class, and its attributes for the category and the pattern.
_CHECKERS = {
    "_pytest.recwarn": ("WarningsChecker", "expected_warning", "match_expr"),
    "unittest.case": ("_AssertWarnsContext", "expected", "expected_regex"),
}


class _Recorded(NamedTuple):
    """A warning that `recwarn` holds, and that the test may yet take."""

    message: str
    unexpected: Callable[[], None]


class Expectations:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._checkers: dict[int, tuple[Any, Any]] = {}
        self._recorders: dict[int, list[_Recorded]] = {}
        for module, names in _CHECKERS.items():
            patches.when_imported(module, "expected warnings", functools.partial(self._hook_checker, *names))
        patches.when_imported("_pytest.recwarn", "expected warnings", self._hook_recorder)

    def unless_expected(self, category: type[Warning], message: str, unexpected: Callable[[], None]) -> None:
        """Call `unexpected` now, or if `recwarn` is recording, when that ends with the warning still unread."""
        for expected, pattern in self._checkers.copy().values():
            if issubclass(category, expected) and re.search(pattern or "", message):
                return
        if recorders := [*self._recorders.copy().values()]:
            recorders[-1].append(_Recorded(message, unexpected))
        else:
            unexpected()

    def _hook_checker(self, name: str, category: str, pattern: str, module: Any) -> None:
        def entering(checker: object) -> None:
            self._checkers[id(checker)] = getattr(checker, category), getattr(checker, pattern)

        self._patches.before(getattr(module, name), "__enter__", entering)
        self._patches.before(getattr(module, name), "__exit__", lambda checker: self._checkers.pop(id(checker), None))

    def _hook_recorder(self, module: Any) -> None:
        cls, patches = module.WarningsRecorder, self._patches

        def entering(recorder: object) -> None:
            if type(recorder) is cls:  # `pytest.warns` is a subclass
                self._recorders[id(recorder)] = []

        def read_all(recorder: Any) -> Any:
            self._recorders.get(id(recorder), []).clear()
            return recorder._list

        def popped(warning: Any, args: tuple[Any, ...], kwargs: object) -> None:
            held = self._recorders.get(id(args[0]), [])
            if taken := next((each for each in held if (each.message,) == warning.message.args), None):
                held.remove(taken)

        def leaving(recorder: object) -> None:
            for each in self._recorders.pop(id(recorder), ()):
                each.unexpected()

        patches.before(cls, "__enter__", entering)
        patches.before(cls, "__exit__", leaving)
        patches.after(cls, "pop", popped)
        for name in ("__getitem__", "__iter__", "__len__", "clear"):
            patches.before(cls, name, read_all)
        patches.put(cls, "list", property(read_all))
