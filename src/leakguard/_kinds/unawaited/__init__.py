"""Coroutines that were dropped without ever running.

No hook sees a coroutine made. One that is dropped at once is blamed on whoever is running. One that lives on is noted
among the collector's youngest objects, whenever the blame changes hands and before each collection. Without the GIL
there are no such objects, so what a collection finds is blamed on the blocks around it and on no test.

In a busy test those looks soon add up to more than the whole heap. From then on they are deferred: one look at all
objects, when the blame next changes hands, finds the same coroutines.
"""

import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from leakguard._core import findings
from leakguard._core.kind import Details, Kind
from leakguard._core.ledger import Origin, Owner, Owners, Watch
from leakguard._core.origins import BLOCKS, with_blocks
from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._cpython.places import USER, Place, role_of
from leakguard._cpython.real import FREE_THREADED, get_ident, getframe, running_loop
from leakguard._kinds.unawaited import hooks

_SLACK = 4096  # notes that gather before the stale ones are dropped
_SMALL_HEAP = 100_000  # objects
_COST_OF_A_NOTE = 15  # in objects looked at
# A coroutine's `cr_origin`, whose id stands for it; who answers for it; and for a mock's, the lines that called.
_Note = tuple[object, Owners, tuple[Place, ...]]


def kinds(session: Session) -> list[Kind]:
    return [Unawaited(session)]


class Unawaited(Kind):
    name = "unawaited"

    def __init__(self, session: Session) -> None:
        self.session = session
        self._is_wanted = False

    def install(self) -> None:
        self._notes: dict[int, _Note] = {}
        self._limit = _SLACK
        self._bookmark: object = None  # the young objects that are older than it have been looked at
        self._looked_at, self._heap = 0, _SMALL_HEAP  # numbers of objects; the first since the blame changed hands
        self._is_deferring = False
        self._is_between_tests = False
        self._tracked: int | None = None  # the thread in which we turned tracking on
        self._collecting: int | None = None  # the thread that is collecting garbage
        self._unowned: list[tuple[Origin, Details]] = []
        patches = self.session.patches
        hooks.hook_drops(patches, self._dropped)
        hooks.hook_mocks(patches, self._note_mock)
        self.session.loops.each_class(lambda cls: hooks.track_in_loops(patches, cls, lambda: self._is_on))

    @property
    def _is_on(self) -> bool:
        return self._is_wanted and self.session.patches.active

    def opened(self, watch: Watch) -> None:
        if self.name not in watch.kinds:
            return
        if not self._is_wanted:
            self._is_wanted = True
            gc.callbacks.append(self._around_collection)
        if self._tracked is None and hooks.track():
            self._tracked = get_ident()
        self._catch_up(with_blocks(self.session.origins.ambient))
        if FREE_THREADED and not watch.whole_run:
            gc.collect()

    def closed(self, watch: Watch) -> None:
        if not self._is_wanted or self.session.wanting(self.name):
            return
        self._is_wanted = False
        self._notes, self._bookmark, self._is_deferring = {}, None, False
        if self._around_collection in gc.callbacks:
            gc.callbacks.remove(self._around_collection)
        if self._tracked == get_ident():
            hooks.untrack()
        self._tracked = None

    def _around_collection(self, phase: str, info: object) -> None:
        self._collecting = get_ident() if phase == "start" else None
        if phase == "start" and self._is_on and not (self._is_deferring or FREE_THREADED):
            with self.session.contain:
                self._looked_at += gc.get_count()[0]
                self._note(self.session.origins.answering(), young=True)
                # A block shares its time with other tasks, so only frequent looks tell its coroutines from theirs.
                if self._looked_at > self._heap and not self.session.origins.blocks_open:
                    self._consider_deferring()

    def _consider_deferring(self) -> None:
        self._heap = max(sys.getallocatedblocks(), _SMALL_HEAP)
        if self._looked_at > self._heap:
            self._note((), young=False)  # any that still lack a note are older than the watch
            self._is_deferring = True

    def switching(self, owners: Owners) -> None:
        if not self._is_wanted:
            return
        is_between_tests, self._is_between_tests = self._is_between_tests, False
        if self._is_deferring or not is_between_tests:  # between tests, only pytest has run since the last look
            self._catch_up(owners)

    def _catch_up(self, owners: Owners) -> None:
        self._note(owners, young=not self._is_deferring, promote=hooks.young_are_piling_up())
        self._looked_at, self._is_deferring = 0, False

    def _note(self, owners: Owners, *, young: bool, promote: bool = False) -> None:
        if len(notes := self._notes) > self._limit:
            self._notes = notes = hooks.in_use(notes)
            self._limit = 2 * len(notes) + _SLACK
        bookmark: list[object] = []
        if not FREE_THREADED and (promote or not young or hooks.any_newer_than(self._bookmark)):
            for made_at in filter(None, hooks.unstarted(young=young, promote=promote)):
                notes.setdefault(id(made_at), (made_at, owners, ()))
                self._looked_at += _COST_OF_A_NOTE
        self._bookmark = bookmark  # last, so that another thread does not skip what this one has yet to note

    def _note_mock(self, made_at: object) -> None:
        if self._is_on:
            self._notes[id(made_at)] = made_at, self.session.origins.answering(), self._lines_from(getframe(1))

    def _lines_from(self, frame: FrameType | None) -> tuple[Place, ...]:
        origin, loop = Origin(self), running_loop()
        self.session.origins.sites.note(origin, frame, loop, loop is not None)
        return origin.lines

    def after_test(self, test: Owner) -> None:
        self._is_between_tests = True
        if self._notes:
            self._collect_for(lambda owner: owner.lead is test)

    def settle(self, is_due: Callable[[Owner], bool], loop: object, when: str) -> None:
        if loop is None and self._is_on:
            self._collect_for(is_due)
            if FREE_THREADED and any(map(is_due, BLOCKS.get())):
                gc.collect()

    def _collect_for(self, is_due: Callable[[Owner], bool]) -> None:
        """One that has yet to start may be garbage in a cycle."""

        def any_due() -> bool:
            owners = {owner for note in self._notes.copy().values() for owner in note[1]}
            return any(self.name in owner.watch.kinds and is_due(owner) for owner in owners)

        self._notes = hooks.in_use(self._notes)
        if not FREE_THREADED and any_due():  # a look at all objects is quicker, and runs nobody's finaliser
            unstarted = {*map(id, hooks.unstarted(young=False))}
            self._notes = {key: note for key, note in self._notes.copy().items() if key in unstarted}
        if any_due():
            gc.collect()

    def conclude(self, nobody: Owner) -> None:
        if self.name in nobody.watch.kinds and not hooks.is_hooked():
            self.session.patches.blind("unawaited coroutines, since the hook on Python's warning is dead")
        if FREE_THREADED and self.name in nobody.watch.kinds:
            gc.collect()
            while self._unowned:
                origin, details = self._unowned.pop()
                origin.owners = (nobody,)
                findings.report(self.name, origin, details)

    def _dropped(self, coroutine: Any, frame: FrameType | None) -> None:
        made_at, origins = coroutine.cr_origin, self.session.origins
        note = self._notes.pop(id(made_at), None)
        if not self._is_on or (made_at is None and hooks.is_tracking()):  # then it is older than the watch
            return
        is_collected = self._collecting == get_ident()
        is_discarded = not is_collected and frame and role_of(frame) == USER and hooks.is_discarding(frame)
        if is_discarded or (note is None and not is_collected):
            owners, lines = origins.answering(), self._lines_from(frame)
        elif note is not None:
            _, owners, lines = note
        elif self._is_deferring and made_at:
            owners, lines = origins.answering(), ()
        else:  # with the GIL, it would have a note if it were newer than the watch
            owners, lines = BLOCKS.get() if FREE_THREADED else (), ()
        origin, details = Origin.without_site(self, owners), Details(names.of_coroutine(coroutine))
        origin.lines = _led_by(lines, *made_at[0]) if made_at and not is_discarded else lines
        findings.report(self.name, origin, details)
        is_unowned = FREE_THREADED and is_collected and note is None
        if is_unowned and any(watch.whole_run for watch in self.session.wanting(self.name)):
            self._unowned.append((origin, details))


def _led_by(lines: tuple[Place, ...], file: str, line: int, name: str) -> tuple[Place, ...]:
    """Begin the lines at the call that made the coroutine, unless the standard library made it."""
    for index, place in enumerate(lines):
        if (place.code.co_filename, place.code.co_name) == (file, name):
            return (hooks.at_line(place.code, line, place.module), *lines[index + 1 :])
    place = hooks.place_of(file, line, name)
    return (place, *lines) if place.role == USER else lines
