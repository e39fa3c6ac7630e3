"""Follows single calls of product coroutines, and notes what each takes in its own steps."""

import collections
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from leakguard._core.kind import Loan
from leakguard._core.ledger import Origin, next_serial
from leakguard._cpython.places import Place
from leakguard._cpython.real import get_ident
from leakguard._kinds._executors import Jobs
from leakguard._trials import Rerun
from leakguard._trials.cancellation import hooks, takings
from leakguard._trials.cancellation.reach import Reach
from leakguard._trials.cancellation.state import ReachedState, Reading, Slot, changes
from leakguard._trials.cancellation.takings import Borrowed, Started, StateTaking, Taking
from leakguard._trials.cancellation.tracing import TraceListener

_MOST_READINGS = 500  # for one call. After that, only its end is read.

Function = tuple[str, int]  # its file and first line


def function_of(frame: FrameType) -> Function:
    return frame.f_code.co_filename, frame.f_code.co_firstlineno


class TracedCall:
    """State is read as each of its steps begins and ends, so what other tasks do meanwhile is not counted."""

    def __init__(self, rerun: Rerun, frame: FrameType, labels: frozenset[str] | None) -> None:
        self.frame, self.task = frame, hooks.running_task()
        self.reach = Reach(frame, rerun.watch.own.holds)
        self.held: dict[object, Taking] = {}  # by identity: what it has taken, and has not given back
        self.given_back: list[Taking] = []
        self.thread: int | None = None  # set while it runs
        self.waits_at: Place | None = None
        self.is_over = False
        self.is_overlapped = False  # another thread has run product code since the last reading
        self.has_run: set[CodeType] = {frame.f_code}  # with the functions that it has called, while lines are traced
        self._rerun, self._session = rerun, rerun.session
        self._line = self._own_line = Place.of(frame)  # the first may be a callee's
        self._state = ReachedState(self.reach.namespaces, labels)
        self._reading: Reading | None = None  # set while it runs
        self._changes: dict[Slot, float] = {}
        self._readings = 0
        self._since = self._step_since = next_serial()
        self._started: dict[int, Started] = {}  # by serial
        self._loans: collections.Counter[object] = collections.Counter(
            map(takings.key_of, takings.loans(self._session))
        )

    def resume(self) -> None:
        if self.thread is None:
            self.thread, self.task, self._step_since = get_ident(), hooks.running_task(), next_serial()
            if self._reading is None:
                self._reading = self._state.read()

    def reach_line(self, frame: FrameType) -> None:
        if self._readings < _MOST_READINGS // 2:
            self._read_state()
        self._line, self._own_line = Place.of(frame), Place.of(self.frame)

    def pause(self, loans: list[Loan], *, is_last: bool = False) -> None:
        if self.thread is not None and (is_last or self._readings < _MOST_READINGS):
            self._read_state()
            self._read_things(loans)
            if is_last or self._readings < _MOST_READINGS:
                self._reading = None
        self.thread, self.is_over = None, is_last

    def _read_state(self) -> None:
        before, after = self._reading or {}, self._state.read()
        self._reading, self._readings = after, self._readings + 1
        is_overlapped, self.is_overlapped = self.is_overlapped, False
        for slot, old, new in changes(before, after):
            if is_overlapped and slot not in self.held:
                continue  # it may be the other thread's doing
            self._changes[slot] = change = self._changes.get(slot, 0) + (new - old)
            if not change:
                self._give_back(slot)
            elif slot not in self.held:
                self._take(StateTaking(self._state, slot, old, new, self._line), self._own_line)

    def _take(self, taking: Taking, own_line: Place | None) -> None:
        self.held[taking.identity], taking.own_line = taking, own_line

    def _own_line_among(self, lines: tuple[Place, ...]) -> Place | None:
        return next((line for line in lines if line.code is self.frame.f_code), None)

    def _give_back(self, identity: object) -> None:
        if (taking := self.held.pop(identity, None)) is not None:
            self.given_back.append(taking)

    def _read_things(self, loans: list[Loan]) -> None:
        for started in self._newly_started():
            self._started[started.origin.serial] = started
            self._take(started, self._own_line_among(started.origin.lines))
        for each in self._started.values():
            if each.kind.name == "task" and not each.thing.done():
                each.is_shielded |= hooks.is_shielded(each.thing)
        counts: collections.Counter[object] = collections.Counter(map(takings.key_of, loans))
        for loan in loans:
            key, line = takings.key_of(loan), self._own_line_among(loan.lines)
            if line and loan.holder is self.task and counts[key] > self._loans[key] and key not in self.held:
                label = self.reach.labels.get(id(loan.source))
                self._take(Borrowed(self._session, loan, self._product_line(loan.lines), label, self._loans[key]), line)
        for taking in list(self.held.values()):
            is_over = isinstance(taking, Borrowed) and counts[taking.identity] <= self._loans[taking.identity]
            if is_over or (isinstance(taking, Started) and not taking.is_out()):
                self._give_back(taking.identity)

    def _newly_started(self) -> Iterator[Started]:
        """What its task has started in this step, and what the tasks that it started have started."""
        tasks = self._session.origins.tasks
        own = tasks.of(self.task)
        kinds = [each for each in self._session.living if each.name != "thread" and not isinstance(each, Jobs)]
        found = [(origin, kind) for kind in kinds for origin in kind.since(self._since) if origin.serial > self._since]
        for origin, kind in sorted(found, key=lambda each: each[0].serial):
            if origin.serial in self._started or origin() is None:
                continue
            if own is not None and origin.parent == own.serial and origin.serial > self._step_since:
                yield Started(kind, origin, self._product_line(origin.lines), None)
            elif (parent := self._started.get(origin.parent)) is not None:
                yield Started(kind, origin, self._product_line(origin.lines, parent.place), parent)

    def _product_line(self, lines: tuple[Place, ...], otherwise: Place | None = None) -> Place:
        found = (line for line in lines if self._rerun.is_product(line.code.co_filename))
        return next(found, otherwise or Place.of(self.frame))

    def note_waits(self, awaited: Any) -> None:
        """Mark the tasks of its own that it is about to wait for."""
        for each in self._started.values():
            if each.kind.name == "task" and each.parent is None and self._is_by_product(each.origin):
                each.is_waited_for |= hooks.leads_to(each.thing, awaited)

    def _is_by_product(self, origin: Origin) -> bool:
        return bool(origin.lines) and self._rerun.is_product(origin.lines[0].code.co_filename)


class CallTracker(TraceListener):
    """Keeps a `TracedCall` for each call of some functions."""

    def __init__(self, rerun: Rerun, functions: frozenset[Function], labels: frozenset[str] | None = None) -> None:
        """With `labels`, it reads only that state, and finds the line that changes it."""
        super().__init__(rerun)
        self.functions = functions
        self.calls: dict[FrameType, TracedCall] = {}
        self._labels = labels
        self._thread = 0  # the last to be heard from
        self._waiting: dict[object, list[TracedCall]] = {}  # by task

    def _running(self) -> list[TracedCall]:
        return [call for call in list(self.calls.values()) if call.thread == get_ident()]

    def _note_thread(self) -> None:
        """After a switch of threads, no call that is in mid-step can tell its own changes from the others'."""
        if self._thread != get_ident():
            self._thread = get_ident()
            for call in list(self.calls.values()):
                call.is_overlapped = call.thread is not None

    def resumed(self, frame: FrameType, is_product: bool) -> bool:
        if is_product:
            self._note_thread()
        # An exception that is thrown into a task resumes only the innermost frame, so any frame marks the step.
        for call in self._waiting.pop(hooks.running_task(), ()) if self._waiting else ():
            call.resume()
        if frame not in self.calls and function_of(frame) in self.functions and hooks.running_task() is not None:
            self.calls[frame] = TracedCall(self.rerun, frame, self._labels)
        if (own := self.calls.get(frame)) is not None:
            own.resume()
        return is_product or bool(self.calls)

    def line(self, frame: FrameType) -> None:
        self._note_thread()
        for call in self._running() if self.wants_lines else ():
            call.has_run.add(frame.f_code)
            if self._labels:
                call.reach_line(frame)

    def suspended(self, frame: FrameType, awaited: object) -> None:
        task = hooks.running_task()
        if calls := [call for call in self._running() if call.task is task]:
            self._waiting[task], loans = calls, takings.loans(self.rerun.session)
            for call in calls:
                call.pause(loans)
                call.note_waits(awaited)
        if (own := self.calls.get(frame)) is not None:
            own.waits_at = Place.of(frame)

    def yielded(self, frame: FrameType) -> None:
        if (call := self.calls.get(frame)) is not None:
            call.pause(takings.loans(self.rerun.session))

    def ended(self, frame: FrameType, returned: bool, value: object) -> None:
        if (call := self.calls.pop(frame, None)) is not None:
            call.pause(takings.loans(self.rerun.session), is_last=True)
