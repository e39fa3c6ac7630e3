"""Coroutines that were dropped without ever running.

No hook sees a coroutine made. One that is dropped at once is blamed on whoever is running. One that lives on is noted
among the collector's youngest objects, whenever the blame changes hands and before each collection.
"""

import gc
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from leakguard._core import findings
from leakguard._core.kind import Details, Kind
from leakguard._core.ledger import Origin, Owner, Owners, Watch
from leakguard._core.origins import with_blocks
from leakguard._core.session import Session
from leakguard._runtime import coroutines, names
from leakguard._runtime.places import USER, role_of
from leakguard._runtime.real import FREE_THREADED, get_ident, running_loop


def kinds(session: Session) -> list[Kind[Any]]:
    return [Unawaited(session)]


class _Note(NamedTuple):
    coroutine: weakref.ref[Any]
    made_at: object  # its `cr_origin`, whose id finds this note once the weak reference is cleared
    owners: Owners

    @property
    def is_open(self) -> bool:
        return (coroutine := self.coroutine()) is not None and coroutines.is_unstarted(coroutine)


class Unawaited(Kind[Origin]):
    name = "unawaited"

    def install(self) -> None:
        self._notes: dict[int, _Note] = {}
        self._limit = 256
        self._tracked: int | None = None  # the thread in which we turned tracking on
        self._collecting: int | None = None  # the thread that is collecting garbage
        self._unowned: list[tuple[Origin, Details]] = []
        patches = self.session.patches
        coroutines.hook_drops(patches, self._dropped)
        self.session.loops.each_class(lambda cls: coroutines.track_in_loops(patches, cls, lambda: self._is_on))

    @property
    def _is_on(self) -> bool:
        return self.census is not None and self.session.patches.active

    def opened(self, watch: Watch) -> None:
        if self.name not in watch.kinds:
            return
        if self.census is None:
            self.census, self.after_test = self._note_young, self._after_test
            gc.callbacks.append(self._around_collection)
        if self._tracked is None and coroutines.track():
            self._tracked = get_ident()
        self._note_young(with_blocks(self.session.origins.ambient))

    def closed(self, watch: Watch) -> None:
        if self.census is None or self.session.wanting(self.name):
            return
        self.census = self.after_test = None
        self._notes = {}
        if self._around_collection in gc.callbacks:
            gc.callbacks.remove(self._around_collection)
        if self._tracked == get_ident():
            coroutines.untrack()
        self._tracked = None

    def _around_collection(self, phase: str, info: object) -> None:
        self._collecting = get_ident() if phase == "start" else None
        if phase == "start" and self._is_on:
            with self.session.contain:
                self._note_young(self.session.origins.answering())

    def _note_young(self, owners: Owners) -> None:
        if FREE_THREADED and all(watch.whole_run for watch in self.session.wanting(self.name)):
            return  # its collector has no generations, and to list all objects after each test would be slow
        if len(self._notes) > self._limit:
            self._forget_started()
        for coroutine in coroutines.unstarted():
            if (made_at := coroutine.cr_origin) and id(made_at) not in self._notes:
                self._notes[id(made_at)] = _Note(weakref.ref(coroutine), made_at, owners)

    def _forget_started(self) -> None:
        for key, note in self._notes.copy().items():
            if not note.is_open:
                self._notes.pop(key, None)
        self._limit = 2 * len(self._notes) + 256

    def _after_test(self, test: Owner) -> None:
        self._collect_for(lambda owner: owner.lead is test)

    def settle(self, is_due: Callable[[Owner], bool], loop: object, when: str) -> None:
        if loop is None:
            self._collect_for(is_due)

    def _collect_for(self, is_due: Callable[[Owner], bool]) -> None:
        """One that has yet to start may be garbage in a cycle."""
        if self._notes:
            self._forget_started()
            owners = {owner for note in self._notes.copy().values() for owner in note.owners}
            if any(self.name in owner.watch.kinds and is_due(owner) for owner in owners):
                gc.collect()

    def conclude(self, nobody: Owner) -> None:
        if FREE_THREADED and self.name in nobody.watch.kinds:
            gc.collect()
            while self._unowned:
                origin, details = self._unowned.pop()
                origin.owners = (nobody,)
                findings.report(self.name, origin, details)

    def _dropped(self, coroutine: Any, frame: FrameType | None) -> None:
        made_at, origins = coroutine.cr_origin, self.session.origins
        note = self._notes.pop(id(made_at), None)
        if not self._is_on or (made_at is None and coroutines.is_tracking()):  # then it is older than the watch
            return
        is_collected = self._collecting == get_ident()
        is_discarded = frame is not None and role_of(frame) == USER and coroutines.is_discarding(frame)
        is_recent = not is_collected and (note is None or is_discarded)
        origin = Origin.without_site(self, origins.answering() if is_recent else note.owners if note else ())
        if is_recent and frame is not None:
            origins.sites.note(origin, frame, running_loop(), running_loop() is not None)
        if made_at and not (is_recent and is_discarded):
            _lead_with(origin, *made_at[0])
        details = Details(names.of_coroutine(coroutine))
        if is_collected and note is None and FREE_THREADED:
            self._unowned.append((origin, details))
        else:
            findings.report(self.name, origin, details)


def _lead_with(origin: Origin, file: str, line: int, name: str) -> None:
    """Begin the origin's lines at the call that made the coroutine, unless the standard library made it."""
    for index, place in enumerate(origin.lines):
        if (place.code.co_filename, place.code.co_name) == (file, name):
            origin.lines = (coroutines.at_line(place.code, line, place.module), *origin.lines[index + 1 :])
            return
    if (place := coroutines.place_of(file, line, name)).role == USER:
        origin.lines = (place, *origin.lines)
