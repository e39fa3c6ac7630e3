"""Finds the descendants whose parents have exited, by the mark that each inherits from the child that we started."""

from collections.abc import Iterator
from typing import Any

from leakguard._core.ledger import Origin
from leakguard._cpython.real import Real, RLock
from leakguard._kinds.process import hooks, marks

_MOST = 1000  # launches that are kept without a look for their descendants


class Orphans:
    def __init__(self) -> None:
        self._marks = marks.Marks()
        self._ancestors: dict[int, Origin] = {}  # by mark
        self._newest = self._launching = 0
        self._limit = _MOST
        self._lock = RLock()

    def begin(self, launch: Origin) -> None:
        """What starts until `end` descends from `launch`."""
        if len(self._ancestors) > self._limit:
            self._bearers()
            self._limit = 2 * len(self._ancestors) + _MOST
        with self._lock:
            self._launching += 1
            if self._marks.possible:
                self._ancestors[mark := self._marks.make(launch.serial)] = launch
                self._newest = max(self._newest, launch.serial)
                self._marks.wear(mark)

    def end(self) -> None:
        with self._lock:
            self._launching -= 1
            if not self._launching:
                self._marks.wear(None)

    def follow(self, launch: Origin, child: Origin) -> None:
        """The child now stands for its launch, so that its descendants are not reported after it is."""
        if (mark := self._marks.make(launch.serial)) in self._ancestors:
            self._ancestors[mark] = child

    def find(self, since: int) -> Iterator[tuple[Origin, Any, list[str]]]:
        """Each orphan of a launch after `since`: its ancestor's origin, psutil's handle on it, and its command."""
        bearers = self._bearers() if self._newest > since and self._ancestors else {}
        for pid, mark in bearers.items():
            ancestor = self._ancestors.get(mark)
            if ancestor is not None and ancestor.owners and ancestor.serial > since and (facts := marks.facts_of(pid)):
                handle, parent, command = facts
                if parent not in bearers and parent != Real.getpid() and not hooks.is_helper(command):
                    yield ancestor, handle, command

    def _bearers(self) -> dict[int, int]:
        """It also forgets the launches of which nothing is left."""
        with self._lock:
            settled = set() if self._launching else set(self._ancestors)
        found = self._marks.bearers()
        if found is not None and not settled <= set(found.values()):
            # A daemon may fork and exit between our listing the processes and our asking it. So look again.
            found |= self._marks.bearers() or {}
            for mark in settled - set(found.values()):
                self._ancestors.pop(mark, None)
        return found or {}
