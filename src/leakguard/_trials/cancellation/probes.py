"""The runs that come before the trials: a survey of where tasks wait, and a rehearsal that shows the calls' duties."""

import collections
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from leakguard._cpython.real import Real, RLock
from leakguard._trials import Rerun
from leakguard._trials.cancellation import awaits, hooks, reach, waits
from leakguard._trials.cancellation.awaits import Await
from leakguard._trials.cancellation.calls import CallTracker, Function, TracedCall, function_of
from leakguard._trials.cancellation.takings import Borrowed, Duty, Started, StateTaking, Taking
from leakguard._trials.cancellation.waits import Wait

_MOST_CHECKS = 200  # waits at one await that could not be cancelled, after which it is passed over
_RESULT_DEPTH = 6
_PHASES = ("setup", "call")  # to cancel a wider fixture or a teardown would skip cleanup that later tests rely on

Duties = Mapping[tuple[Function, tuple[object, ...]], Duty]  # by the function and the taking's name


class TrialPoint(NamedTuple):
    """The first wait at one await that a timeout could cancel."""

    place: Await
    covers: frozenset[Await]  # it and the other awaits of product code that the task was in
    functions: frozenset[Function]  # those of the calls that the cancellation would interrupt


class Plan(NamedTuple):
    """What happens to a target's calls if nobody cancels them."""

    target: TrialPoint
    duties: Duties
    arrives: bool  # the await gets a result
    seconds: float  # until the calls have ended
    kept: frozenset[object]  # what an `except` clause might give back: each a taking's key and the clause's await
    owes: bool  # at the await, they hold something that they must give back


class Probe(CallTracker):
    """Finds the first wait that can be cancelled at each await that it `wants`."""

    def __init__(
        self, rerun: Rerun, is_repeated: bool, functions: frozenset[Function], labels: frozenset[str] | None = None
    ) -> None:
        super().__init__(rerun, functions, labels)
        self.is_repeated = is_repeated
        self._lock = RLock()  # loops in two threads can reach one await at once
        self._checks: collections.Counter[Await] = collections.Counter()
        self.places: dict[FrameType, Await] = {}  # where each frame of product code waits, until it goes on
        self._passed: dict[FrameType, set[Await]] = {}

    def wants(self, place: Await) -> bool:
        raise NotImplementedError

    def reached(self, place: Await, wait: Wait, awaited: Any) -> None:
        raise NotImplementedError

    def schedule(self, task: Any, awaited: Any, check: Any) -> None:
        """After the step, when whoever awaits the task has begun to."""
        task.get_loop().call_soon(check)

    def suspended(self, frame: FrameType, awaited: object) -> None:
        super().suspended(frame, awaited)
        if not self.rerun.is_product(frame.f_code.co_filename):
            return
        place = Await.of(frame)
        self.places[frame] = place = place._replace(is_again=True) if place in self._passed.get(frame, ()) else place
        if not self.wants(place):
            return
        if (task := hooks.running_task()) is None or self.rerun.phase not in _PHASES:
            return
        self._checks[place] += 1
        seen = waits.awaiting_frames(frame)

        def check(_: object = None) -> None:
            with self.rerun.session.contain, self._lock:
                if self.wants(place) and not task.done() and self.rerun.phase in _PHASES:
                    wait = waits.wait_of(task, seen, self.rerun.is_product)
                    is_ending = any(each.cancelling() for each in wait.tasks)
                    if not (wait.is_shielded or is_ending or (wait.is_cleanup and not self.is_repeated)):
                        self.reached(place, wait, awaited)

        if self._checks[place] <= _MOST_CHECKS:
            self.schedule(task, awaited, check)

    def line(self, frame: FrameType) -> None:
        super().line(frame)
        if (place := self.places.get(frame)) is not None and frame.f_lineno != place.line:
            self._passed.setdefault(frame, set()).add(self.places.pop(frame))

    def ended(self, frame: FrameType, returned: bool, value: object) -> None:
        super().ended(frame, returned, value)
        self.places.pop(frame, None)
        self._passed.pop(frame, None)

    def calls_of(self, wait: Wait) -> list[TracedCall]:
        return [call for frame in wait.frames if (call := self.calls.get(frame)) is not None]

    def follow_only(self, calls: Iterable[TracedCall]) -> None:
        """Other calls no longer matter, and reading their state takes time."""
        self.functions, self.calls = frozenset(), {call.frame: call for call in calls if not call.is_over}


class SurveyProbe(Probe):
    def __init__(self, rerun: Rerun, is_repeated: bool) -> None:
        super().__init__(rerun, is_repeated, frozenset())
        self.targets: dict[Await, TrialPoint] = {}

    def wants(self, place: Await) -> bool:
        return place not in self.targets

    def reached(self, place: Await, wait: Wait, awaited: Any) -> None:
        covers = frozenset([place, *(self.places.get(frame, place) for frame in wait.own)])
        self.targets[place] = TrialPoint(place, covers, frozenset(map(function_of, wait.frames)))


class _Mark:
    """A target that a rehearsal has reached."""

    def __init__(self, target: TrialPoint, calls: list[TracedCall], awaited: Any) -> None:
        self.target, self.calls, self.awaited = target, calls, awaited
        self.held = {id(taking): taking for call in calls for taking in call.held.values()}
        self.began = self.ended = Real.clock()
        caught = ((error, Await.of(call.frame)) for call in calls for error in awaits.errors_caught_at(call.frame))
        first = next(caught, None)  # the innermost `except` for an ordinary exception
        self.error: type[Exception] | None = first[0] if first else None
        self.handled_at: Await | None = first[1] if first else None


class Rehearsal(Probe):
    """Lets the calls run on, and notes what they give back. With `fails`, the await raises an ordinary exception."""

    def __init__(self, rerun: Rerun, is_repeated: bool, targets: Iterable[TrialPoint], *, fails: bool) -> None:
        self._unreached = {target.place: target for target in targets}
        super().__init__(rerun, is_repeated, self._needed())
        self._fails = fails
        self._marks: list[_Mark] = []
        self._duties: dict[int, Duty] = {}  # by the taking's id
        self._entered: list[tuple[object, Taking]] = []  # what each context manager held once it was entered
        self._lent: list[Taking] = []  # the loans that calls held as they returned an object

    def _needed(self) -> frozenset[Function]:
        return frozenset().union(*(target.functions for target in self._unreached.values()))

    def wants(self, place: Await) -> bool:
        return place in self._unreached

    def reached(self, place: Await, wait: Wait, awaited: Any) -> None:
        self._marks.append(mark := _Mark(self._unreached.pop(place), self.calls_of(wait), awaited))
        self.functions = self._needed()
        self.wants_lines |= any(isinstance(each, StateTaking) and each.is_added_entry for each in mark.held.values())
        if not self._unreached:
            self.follow_only(call for each in self._marks for call in each.calls)
        if self._fails and mark.error is not None:
            hooks.fail_wait(wait.tasks[0], _instance_of(mark.error))

    def resumed(self, frame: FrameType, is_product: bool) -> bool:
        if self.rerun.phase == "teardown":
            self.functions = frozenset()
        return super().resumed(frame, is_product)

    def ended(self, frame: FrameType, returned: bool, value: object) -> None:
        call = self.calls.get(frame)
        super().ended(frame, returned, value)
        if frame.f_code.co_name == "__aexit__":
            manager = _first_argument(frame)
            exited = [taking for entered, taking in self._entered if entered is manager and not taking.is_out()]
            self._duties |= dict.fromkeys(map(id, exited), Duty.ENTERS)
            self._entered = [each for each in self._entered if each[0] is not manager]
        if call is None or not (marks := [mark for mark in self._marks if call in mark.calls]):
            return
        for mark in marks:
            mark.ended = Real.clock()
        for taking in call.held.values():
            if isinstance(taking, Started) and taking.kind.name == "task" and hooks.wait_state(taking.thing) == "woken":
                self._duties[id(taking)] = Duty.GIVES_BACK  # as by setting the event that it waits for
        if returned and frame.f_code.co_name == "__aenter__":
            self._entered += [(_first_argument(frame), taking) for taking in call.held.values()]
        elif returned and not self._fails:
            self._note_result(call, value)

    def _note_result(self, call: TracedCall, value: object) -> None:
        """The caller has the call's arguments already, so what only they lead to is not handed over."""
        handed = reach.held_by([value], _RESULT_DEPTH, not_through=call.reach.roots)
        is_handle = not any(value is root for root in call.reach.roots) and reach.is_users(type(value))
        for taking in call.held.values():
            if value is not None and taking.is_among(handed):
                self._duties[id(taking)] = Duty.RETURNS
            elif isinstance(taking, Borrowed) and taking.is_direct and is_handle:
                self._lent.append(taking)

    def plans(self) -> list[Plan]:
        # A loan that ended after the call had returned an object went with that object.
        self._duties |= {id(taking): Duty.RETURNS for taking in self._lent if not taking.is_out()}
        return [self._plan(mark) for mark in self._marks]

    def _plan(self, mark: _Mark) -> Plan:
        duties, kept, owes = {}, set(), False
        for call in mark.calls:
            given_back = set(map(id, call.given_back))
            for taking in (*call.given_back, *call.held.values()):
                if isinstance(taking, StateTaking) and (id(taking) not in mark.held or _is_work(taking, mark)):
                    continue
                if isinstance(taking, Started) and taking.is_shielded:
                    continue
                duty = self._duties.get(id(taking))
                if id(taking) in given_back:
                    is_waited_for = isinstance(taking, Started) and taking.is_waited_for
                    duty = Duty.WAITS_FOR if is_waited_for else Duty.GIVES_BACK
                if duty is not None:
                    duties[function_of(call.frame), taking.name] = duty
                    owes = owes or id(taking) in mark.held
                elif id(taking) in mark.held and mark.error is not None:
                    kept.add((function_of(call.frame), taking.name, mark.handled_at))
        arrives = mark.awaited is not None and mark.awaited.done() and not mark.awaited.cancelled()
        return Plan(mark.target, duties, arrives, mark.ended - mark.began, frozenset(kept), owes)


def _is_work(taking: StateTaking, mark: _Mark) -> bool:
    """Work left undone: an entry that the next flush will take, or a count of attempts that the next success resets."""
    codes = (code for call in mark.calls for code in call.has_run)
    if taking.is_added_entry:
        return any(taking.attribute in awaits.emptied_by(code) for code in codes)
    return any(awaits.counts_attempts(code, taking.attribute) for code in codes)


def _first_argument(frame: FrameType) -> object:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _instance_of(cls: type[Exception]) -> Exception:
    try:
        return cls()
    except Exception:  # it needs arguments
        return cls.__new__(cls)
