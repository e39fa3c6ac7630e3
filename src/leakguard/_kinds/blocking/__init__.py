"""Steps of tasks and callbacks that held their loop."""

import functools
import math
import weakref
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NamedTuple

from leakguard._core import findings
from leakguard._core.kind import Details, Kind
from leakguard._core.ledger import Origin, Owner, Watch
from leakguard._core.session import Session
from leakguard._cpython.places import RUNNER, USER, Place
from leakguard._kinds import _entries
from leakguard._kinds.blocking.holds import Hold, measure
from leakguard._kinds.blocking.hooks.steps import LongStep, Steps, is_excused, task_of
from leakguard._kinds.blocking.hooks.watchdog import Stack

_UNITTEST_FIXTURES = ("setUp", "asyncSetUp", "tearDown", "asyncTearDown")


def kinds(session: Session) -> list[Kind]:
    return [Blocking(session)]


class _Site(NamedTuple):
    function: str
    line: int | None  # None for work that moves from line to line
    fields: dict[str, Any]

    def covers(self, other: "_Site") -> bool:
        return self.function == other.function and (self.line == other.line or None in (self.line, other.line))


class Blocking(Kind):
    name = "blocking"
    _steps: Steps | None = None

    def __init__(self, session: Session) -> None:
        self.session = session

    def install(self) -> None:
        self._sites: weakref.WeakKeyDictionary[Owner, list[_Site]] = weakref.WeakKeyDictionary()
        self._steps = steps = Steps(self.session.patches, self._took_long)
        self.session.loops.each_class(steps.watch)

    def opened(self, watch: Watch) -> None:
        self.closed(watch)
        if self._steps is not None and self.name in watch.kinds:
            self._steps.cut()  # a block answers only for its own part of the step that it begins in

    def closed(self, watch: Watch) -> None:
        if self._steps is not None:
            limits = [each.options.blocking for each in self.session.wanting(self.name)]
            self._steps.set_least(min(limits, default=math.inf))

    def conclude(self, nobody: Owner) -> None:
        if self._steps is not None and self.name in nobody.watch.kinds and not self._steps.is_hooked():
            self.session.patches.blind("blocking steps, since the hook on asyncio's handles is dead")

    def settle(self, is_due: Callable[[Owner], bool], loop: object, when: str) -> None:
        if self._steps is not None and loop is None and self.session.wanting(self.name):
            self._steps.cut()

    def _took_long(self, step: LongStep) -> None:
        origins, task = self.session.origins, task_of(step.callback)
        started = None if task is None else origins.tasks.of(task)
        for owner in (step.context or copy_context()).copy().run(origins.answering, task):
            if owner.watch in self.session.wanting(self.name):
                is_root = started is not None and (started.root or started.owners is None)
                hold = measure(step, functools.cache(functools.partial(self._counts, owner, is_root)))
                if hold.proved >= owner.watch.options.blocking:
                    self._report(owner, hold, step.callback, started)

    def _counts(self, owner: Owner, is_root: bool, stack: Stack) -> bool:
        """Whether time that was spent here can be a block. `is_root` is true in the task that a runner was given."""
        places = [Place(*position) for position in stack]
        if any(map(is_excused, places)):
            return False
        if not owner.watch.whole_run or owner.function is None:  # a block is put around what is to be checked
            return True
        own = [place for place in places if place.role == USER and owner.watch.own.holds(place.code.co_filename)]
        if not own:
            return not (is_root or any(place.role == RUNNER for place in places))
        bodies = {*_UNITTEST_FIXTURES, *(each.function for each in (owner, *self.session.origins.ambient))}
        *outer, name = own[-1].function.split(".")
        # A plain test has its asynchronous body in a coroutine of its own, which it gives to a runner.
        is_main = is_root and own[-1].function == own[0].function and not bodies.isdisjoint(outer)
        return not (name in bodies or is_main)

    def _report(self, owner: Owner, hold: Hold, callback: Any, started: Origin | None) -> None:
        places = [Place(*position) for position in hold.stack]
        if (task := task_of(callback)) is not None:
            target, stack = _entries.of_task(task, started, places)
        else:
            target, stack = _entries.of_callback(callback, (), places)
        origin = Origin.without_site(self, (owner,))
        if started is not None:
            origin.lines, origin.heritage = started.lines, started.heritage
        details = Details(target, task and task.get_name(), stack, more={"seconds": round(hold.seconds, 4)})
        fields = findings.fields_of(self.name, origin, details, owner)
        users = [place for place in stack if place.role == USER]
        own = [place for place in users if owner.watch.own.holds(place.code.co_filename)]
        frame = owner.watch.frames.of((own or users)[-1]) if users else None
        line = frame.line if frame and hold.on_one_line else None
        site = _Site(frame.function if frame else target.function, line, fields)
        with self.session.convicting:
            known = self._sites.setdefault(owner.lead, [])
            if (same := next((each for each in known if each.covers(site)), None)) is not None:
                same.fields["seconds"] = max(same.fields["seconds"], fields["seconds"])
            else:
                known.append(site)
                findings.add(owner, origin, fields)
