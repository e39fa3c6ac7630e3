"""One trial: cancels a task at one await, lets the calls unwind, and sees what they have left."""

import contextlib
import threading
from asyncio import CancelledError, all_tasks
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, NamedTuple

from leakguard._cpython import loops, timers
from leakguard._cpython.places import Place
from leakguard._cpython.real import Real
from leakguard._model import DEFAULT_GRACE, Leak
from leakguard._trials import Rerun, Result
from leakguard._trials.cancellation import hooks, reach, tracing, waits
from leakguard._trials.cancellation.awaits import Await, is_in_handler
from leakguard._trials.cancellation.calls import Call, function_of
from leakguard._trials.cancellation.probes import Plan, Probe
from leakguard._trials.cancellation.takings import Duty, Started, StateTaking, Taking
from leakguard._trials.cancellation.waits import Wait

Moment = Literal["waiting", "arrived"]

_QUICK_TICKS = 50  # after these, each iteration of the loop sleeps for a millisecond
_TEST_ENDS_IN = 0.05
_KEPT_DEPTH = 8
_SLOW = "a call that was cancelled did not end in time"
_NEXT_STEPS = {
    Duty.RETURNS: "give it back in an `except BaseException` that raises again",
    Duty.ENTERS: "give it back in an `except BaseException` that raises again, since __aexit__ will not run",
}
_IN_CLEANUP = "give it back before the await in the cleanup, or shield that await"


class Cancel(NamedTuple):
    """The spec of a trial."""

    plan: Plan
    is_repeated: bool
    moment: Moment
    reported: frozenset[Hashable] = frozenset()


def key_of(leak: Leak) -> Hashable:
    return leak.function, leak.origin


@dataclass
class _Unwinding:
    """What one call has done since the cancellation."""

    call: Call
    place: Await
    cancelled_at: Place | None = None  # set once CancelledError has reached it
    error: BaseException | None = None  # the latest that has reached it
    has_run = False
    has_cleaned_up = False  # it has run a line of a `finally` or an `except`
    has_awaited_cleanup = False
    has_moved_on = False  # to an await that is no cleanup
    has_retried = False  # that await is the one at which it was cancelled
    returned = False

    @property
    def swallowed(self) -> bool:
        """One that raises CancelledError in the end has only put it off."""
        return self.has_retried and not (self.call.is_over and not self.returned and type(self.error) is CancelledError)


class Trial(Probe):
    def __init__(self, rerun: Rerun, spec: Cancel) -> None:
        labels = frozenset(str(name[1]) for _, name in spec.plan.duties if name[0] == "state")
        super().__init__(rerun, spec.is_repeated, spec.plan.target.functions, labels)
        self.wants_lines = bool(labels)
        self.has_cancelled = False
        self.is_closed = False  # the test is over, though its loop may run again
        self.result: Result | None = None
        self._spec = spec
        self._is_judged = threading.Event()
        self._unwindings: dict[FrameType, _Unwinding] = {}  # innermost first
        self._awaits_cancelled_task = False
        self._left: list[tuple[_Unwinding, Taking, Duty]] = []

    def wants(self, place: Await) -> bool:
        return not (self.has_cancelled or self.is_closed) and place == self._spec.plan.target.place

    def schedule(self, task: Any, awaited: Any, check: Any) -> None:
        # After `other.cancel()`, a CancelledError from awaiting `other` is expected, and is rightly swallowed.
        self._awaits_cancelled_task = any(each.cancelling() for each in all_tasks(task.get_loop()))
        if self._spec.moment == "waiting":
            super().schedule(task, awaited, check)
        elif awaited is not None:
            awaited.add_done_callback(check)  # it runs just before the task's own wakeup

    def reached(self, place: Await, wait: Wait, awaited: Any) -> None:
        calls = self.calls_of(wait)
        self.follow_only(calls)
        self._unwindings = {call.frame: _Unwinding(call, Await.of(call.frame)) for call in calls}
        self.has_cancelled = True
        top = wait.tasks[-1]
        top.cancel()
        self.rerun.extend()
        self._each_iteration(top.get_loop(), self._follow(top))

    def raised(self, frame: FrameType, error: BaseException) -> None:
        if (unwinding := self._unwindings.get(frame)) is not None and not isinstance(error, StopIteration):
            unwinding.error = error
            if isinstance(error, CancelledError):
                unwinding.cancelled_at = unwinding.cancelled_at or unwinding.call.waits_at or Place.of(frame)

    def line(self, frame: FrameType) -> None:
        if not self.has_cancelled:
            super().line(frame)
        elif (unwinding := self._unwindings.get(frame)) is not None:
            unwinding.has_run = True
            unwinding.has_cleaned_up |= is_in_handler(frame.f_code.co_filename, frame.f_lineno)

    def suspended(self, frame: FrameType, awaited: object) -> None:
        super().suspended(frame, awaited)
        if (unwinding := self._unwindings.get(frame)) is None or not unwinding.has_run:
            return
        if (place := Await.of(frame)).is_cleanup:
            unwinding.has_awaited_cleanup = True
        else:
            unwinding.has_moved_on = True
            is_retry = place == unwinding.place and unwinding.cancelled_at is not None
            unwinding.has_retried |= is_retry and not self._awaits_cancelled_task

    def ended(self, frame: FrameType, returned: bool, value: object) -> None:
        super().ended(frame, returned, value)
        if (unwinding := self._unwindings.get(frame)) is not None:
            unwinding.returned = returned

    def await_verdict(self) -> None:
        """For a test whose loop runs in another thread: its teardown must not come first."""
        if self.has_cancelled:
            self._is_judged.wait(2 * self._patience + 1)

    @property
    def _patience(self) -> float:
        return DEFAULT_GRACE + 2 * self._spec.plan.seconds

    def _each_iteration(self, loop: Any, steps: Generator[None]) -> None:
        """Advance `steps` once in each iteration of the loop. That needs no timer, so a frozen clock is no obstacle."""

        def tick(count: int) -> None:
            if count > _QUICK_TICKS:
                Real.sleep(0.001)
            with self.rerun.session.contain:
                if self.is_closed:
                    steps.close()
                for _ in steps:
                    loop.call_soon(tick, count + 1)
                    break

        tick(0)

    def _until(self, is_done: Callable[[], bool], seconds: float) -> Iterator[None]:
        deadline = Real.clock() + seconds
        while not is_done() and Real.clock() < deadline:
            yield

    def _follow(self, top: Any) -> Generator[None]:
        loop, phase = top.get_loop(), self.rerun.phase
        with _kept_running(loop):
            yield
            for _ in self._until(self._has_unwound, self._patience):
                if self.is_repeated and hooks.wait_state(top) == "waiting" and not hooks.is_in_shielded_scope(top):
                    top.cancel()
                yield
            self.rerun.extend()
            if self._has_unwound():
                self._left = list(self._leftovers())
                self._drop_variables()
            suspects = [each for each in self._left if key_of(self._leak_of(*each)) not in self._spec.reported]
            for _ in self._until(lambda: not any(self._is_left(*each) for each in suspects), self._patience):
                yield
                if self._is_still(loop):
                    break
            self._conclude(top)
        yield from self._until(lambda: self.rerun.phase != phase, _TEST_ENDS_IN)
        if self.rerun.phase == phase:
            self._end_test(loop)

    def _is_still(self, loop: Any) -> bool:
        """Whether nothing can happen in time that would give a leftover back."""
        if threading.active_count() > 1 or any(taking.name[0] == "process" for _, taking, _ in self._left):
            return False
        is_idle = loops.is_busy(loop) is False and loops.waits_only_for_timers(loop)
        return is_idle and timers.next_in(loop) > self._patience

    def _has_unwound(self) -> bool:
        return all(each.call.is_over for each in self._unwindings.values())

    def _drop_variables(self) -> None:
        """The traceback would keep them until the test ends, and with them a generator whose `finally` is due."""
        for frame in self._unwindings:
            with contextlib.suppress(RuntimeError):
                frame.clear()

    def _leftovers(self) -> Iterator[tuple[_Unwinding, Taking, Duty]]:
        """Each is put down to the innermost call that has a duty for it."""
        settled = set()
        for unwinding in self._unwindings.values():
            call = unwinding.call
            for taking in call.held.values() if unwinding.cancelled_at is not None else ():
                duty = self._spec.plan.duties.get((function_of(call.frame), taking.name))
                if duty is None or taking.identity in settled or (isinstance(taking, Started) and taking.is_shielded):
                    continue
                if duty in _NEXT_STEPS and unwinding.returned:
                    continue
                if isinstance(taking, Started) and duty in (Duty.RETURNS, Duty.WAITS_FOR):
                    roots = [*call.reach.roots, *call.reach.module.values()]
                    is_kept = not taking.is_lent() and taking.is_among(reach.held_by(roots, _KEPT_DEPTH))
                    if is_kept and duty is Duty.RETURNS:
                        continue  # for a later `close`
                    if duty is Duty.WAITS_FOR and (
                        is_kept or any(each.has_cleaned_up for each in self._unwindings.values())
                    ):
                        duty = Duty.GIVES_BACK  # it may have been asked to stop in some other way
                settled.add(taking.identity)
                yield unwinding, taking, duty

    def _is_left(self, unwinding: _Unwinding, taking: Taking, duty: Duty) -> bool:
        if isinstance(taking, Started) and duty is Duty.WAITS_FOR:
            return not taking.is_stopped()
        return taking.is_out()

    def _conclude(self, top: Any) -> None:
        tracing.stop()
        left = [each for each in self._left if self._is_left(*each)]
        tasks = {taking.identity for _, taking, _ in left}
        leaks: dict[Hashable, Leak] = {}
        # Of what one line took, a thing says more than state does, and a short path more than a long one.
        for each in sorted(left, key=lambda each: each[1].label.count(".") if isinstance(each[1], StateTaking) else -1):
            parent = each[1].parent if isinstance(each[1], Started) else None
            if parent is None or parent.identity not in tasks:
                leaks.setdefault(key_of(leak := self._leak_of(*each)), leak)
        unwindings = self._unwindings.values()
        swallowed = [self._swallowing(each) for each in unwindings if each.swallowed][:1]
        is_slow = not (self._has_unwound() or any(each.has_moved_on for each in unwindings))
        is_slow = is_slow and any(each.cancelled_at or each.call.task is top for each in unwindings)
        origin = self.rerun.session.origins.tasks.of(top)
        is_shared = origin is None or origin.serial < self.rerun.since
        self.result = Result(
            leaks=(*leaks.values(), *swallowed),
            untried=_SLOW if is_slow else None,
            spoiled=bool(left) or is_shared or not self._has_unwound(),
        )
        self.rerun.deliver(self.result)
        self.rerun.hurry()
        self._is_judged.set()

    def _leak_of(self, unwinding: _Unwinding, taking: Taking, duty: Duty) -> Leak:
        frame = self.rerun.watch.frames.of
        assert unwinding.cancelled_at is not None
        origin = frame(taking.place)
        is_in_cleanup = self.is_repeated and (unwinding.place.is_cleanup or unwinding.has_awaited_cleanup)
        return Leak(
            kind="cancellation",
            function=unwinding.cancelled_at.function,
            origin=origin,
            created_by=origin,
            callers=tuple(each for each in map(frame, filter(None, [taking.own_line])) if each != origin),
            cancelled_at=frame(unwinding.cancelled_at),
            left=f"{taking.words()} at {origin._short_file}:{origin.line}",
            likely_fix=_IN_CLEANUP if is_in_cleanup else _NEXT_STEPS.get(duty) or _next_step(taking),
        )

    def _swallowing(self, unwinding: _Unwinding) -> Leak:
        assert unwinding.cancelled_at is not None
        at = self.rerun.watch.frames.of(unwinding.cancelled_at)
        return Leak(
            kind="cancellation",
            function=at.function,
            origin=at,
            created_by=at,
            cancelled_at=at,
            left=f"the call itself, which swallowed the cancellation and waited again at {at._short_file}:{at.line}",
            likely_fix="let CancelledError through: catch Exception, or raise it again",
        )

    def _end_test(self, loop: Any) -> None:
        """The test may be waiting for a result that will now never come."""
        for task in all_tasks(loop):
            origin = self.rerun.session.origins.tasks.of(task)
            is_tests = origin is not None and origin.root and origin.serial > self.rerun.since
            if (
                is_tests
                and not task.cancelling()
                and not waits.is_cleaning_up(waits.frames_of(task), self.rerun.is_product)
            ):
                task.cancel()


def _next_step(taking: Taking) -> str | None:
    """None leaves the kind's own advice, which is for a task."""
    return None if isinstance(taking, Started) and taking.kind.name == "task" else "give it back in a finally"


@contextlib.contextmanager
def _kept_running(loop: Any) -> Iterator[None]:
    """Put off the `stop` that ends `run_until_complete`, since the runner's sweep would cancel what was left."""
    stops: list[None] = []
    loop.stop = lambda: stops.append(None)
    try:
        yield
    finally:
        del loop.stop
        if stops:
            loop.stop()
