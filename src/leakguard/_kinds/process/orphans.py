"""Finds the descendants whose parents have exited, by the mark that each inherits from the child that we started."""

from collections.abc import Iterator
from typing import Any

from leakguard._core.ledger import Origin
from leakguard._cpython.real import Real, RLock
from leakguard._kinds.process import hooks, marks

_MOST = 1000  # launches that are kept without a search for their descendants


class Orphans:
    def __init__(self) -> None:
        self._marks = marks.Marks()
        self._ancestors: dict[int, Origin] = {}  # by mark
        self._newest = 0
        self._launching: set[int] = set()  # the marks of the launches that are under way
        self._limit = _MOST
        self._lock = RLock()

    def begin(self, launch: Origin) -> None:
        """What starts until `end` descends from `launch`."""
        if len(self._ancestors) > self._limit:
            self._bearers()
            self._limit = 2 * len(self._ancestors) + _MOST
        with self._lock:
            if self._marks.wear(mark := self._marks.make(launch.serial), hooks.fork_server()):
                self._launching.add(mark)
                self._ancestors[mark] = launch
                self._newest = max(self._newest, launch.serial)

    def end(self, launch: Origin) -> None:
        with self._lock:
            if (mark := self._marks.make(launch.serial)) in self._launching:
                self._launching.remove(mark)
                if not self._launching:
                    self._marks.wear(None, hooks.fork_server())

    @property
    def are_unwatched(self) -> bool:
        """A child has started that could not be marked."""
        return self._marks.is_refused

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
                # Process 1 and a subreaper become the parent of orphans, so only a launch under way is ruled out.
                is_new_child = mark in self._launching and parent in (Real.getpid(), hooks.fork_server())
                if parent not in bearers and not is_new_child and not hooks.is_helper(command):
                    yield ancestor, handle, command

    def _bearers(self) -> dict[int, int]:
        """It also forgets the launches of which nothing is left."""
        with self._lock:
            settled = set() if self._launching else set(self._ancestors)
        found = self._marks.bearers()
        if found is not None and not settled <= set(found.values()):
            # A daemon may fork and exit between our listing the processes and our asking it. So list them again.
            found |= self._marks.bearers() or {}
            for mark in settled - set(found.values()):
                self._ancestors.pop(mark, None)
        return found or {}
