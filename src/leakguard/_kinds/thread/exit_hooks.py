"""Knows which threads an `atexit` hook will stop. Those hooks run after the verdict."""

import atexit
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.nearby import objects_near
from leakguard._cpython.patches import Patches
from leakguard._kinds.thread import hooks


class ExitHooks:
    def __init__(self) -> None:
        self._calls: list[tuple[Any, ...]] = []  # each callback, and then its arguments

    def install(self, patches: Patches) -> None:
        patches.after(atexit, "register", lambda _, args, kwargs: self._calls.append((*args, *kwargs.values())))
        patches.after(atexit, "unregister", self._unregistered)

    def _unregistered(self, result: None, args: tuple[Any, ...], kwargs: object) -> None:
        self._calls = [call for call in self._calls if call[0] != args[0]]

    def reach(self) -> set[int]:
        """The ids of the objects that the hooks have at hand."""
        return {id(each) for call in self._calls for each in objects_near(call, depth=5, with_globals=True)}

    @staticmethod
    def would_stop(thread: object, reach: set[int]) -> bool:
        """Whether a hook has the thread, its owner or an event that it was given. Python joins a non-daemon first."""
        events = [each for each in hooks.arguments_of(thread) if names.is_a(each, hooks.Event)]
        parts = [thread, hooks.target_of(thread).bound_to, *events]
        return hooks.is_daemon(thread) and any(id(part) in reach for part in parts if part is not None)
