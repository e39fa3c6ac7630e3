"""Steps of tasks and callbacks that held their loop."""

import math
import weakref
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NamedTuple

from leakguard._core import findings
from leakguard._core.kind import Details, Kind
from leakguard._core.ledger import Origin, Owner, Watch
from leakguard._core.session import Session
from leakguard._cpython import names, trio
from leakguard._cpython.places import USER, Place
from leakguard._kinds import _entries
from leakguard._kinds.blocking import hooks
from leakguard._kinds.blocking.holds import Hold, measure
from leakguard._kinds.blocking.scope import StepScope
from leakguard._kinds.blocking.steps import LongStep, Steps


def kinds(session: Session) -> list[Kind]:
    return [Blocking(session)]


class _Reported(NamedTuple):
    """Where a test has held its loop. One place counts once."""

    function: str
    line: int | None  # None for work that moves from line to line
    fields: dict[str, Any]

    def covers(self, other: "_Reported") -> bool:
        return self.function == other.function and (self.line == other.line or None in (self.line, other.line))


class Blocking(Kind):
    name = "blocking"

    def __init__(self, session: Session) -> None:
        self.session = session
        self._steps: Steps | None = None  # None if a hook point is missing
        self._reported: weakref.WeakKeyDictionary[Owner, list[_Reported]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        self._steps = steps = Steps(self.session.patches, self._took_long)
        self.session.loops.each_class(steps.watch)
        hooks.hook_trio_runs(self.session.patches, self._note_trio)

    def opened(self, watch: Watch) -> None:
        self._set_limit()
        if self._steps is not None and self.name in watch.kinds:
            self._steps.split()  # a block answers only for its own part of the step that it begins in
            if trio.current_runner() is not None:
                self._note_trio()

    def closed(self, watch: Watch) -> None:
        self._set_limit()

    def settle(self, is_due: Callable[[Owner], bool], loop: object, when: str) -> None:
        if self._steps is not None and loop is None and self.session.wanting(self.name):
            self._steps.split()

    def conclude(self, nobody: Owner) -> None:
        if self._steps is not None and self.name in nobody.watch.kinds and not self._steps.is_hooked():
            self.session.patches.blind("blocking steps, since the hook on asyncio's handles is dead")

    def _set_limit(self) -> None:
        if self._steps is not None:
            limits = [watch.options.blocking for watch in self.session.wanting(self.name)]
            self._steps.set_limit(min(limits, default=math.inf))

    def _note_trio(self) -> None:
        for watch in self.session.wanting(self.name):
            is_useless = watch.kinds == {self.name} and not watch.whole_run  # such a block could never fail
            (watch.blind if is_useless else watch.unwatched).add("blocking steps under trio")

    def _took_long(self, step: LongStep) -> None:
        origins, task = self.session.origins, hooks.task_of(step.callback)
        started = None if task is None else origins.tasks.of(task)
        for owner in (step.context or copy_context()).copy().run(origins.answering, task):
            if owner.watch not in self.session.wanting(self.name):
                continue
            scope = StepScope(owner, started, origins.ambient)
            for hold in measure(step, scope.part_of):
                if hold.proved < owner.watch.options.blocking:
                    continue
                is_deliberate = hold.is_for_a_thread and scope.is_tests_own_call(hold.stack, task)
                if not (is_deliberate or (hold.is_wait and scope.has_private_loop(task))):
                    self._report(owner, hold, _details(hold, step.callback, started, scope), started)

    def _report(self, owner: Owner, hold: Hold, details: Details, started: Origin | None) -> None:
        origin = Origin.without_site(self, (owner,))
        if started is not None:
            origin.lines, origin.heritage = started.lines, started.heritage
        fields = findings.fields_of(self.name, origin, details, owner)
        users = [place for place in details.stack if place.role == USER]
        own = [place for place in users if owner.watch.own.holds(place.code.co_filename)]
        frame = owner.watch.frames.of((own or users)[-1]) if users else None
        line = frame.line if frame and hold.on_one_line else None
        new = _Reported(frame.function if frame else details.target.function, line, fields)
        with self.session.convicting:
            known = self._reported.setdefault(owner.lead, [])
            if (same := next((each for each in known if each.covers(new)), None)) is not None:
                same.fields["seconds"] = max(same.fields["seconds"], fields["seconds"])
            else:
                known.append(new)
                findings.add(owner, origin, fields)


def _details(hold: Hold, callback: Any, started: Origin | None, scope: StepScope) -> Details:
    places = [Place(*position) for position in hold.stack]
    if (task := hooks.task_of(callback)) is not None:
        target, stack = _entries.of_task(task, started, places)
    else:
        target, stack = _entries.of_callback(callback, (), places)
    if (called := scope.called_by_body(places)) is not None:  # so that an exemption survives the test's renaming
        target = names.Target(called.function, False)
    return Details(target, task and task.get_name(), stack, more={"seconds": round(hold.seconds, 4)})
