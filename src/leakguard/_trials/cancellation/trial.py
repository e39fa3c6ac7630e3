"""One trial: cancels a task at one await, lets the calls unwind, and sees what they have left."""

import contextlib
import threading
from asyncio import CancelledError, all_tasks
from collections.abc import Callable, Generator, Hashable, Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

from leakguard._cpython import loops, timers
from leakguard._cpython.places import Place
from leakguard._cpython.real import Real
from leakguard._model import DEFAULT_GRACE
from leakguard._trials import Rerun, Result
from leakguard._trials.cancellation import hooks, leftovers, tracing, waits
from leakguard._trials.cancellation.awaits import Await, is_in_handler
from leakguard._trials.cancellation.leftovers import Leftover, Unwinding
from leakguard._trials.cancellation.probes import Plan, Probe
from leakguard._trials.cancellation.waits import Wait

Moment = Literal["waiting", "arrived"]

_QUICK_TICKS = 50  # after these, each iteration of the loop sleeps for a millisecond
_TEST_ENDS_IN = 0.05
_SLOW = "a call that was cancelled did not end in time"


class Cancel(NamedTuple):
    """The spec of a trial."""

    plan: Plan
    is_repeated: bool
    moment: Moment
    reported: frozenset[Hashable]  # the keys of the findings so far, which need not be waited for


class Trial(Probe):
    def __init__(self, rerun: Rerun, spec: Cancel) -> None:
        labels = frozenset(str(name[1]) for _, name in spec.plan.duties if name[0] == "state")
        super().__init__(rerun, spec.is_repeated, spec.plan.target.functions, labels)
        self.wants_lines = bool(labels)
        self.has_waited = self.has_cancelled = False
        self.is_closed = False  # the test is over, though its loop may run again
        self.result: Result | None = None
        self._spec = spec
        self._is_judged = threading.Event()
        self._unwindings: dict[FrameType, Unwinding] = {}  # innermost first
        self._awaits_cancelled_task = False
        self._left: list[Leftover] = []

    def wants(self, place: Await) -> bool:
        return not (self.has_cancelled or self.is_closed) and place == self._spec.plan.target.place

    def schedule(self, task: Any, awaited: Any, check: Any) -> None:
        self.has_waited = True
        # After `other.cancel()`, a CancelledError from awaiting `other` is expected, and is rightly swallowed.
        self._awaits_cancelled_task = any(each.cancelling() for each in all_tasks(task.get_loop()))
        if self._spec.moment == "waiting":
            super().schedule(task, awaited, check)
        elif awaited is not None:
            awaited.add_done_callback(check)  # it runs just before the task's own wakeup

    def reached(self, place: Await, wait: Wait, awaited: Any) -> None:
        calls = self.calls_of(wait)
        self.follow_only(calls)
        self._unwindings = {call.frame: Unwinding(call, Await.of(call.frame)) for call in calls}
        for each in self._unwindings.values():
            each.was_cancelled_in_cleanup = each.place.is_cleanup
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
            unwinding.was_cancelled_in_cleanup |= self.is_repeated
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
        """Seconds for the calls to unwind, and as many again for something else to give their leftovers back."""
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
        """Wait for the calls to unwind, then for their leftovers to be given back, then for the test to end."""
        loop, phase = top.get_loop(), self.rerun.phase
        with _kept_running(loop):
            yield
            for _ in self._until(self._has_unwound, self._patience):
                if self.is_repeated and hooks.wait_state(top) == "waiting" and not hooks.is_in_shielded_scope(top):
                    top.cancel()
                yield
            self.rerun.extend()
            if self._has_unwound():
                self._left = list(leftovers.find(list(self._unwindings.values()), self._spec.plan.duties))
                self._drop_variables()
            frames = self.rerun.watch.frames
            suspects = [each for each in self._left if leftovers.key_of(each.leak(frames)) not in self._spec.reported]
            for _ in self._until(lambda: not any(each.is_still_out() for each in suspects), self._patience):
                yield
                if self._is_still(loop):
                    break
            self._conclude(top)
        yield from self._until(lambda: self.rerun.phase != phase, _TEST_ENDS_IN)
        if self.rerun.phase == phase:
            self._end_test(loop)

    def _is_still(self, loop: Any) -> bool:
        """Whether nothing can happen in time that would give a leftover back."""
        if threading.active_count() > 1 or any(each.taking.name[0] == "process" for each in self._left):
            return False
        is_idle = loops.is_busy(loop) is False and loops.waits_only_for_timers(loop)
        return is_idle and timers.next_in(loop) > self._patience

    def _has_unwound(self) -> bool:
        return all(each.call.is_over for each in self._unwindings.values())

    def _drop_variables(self) -> None:
        """The traceback would keep them until the test ends, and with them a generator whose `finally` is due."""
        for frame in self._unwindings:
            if not frame.f_code.co_freevars:  # a closure's state is read through its frame
                with contextlib.suppress(RuntimeError):
                    frame.clear()

    def _conclude(self, top: Any) -> None:
        tracing.stop()
        frames, unwindings = self.rerun.watch.frames, self._unwindings.values()
        left = [each for each in self._left if each.is_still_out()]
        swallowed = [leak for each in unwindings if (leak := each.swallowing(frames)) is not None]
        is_slow = not (self._has_unwound() or any(each.has_moved_on for each in unwindings))
        is_slow = is_slow and any(each.cancelled_at or each.call.task is top for each in unwindings)
        origin = self.rerun.session.origins.tasks.of(top)
        is_shared = origin is None or origin.serial < self.rerun.since  # later tests may need the task
        self.result = Result(
            leaks=(*leftovers.leaks_of(left, frames), *swallowed[:1]),
            untried=_SLOW if is_slow or self.rerun.timed_out else None,
            spoiled=bool(left) or is_shared or not self._has_unwound(),
        )
        self.rerun.deliver(self.result)
        self.rerun.hurry()
        self._is_judged.set()

    def _end_test(self, loop: Any) -> None:
        """The test may be waiting for a result that will now never come."""
        for task in all_tasks(loop):
            origin = self.rerun.session.origins.tasks.of(task)
            is_tests = origin is not None and origin.root and origin.serial > self.rerun.since
            is_ending = task.cancelling() or waits.is_cleaning_up(waits.frames_of(task), self.rerun.is_product)
            if is_tests and not is_ending:
                task.cancel()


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
