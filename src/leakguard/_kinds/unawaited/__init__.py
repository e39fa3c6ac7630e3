"""Coroutines that were dropped without ever running.

No hook sees a coroutine made, but Python notes the line in its `cr_origin`. A drop is blamed on the test whose function
has that line, or else on whoever is running. A garbage collection comes at any time, so what it finds is never blamed
on whoever is running.
"""

import functools
import gc
import os
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from leakguard._core import findings
from leakguard._core.kind import Details, Kind
from leakguard._core.ledger import Origin, Owner, Owners, Watch
from leakguard._core.session import Session
from leakguard._cpython import names, stacks
from leakguard._cpython.places import USER, Place, role_of
from leakguard._cpython.real import get_ident, getframe, running_loop
from leakguard._cpython.tasks import current_task
from leakguard._kinds._registrations import Registrations
from leakguard._kinds.unawaited import hooks, makers

_OLDEST = 2  # the generation of a full collection


def kinds(session: Session) -> list[Kind]:
    return [Unawaited(session)]


class _Note(NamedTuple):
    """What a hook learned of one coroutine. With no owners, its drop is excused."""

    made_at: object  # each coroutine has a `cr_origin` of its own, so this and `code` tell it from a later one
    code: CodeType
    owners: Owners = ()
    lines: tuple[Place, ...] = ()


class Unawaited(Kind):
    name = "unawaited"

    def __init__(self, session: Session) -> None:
        self.session = session
        self._is_on = False
        self._notes: dict[int, _Note] = {}  # by id: weak references are cleared before a coroutine is finalised
        self._tests: dict[tuple[str, str | None], Owner | None] = {}  # by file and function; None if that ran again
        self._stubbed: set[str] = set()  # the names that tests have replaced with functions of their own
        self._tracked: int | None = None  # the thread in which we turned tracking on
        self._collecting: int | None = None  # the thread that is collecting garbage
        self._collected: list[hooks.Report] = []
        self._has_collected_a_task = False
        self._may_hold_excused = False  # the garbage may be that of a test that failed or is not checked
        self._searched: dict[Watch, int] = {}  # how many of each watch's findings

    def install(self) -> None:
        patches = self.session.patches
        self._registrations = Registrations.shared(self.session)
        hooks.hook_drops(patches, self._dropped)
        hooks.hook_mocks(patches, self._excuse, self._made_by_mock)
        hooks.hook_stubs(patches, self._stubbed.add)
        hooks.hook_job_results(patches, self._made_by_job)
        hooks.hook_anyio_results(patches, self._made_for_task)
        hooks.hook_early_cancels(patches, self._excuse)
        self.session.loops.each_class(lambda cls: hooks.hook_logged_tasks(patches, cls, self._task_logged))
        self.session.loops.each_class(lambda cls: hooks.track_in_loops(patches, cls, lambda: self._is_on))

    def opened(self, watch: Watch) -> None:
        if self.name not in watch.kinds:
            return
        if not self._is_on:
            self._is_on = True
            gc.callbacks.append(self._around_collection)
        if self._tracked is None and hooks.track():
            self._tracked = get_ident()

    def closed(self, watch: Watch) -> None:
        self._searched.pop(watch, None)
        if not self._is_on or self.session.wanting(self.name):
            return
        self._is_on, self._notes, self._collecting = False, {}, None
        if self._around_collection in gc.callbacks:
            gc.callbacks.remove(self._around_collection)
        if self._tracked == get_ident():
            hooks.untrack()
        self._tracked = None

    def after_test(self, test: Owner) -> None:
        key = _key_of(test)
        self._tests[key] = None if key in self._tests and test.enabled else test
        if test.failed or test.allow or not test.enabled:
            self._may_hold_excused = True

    def settle(self, is_due: Callable[[Owner], bool], loop: object, when: str) -> None:
        """Excuse what the tasks that have just been reported hold."""
        reported: set[int] = set()
        for watch in self.session.watches if self._is_on else ():
            if len(watch.findings) > (searched := self._searched.get(watch, 0)):
                reported.update(finding.serial for finding in watch.findings[searched:])
                self._searched[watch] = len(watch.findings)
        if reported:
            origins = (each for each in self.session.origins.tasks.since(min(reported) - 1) if each.serial in reported)
            self._excuse([part for each in origins if (task := each()) is not None for part in hooks.parts_of(task)])

    def conclude(self, nobody: Owner) -> None:
        if self.name not in nobody.watch.kinds:
            return
        if not hooks.is_hooked():
            self.session.patches.blind("unawaited coroutines, since the hook on Python's warning is dead")
        gc.collect()  # for those in reference cycles

    # What the hooks learn before a drop.

    def _excuse(self, values: Iterable[object]) -> None:
        for coroutine in hooks.unstarted_among(values) if self._is_on else ():
            self._notes[id(coroutine)] = _Note(coroutine.cr_origin, coroutine.cr_code)

    def _task_logged(self, parts: Iterable[object]) -> None:
        self._excuse(parts)
        if self._collecting == get_ident():
            self._has_collected_a_task = True

    def _made_by_mock(self, coroutine: Any) -> None:
        """Its `cr_origin` names only a line of `unittest.mock`. `create_autospec` adds a frame that has no file."""
        lines = tuple(place for place in self._lines_from(getframe(1)) if place.code.co_filename != "<string>")
        self._note(coroutine, self.session.origins.answering(), lines)

    def _made_by_job(self, coroutine: Any) -> None:
        """Its thread notes no `cr_origin`, and the line to change is the one that submitted the job."""
        if (job := self.session.origins.of_this_thread()) is not None:
            self._note(coroutine, self.session.origins.answering(), job.lines)

    def _made_for_task(self, coroutine: Any, task: Any) -> None:
        frames = [frame for frame in stacks.of_coroutine(task.get_coro()) if role_of(frame) == USER]
        self._note(coroutine, self.session.origins.answering(task), tuple(map(Place.of, reversed(frames))))

    def _note(self, coroutine: Any, owners: Owners, lines: tuple[Place, ...]) -> None:
        if self._is_on:
            self._notes[id(coroutine)] = _Note(coroutine.cr_origin, coroutine.cr_code, owners, lines)

    # Drops.

    def _around_collection(self, phase: str, info: dict[str, int]) -> None:
        """A collection finalises a task and the coroutines in its variables in any order, so report only at its end."""
        self._collecting = get_ident() if phase == "start" else None
        if phase == "start":
            self._has_collected_a_task = False
            return
        if info["generation"] == _OLDEST:
            self._may_hold_excused = False
        if self._collected:
            reports, self._collected = self._collected, []
            with self.session.contain:
                for report in () if self._has_collected_a_task else reports:
                    report()

    def _dropped(self, coroutine: Any, frame: FrameType | None) -> hooks.Report | None:
        if not self._is_on or hooks.is_from_mock_without_spec(coroutine):
            return None
        origin = Origin.without_site(self, ())
        origin.owners, origin.lines = self._blame(coroutine, frame)
        if not origin.owners or _is_a_librarys_own(target := names.of_coroutine(coroutine), origin):
            return None
        report = functools.partial(findings.report, self.name, origin, Details(target))
        return lambda: self._collected.append(report) if self._collecting == get_ident() else report()

    def _blame(self, coroutine: Any, frame: FrameType | None) -> tuple[Owners, tuple[Place, ...]]:
        made_at, note = coroutine.cr_origin, self._notes.pop(id(coroutine), None)
        if note is not None and note.made_at is made_at and note.code is coroutine.cr_code:
            return note.owners, note.lines
        if made_at and self._stubbed and not self._stubbed.isdisjoint(makers.receivers(*made_at[0])):
            return (), ()
        is_collected = self._collecting == get_ident()
        if not is_collected and frame is not None and role_of(frame) == USER and hooks.is_discarding(frame):
            return self.session.origins.answering(), self._lines_from(frame)
        if (test := made_at and self._test_with(made_at[0][0], made_at[0][2])) and (is_collected or test.ended):
            return (test,) if test.enabled else (), makers.led_by((), *made_at[0])
        if is_collected:
            if self._may_hold_excused or not self.session.origins.ambient:
                return (), ()
            runs = [watch for watch in self.session.watches if watch.whole_run]
            return tuple(map(Owner, runs[-1:])), makers.led_by((), *made_at[0]) if made_at else ()  # blamed on no test
        owners = self.session.origins.answering()
        if made_at is None and hooks.is_tracking():  # it is from another thread, or older than any block
            owners = tuple(owner for owner in owners if owner.watch.whole_run)
        lines = self._lines_from(frame)
        return owners, (makers.led_by(lines, *made_at[0]) if made_at else lines) or self._lines_of_starter(frame)

    def _test_with(self, file: str, function: str) -> Owner | None:
        """The running test if it has this function, or else the one test that had."""
        key = os.path.basename(file), function
        running = (owner.lead for owner in self.session.origins.ambient if _key_of(owner.lead) == key)
        return next(running, None) or self._tests.get(key)

    def _lines_from(self, frame: FrameType | None) -> tuple[Place, ...]:
        origin, loop = Origin(self), running_loop()
        self.session.origins.sites.note(origin, frame, loop, loop is not None)
        return origin.lines

    def _lines_of_starter(self, frame: FrameType | None) -> tuple[Place, ...]:
        """For an async function that was used as a thread's target or as a callback."""
        origins, loop = self.session.origins, running_loop()
        if loop is None:
            starter = origins.of_this_thread()
        elif (task := current_task(loop)) is None:
            starter = self._registrations.running(frame)
        else:
            starter = origins.tasks.of(task)
        return () if starter is None else starter.lines


def _is_a_librarys_own(target: names.Target, origin: Origin) -> bool:
    """Whether a library has called one of its own functions, so that the user has no line to change."""
    if not origin.lines or origin.lines[0].module.partition(".")[0] != target.function.partition(".")[0]:
        return False
    return not any(owner.watch.own.holds(origin.lines[0].code.co_filename) for owner in origin.owners or ())


def _key_of(test: Owner) -> tuple[str, str | None]:
    return (test.test_file or "").rpartition("/")[2], test.function
