"""Finds the steps that hold a loop, without timing each of asyncio's steps.

A timer on each loop notes the time and sets itself again. A thread checks those notes. While one is overdue, the
thread reads the loop's stack, to tell one long step from many short ones and to see where it is. trio has no such
timer, so there an instrument notes when each step begins.
"""

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Callable
from contextvars import Context
from types import FrameType
from typing import Any

from leakguard._core.session import Session
from leakguard._cpython import stacks, trio
from leakguard._cpython.places import LOOP, USER, Place
from leakguard._cpython.real import Real, get_ident
from leakguard._cpython.tasks import current_task
from leakguard._monitor import hooks
from leakguard._monitor.lines import LinePicker
from leakguard._monitor.stalls import LineKey, SeenStep, StallLog

_BEATS = 10  # within the limit, so a step's start is known to a tenth of it. Each costs the loop a wakeup.
_OVERDUE = 3  # periods since the last beat
_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.005, 1.0


class Heartbeat:
    """One thread calls `check`. Any thread may call the rest."""

    def __init__(self, session: Session, limit: float, lines: LinePicker) -> None:
        self._session, self.log = session, StallLog(limit, lines)
        self._period = min(max(limit / _BEATS, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        self._pulses: dict[int, _Pulse] = {}  # by the id of the loop or of trio's runner
        if Heartbeat not in session.shared:  # a patch lasts as long as the session, so its monitors share one
            session.shared[Heartbeat] = []
            hooks.hook_trio_spawns(session.patches, functools.partial(_trio_spawning, session.shared[Heartbeat]))
        session.shared[Heartbeat].append(self)
        self.watch_trio(trio.current_runner())

    def watch(self, loop: Any, thread: int | None = None) -> None:
        if not isinstance(pulse := self._pulses.get(id(loop)), _TimerPulse) or pulse.loop() is not loop:
            self._pulses[id(loop)] = _TimerPulse(loop, thread or hooks.thread_running(loop), self._period, self.log)

    def watch_trio(self, runner: Any) -> None:
        """On the runner's thread."""
        if runner is not None and ((pulse := self._pulses.get(id(runner))) is None or pulse.is_closed()):
            self._pulses[id(runner)] = _TrioPulse(runner, self._period, self.log)

    def stop(self) -> None:
        self._session.shared[Heartbeat].remove(self)
        for pulse in self._pulses.copy().values():
            pulse.is_stopped = True

    def held_now(self) -> list[LineKey | None]:
        steps = (pulse.step for pulse in self._pulses.copy().values())
        return [step.reported_at for step in steps if step is not None and step.ended is None]

    def check(self) -> float:
        """Returns the seconds until the next check is due."""
        for loop, thread in self._session.loops.running_elsewhere():
            self.watch(loop, thread)
        due = []
        for key, pulse in self._pulses.copy().items():
            if pulse.is_closed():
                pulse.end_step()
                self._pulses.pop(key, None)
            else:
                due.append(pulse.check())
        return max(min(due, default=(_OVERDUE - 1) * self._period), self._period / 2)


def _trio_spawning(heartbeats: list[Heartbeat], runner: object) -> None:
    for heartbeat in heartbeats:
        heartbeat.watch_trio(runner)


class _Pulse:
    """What is known of one loop."""

    def __init__(self, thread: int | None, period: float, log: StallLog) -> None:
        self._thread, self._period, self._log = thread, period, log
        self.step: SeenStep | None = None
        self.is_stopped = False

    def is_closed(self) -> bool:
        raise NotImplementedError

    def check(self) -> float:
        """Returns the seconds until the next check is due."""
        raise NotImplementedError

    def end_step(self) -> None:
        step, self.step = self.step, None
        if step is not None and step.ended is not None:
            self._log.extend(step, min(step.ended, step.last_seen + self._period))

    def _note_progress(self, now: float) -> None:
        """On the loop's thread."""
        if (step := self.step) is not None and step.ended is None:
            step.ended = now


class _TimerPulse(_Pulse):
    def __init__(self, loop: Any, thread: int | None, period: float, log: StallLog) -> None:
        super().__init__(thread, period, log)
        self.loop = weakref.ref(loop)
        self._beat_at = self._set_at = self._checked_at = Real.clock()
        self._has_beaten = self._is_set = False
        self._cpu_clock: int | None = None
        self._cpu_used = 0.0
        if thread == get_ident():
            self._meet_this_thread()

    def is_closed(self) -> bool:
        return (loop := self.loop()) is None or bool(loop.is_closed())

    def check(self) -> float:
        if (loop := self.loop()) is not None and loop.is_running() and not self._is_set:
            self._is_set = True
            self._schedule(self._beat)  # first, since it lets go of the GIL and a step may then keep that
        now, cpu = Real.clock(), self._cpu_since_last_call()
        previous_check, self._checked_at = self._checked_at, now
        if loop is None or not loop.is_running():
            self.end_step()
            self._beat_at = now
            return (_OVERDUE - 1) * self._period
        is_overdue = now - self._beat_at >= (_OVERDUE - 1) * self._period
        identity, stack = _running_step(loop, self._thread) if is_overdue else ((), [])
        earlier = self.step
        if earlier is not None and (earlier.identity != identity or earlier.ended is not None):
            self.end_step()
        # A server's first step loads its app.
        if stack and (self._has_beaten or not _is_importing(stack)):
            if self.step is None:
                # A compiled call that keeps the GIL keeps this thread out too. It shows in the loop thread's CPU time.
                kept_out = now - previous_check if cpu > (now - previous_check) / 10 and _may_keep_gil(stack) else 0
                earliest = previous_check if earlier is not None else now - kept_out - (_OVERDUE + 1) * self._period
                self.step = SeenStep(self._pinned(loop, identity), max(self._beat_at, earliest))
            self._log.observe(self.step, stack, now)
        return self._beat_at + _OVERDUE * self._period - now

    def _pinned(self, loop: Any, identity: tuple[int, ...]) -> tuple[int, ...]:
        """The head of the ready queue is part of a step's identity, so give an empty queue one."""
        if not identity[0]:
            self._schedule(lambda: None)
            if (again := _running_step(loop, self._thread)[0])[1:] == identity[1:]:
                return again
        return identity

    def _beat(self) -> None:
        self._note_progress(now := Real.clock())
        if self._thread != get_ident() or not self._has_beaten:
            self._meet_this_thread()
        # On a loop with a virtual clock, a timer that always set itself again would spin.
        self._is_set = not self.is_stopped and (not self._has_beaten or now - self._set_at > self._period / 2)
        self._beat_at = self._set_at = now
        self._has_beaten = True
        if self._is_set and (loop := self.loop()) is not None:
            loop.call_later(self._period, self._beat)

    def _schedule(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # it has been closed
            if (loop := self.loop()) is not None:
                loop.call_soon_threadsafe(callback, context=Context())

    def _meet_this_thread(self) -> None:
        self._thread = get_ident()
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(self._thread)
        self._cpu_since_last_call()

    def _cpu_since_last_call(self) -> float:
        before = self._cpu_used
        with contextlib.suppress(OSError):  # the thread has ended
            self._cpu_used = time.process_time() if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)
        return self._cpu_used - before


class _TrioPulse(_Pulse):
    """It is also the instrument."""

    def __init__(self, runner: Any, period: float, log: StallLog) -> None:
        super().__init__(get_ident(), period, log)
        self._step_began = None if trio.current_task() is None else Real.clock()
        self._has_ended = False
        runner.instruments.add_instrument(self)

    def before_task_step(self, task: object) -> None:
        self._step_began = Real.clock()

    def after_task_step(self, task: object) -> None:
        self._step_began = None
        if self.step is not None:
            self._note_progress(Real.clock())
        if self.is_stopped:
            sys.modules["trio"].lowlevel.remove_instrument(self)

    def after_run(self) -> None:
        self._has_ended = True

    def is_closed(self) -> bool:
        return self._has_ended

    def check(self) -> float:
        now, began = Real.clock(), self._step_began
        if self.step is not None and self.step.identity != began:
            self.end_step()
        if began is None:
            return _OVERDUE * self._period
        if now - began >= self._period:
            stack = _inside(stacks.of_thread(self._thread), lambda place: place.code.co_name == "unrolled_run")[1]
            if self._step_began == began:
                self.step = self.step or SeenStep(began, began)
                self._log.observe(self.step, stack, now)
        return began + _OVERDUE * self._period - now


def _inside(frames: list[FrameType], is_loop: Callable[[Place], bool]) -> tuple[int, list[Place]]:
    """The depth of the frames that run the loop, and the stack beyond. Empty while the program takes a sample."""
    stack = [*map(Place.of, frames)]
    start = next((index + 1 for index in reversed(range(len(stack))) if is_loop(stack[index])), 0)
    is_sampling = any(place.module == "leakguard._monitor.sampler" for place in stack)
    return (0, []) if is_sampling else (start, stack[start:])


def _running_step(loop: Any, thread: int | None) -> tuple[tuple[int, ...], list[Place]]:
    """What tells the loop's present step from its neighbours, and that step's stack: empty if it is in none."""
    frames = stacks.of_thread(thread)
    head, task = hooks.next_callback_id(loop), current_task(loop)
    start, stack = _inside(frames, lambda place: place.role == LOOP)
    if task is None and not any(place.role == USER for place in stack):
        caller = [*map(Place.of, frames[start - 1 : start])]
        stack = [*caller, *stack] if caller and caller[0].module == "asyncio.events" else []  # a compiled callback
    # uvloop runs timers and readers without its queue, so these are told apart by their frames.
    return (head, id(task), id(frames[start]) if task is None and frames[start:] else 0), stack


def _may_keep_gil(stack: list[Place]) -> bool:
    """False for the loop's own callbacks, in which a late check finds it. One frame alone runs a compiled callback."""
    return len(stack) == 1 or any(place.role == USER for place in stack)


def _is_importing(stack: list[Place]) -> bool:
    return any(place.module.startswith("importlib") for place in stack)
