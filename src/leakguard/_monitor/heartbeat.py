"""Finds the steps that hold a loop, without timing any step.

A timer on each loop notes the time and sets itself again. A thread checks those notes. While one is overdue, the
thread reads the loop's stack, to tell one long step from many short ones and to see where it is.
"""

import collections
import contextlib
import time
import weakref
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any, NamedTuple

from leakguard._cpython import stacks
from leakguard._cpython.places import LOOP, USER, Place
from leakguard._cpython.real import Real, get_ident
from leakguard._cpython.tasks import current_task
from leakguard._monitor import hooks
from leakguard._monitor.lines import LinePicker

_BEATS = 10  # within the limit, so a step's start is known to a tenth of it. Each costs the loop a wakeup.
_OVERDUE = 3  # periods since the last beat
_SHORTEST_PERIOD = 0.005
_MOST_LINES = 100


class Stall(NamedTuple):
    """The steps that have held a loop at one line. `stack` is that of the longest."""

    at: Place
    stack: list[Place]
    seconds: float
    times: int
    last_seen: float


class _LongStep:
    def __init__(self, identity: object, began: float) -> None:
        self.identity, self.began, self.last_seen = identity, began, began
        self.lines: collections.Counter[tuple[int, int]] = collections.Counter()  # how often each was seen
        self.stacks: dict[tuple[int, int], tuple[Place, list[Place]]] = {}
        self.reported_at: tuple[int, int] | None = None


class _Pulse:
    """The timer on one loop."""

    def __init__(self, loop: Any, thread: int | None, period: float) -> None:
        self.loop, self.thread, self.period = weakref.ref(loop), thread, period
        self.beat_at = self.checked_at = Real.clock()
        self.first_beat_after_step: float | None = None
        self.has_beaten = self.is_set = self.is_stopped = False
        self.step: _LongStep | None = None
        self.cpu_clock: int | None = None
        self.cpu_used = 0.0

    def beat(self) -> None:
        now, loop = Real.clock(), self.loop()
        if self.step is not None and self.first_beat_after_step is None:
            self.first_beat_after_step = now
        if self.thread != get_ident() or not self.has_beaten:
            self.meet_this_thread()
        # On a loop with a virtual clock, a timer that always set itself again would spin.
        self.is_set = not self.is_stopped and (not self.has_beaten or now - self.beat_at > self.period / 2)
        self.beat_at, self.has_beaten = now, True
        if self.is_set and loop is not None:
            loop.call_later(self.period, self.beat)

    def meet_this_thread(self) -> None:
        self.thread = get_ident()
        if hasattr(time, "pthread_getcpuclockid"):
            self.cpu_clock = time.pthread_getcpuclockid(self.thread)
        self.cpu_since_last_call()

    def cpu_since_last_call(self) -> float:
        before = self.cpu_used
        with contextlib.suppress(OSError):  # the thread has ended
            self.cpu_used = time.process_time() if self.cpu_clock is None else time.clock_gettime(self.cpu_clock)
        return self.cpu_used - before

    def schedule(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # it has been closed
            if (loop := self.loop()) is not None:
                loop.call_soon_threadsafe(callback, context=Context())


class Heartbeat:
    """One thread calls `check`. Any thread may call the rest."""

    def __init__(self, limit: float, lines: LinePicker, running: Callable[[], Iterable[tuple[Any, int]]]) -> None:
        """`running` gives the loops that are running, each with its thread's ident."""
        self._limit, self._lines, self._running = limit, lines, running
        self._period = min(max(limit / _BEATS, _SHORTEST_PERIOD), 1.0)
        self._pulses: dict[int, _Pulse] = {}
        self.stalls: dict[tuple[int, int], Stall] = {}  # by line. A stall holds its code, which keeps the key unique.

    def watch(self, loop: Any, thread: int | None = None) -> None:
        if (pulse := self._pulses.get(id(loop))) is None or pulse.loop() is not loop:
            pulse = self._pulses[id(loop)] = _Pulse(loop, thread or hooks.thread_running(loop), self._period)
            if thread == get_ident():
                pulse.meet_this_thread()

    def stop(self) -> None:
        for pulse in self._pulses.copy().values():
            pulse.is_stopped = True

    def held_now(self) -> list[tuple[int, int] | None]:
        """The keys in `stalls` of the steps that have not ended."""
        pulses = self._pulses.copy().values()
        return [step.reported_at for pulse in pulses if (step := pulse.step) and pulse.first_beat_after_step is None]

    def check(self) -> float:
        """Returns the seconds until the next check is due."""
        for loop, thread in self._running():
            self.watch(loop, thread)
        for key, pulse in self._pulses.copy().items():
            loop = pulse.loop()
            if loop is None or loop.is_closed():
                self._end_step(pulse)
                del self._pulses[key]
            else:
                self._check(pulse, loop)
        now, pulses = Real.clock(), self._pulses.copy().values()
        due = (pulse.beat_at for pulse in pulses if (loop := pulse.loop()) is not None and loop.is_running())
        return max(min(due, default=now - self._period) + _OVERDUE * self._period - now, self._period / 2)

    def _check(self, pulse: _Pulse, loop: Any) -> None:
        now, cpu = Real.clock(), pulse.cpu_since_last_call()
        previous_check, pulse.checked_at = pulse.checked_at, now
        is_overdue = now - pulse.beat_at >= (_OVERDUE - 1) * self._period
        identity, stack = _running_step(loop, pulse.thread) if is_overdue and loop.is_running() else ((), [])
        step = pulse.step
        if step is not None and (step.identity != identity or pulse.first_beat_after_step is not None):
            self._end_step(pulse)
        if not pulse.is_set and loop.is_running():
            pulse.is_set = True
            pulse.schedule(pulse.beat)
        if not stack or (not pulse.has_beaten and _is_importing(stack)):  # a server's first step loads its app
            return
        if pulse.step is None:
            # A compiled call that keeps the GIL keeps this thread out too, and shows in the loop thread's CPU time.
            reach = (_OVERDUE + 1) * self._period
            if cpu > (now - previous_check) / 10:
                reach += now - previous_check
            began = max(pulse.beat_at, previous_check if step is not None else now - reach)
            if not hooks.next_callback_id(loop):
                pulse.schedule(lambda: None)  # the head of the queue is part of a step's identity
                if (again := _running_step(loop, pulse.thread))[1] and again[0][1:] == identity[1:]:
                    identity = again[0]
            pulse.first_beat_after_step, pulse.step = None, _LongStep(identity, began)
        self._observe(pulse.step, stack, now)

    def _observe(self, step: _LongStep, stack: list[Place], now: float) -> None:
        if (at := self._lines.of_places(stack)) is not None:
            line = id(at.code), at.offset
            step.lines[line] += 1
            step.stacks.setdefault(line, (at, stack))
        step.last_seen = now
        self._report(step)

    def _end_step(self, pulse: _Pulse) -> None:
        if (step := pulse.step) is not None:
            if (ended := pulse.first_beat_after_step) is not None:
                step.last_seen = max(step.last_seen, min(ended, step.last_seen + self._period))
            self._report(step)
        pulse.step = pulse.first_beat_after_step = None

    def _report(self, step: _LongStep) -> None:
        if (seconds := step.last_seen - step.began) < self._limit:
            return
        is_new = step.reported_at is None
        line = step.reported_at = step.reported_at or step.lines.most_common(1)[0][0]
        stall = Stall(*step.stacks[line], seconds, 1, step.last_seen)
        if (earlier := self.stalls.get(line)) is not None:
            longest = stall if seconds > earlier.seconds else earlier
            stall = longest._replace(times=earlier.times + is_new, last_seen=step.last_seen)
        elif len(self.stalls) >= _MOST_LINES:
            del self.stalls[min(self.stalls, key=lambda key: self.stalls[key].last_seen)]
        self.stalls[line] = stall


def _running_step(loop: Any, thread: int | None) -> tuple[tuple[int, ...], list[Place]]:
    """What tells the loop's present step from its neighbours, and that step's stack: empty if it is in none."""
    frames = stacks.of_thread(thread)
    head, task = hooks.next_callback_id(loop), current_task(loop)
    stack = [*map(Place.of, frames)]
    start = next((index + 1 for index in reversed(range(len(stack))) if stack[index].role == LOOP), 0)
    inner = stack[start:]
    if any(place.module.startswith("leakguard._monitor.sampler") for place in inner):
        return (), []  # the program has asked for a sample on its loop
    if not any(place.role == USER for place in inner) and task is None:
        is_in_callback = start and stack[start - 1].module == "asyncio.events"
        inner = stack[start - 1 :] if is_in_callback else []
    # uvloop runs timers and readers without its queue, so these are told apart by their frames.
    return (head, id(task), id(frames[start]) if task is None and frames[start:] else 0), inner


def _is_importing(stack: list[Place]) -> bool:
    return any(place.module.startswith("importlib") for place in stack)
