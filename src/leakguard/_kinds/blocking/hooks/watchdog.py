"""A thread that looks at what each loop is doing, whenever one step has lasted for a while.

The `threading` module does not know of it, and it calls nothing that tests mock.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from leakguard._cpython.peek import peek
from leakguard._cpython.places import module_of
from leakguard._cpython.real import OWN_THREADS, Real, off_loop
from leakguard._cpython.stacks import of_other_threads
from leakguard._kinds.blocking.hooks import meters
from leakguard._kinds.blocking.hooks.meters import Clock
from leakguard._kinds.blocking.hooks.turns import Turns, turn_length

Position = tuple[CodeType, int, str]  # code, offset, module
Stack = tuple[Position, ...]  # outermost first

LATE = 2.5  # ticks
_FIRST_LOOK = 1.75  # ticks into a step
_PATIENCE = 1.0


class Reading(NamedTuple):
    """The meters of a loop's thread at one moment."""

    at: float
    cpu: float
    collecting: float  # the time that the process has spent collecting garbage
    modules: int
    others: float | None = None  # the CPU time of the other threads


class Sample(NamedTuple):
    """One look at a step. It speaks for the time since the look before."""

    reading: Reading
    stack: Stack
    witnessed: float = math.inf  # for how long, at most, the watchdog is known to have been awake
    passed_over: bool = False  # the loop's thread let go of the interpreter meanwhile, so it may have been elsewhere


class Step:
    """One run of a task or callback that has been looked at."""

    def __init__(self, start: Reading, queued: float | None, entry: FrameType | None = None) -> None:
        self.start = start
        self.queued = queued
        self.samples: list[Sample] = []
        self.entry = entry  # if no patch saw the step begin: its outermost frame, until it is seen to have ended
        self.task: Any = None


class Lane:
    """A thread that runs loops. It writes these fields without a lock, and the watchdog reads them."""

    def __init__(self) -> None:
        self.ident = _thread.get_ident()
        self.cpu = meters.cpu_meter()
        self.began = 0.0  # of the step that is running, which it also identifies
        self.due = 0.0  # a step that begins after this time renews the next three fields first
        self.reading = Reading(0, 0, 0, 0)
        self.queued: float | None = None
        self.core: int | None = None
        self.off_core = -math.inf  # the clock less the CPU time, when `queued` was read
        self.step: Step | None = None  # the latest that was looked at
        self.in_uvloop = 0
        self.unannounced: list[Step] = []
        self.glimpsed = 0

    def start(self) -> Reading:
        """The meters when the running step began. Any CPU time that is in doubt is put before it."""
        reading = self.reading
        return reading._replace(at=self.began, cpu=reading.cpu + max(self.began - reading.at, 0))


class Watchdog:
    def __init__(self, callers: set[CodeType], turns: Turns, fault: Callable[[Exception], None]) -> None:
        """`callers` is the code that calls a step, or runs a uvloop."""
        self.tick = 0.01
        self.lanes: dict[int, Lane] = {}
        self.looked_at = 0.0  # while its thread runs
        self._callers, self._turns, self._fault = callers, turns, fault
        self.unseen = {Watchdog.note_collection.__code__}  # left off a stack, with all that it calls
        self._guard = _thread.RLock()
        self._asleep: _thread.LockType | None = None  # releasing it ends the thread
        self._ident = 0
        self._own_cpu: Callable[[], float] = float
        self._collections = (0.0, 0.0)  # their total time, and when the running one began

    def note_collection(self, phase: str, info: object) -> None:
        total, since = self._collections
        now = Clock.now()
        self._collections = (total, now) if phase == "start" else (total + (since and now - since), 0.0)

    def read(self, lane: Lane) -> Reading:
        (total, since), now = self._collections, Clock.now()
        return Reading(now, lane.cpu(), total + (since and now - since), len(sys.modules))

    def start(self) -> None:
        if self._asleep is not None:
            return
        with self._guard, off_loop():
            if self._asleep is None:
                asleep, started = Real.lock(), Real.lock()
                asleep.acquire()
                started.acquire()
                self._ident = Real.start_thread(self._run, (asleep, started))
                try:
                    started.acquire(timeout=_PATIENCE)  # a finaliser in that thread may be waiting for this one
                finally:
                    self._asleep = asleep  # until now, the loops of other threads wait too

    def stop(self) -> None:
        with self._guard:
            asleep, self._asleep = self._asleep, None
            if asleep is not None:
                asleep.release()
                self._wait_until(self._is_gone)
                OWN_THREADS.pop(self._ident, None)
            for lane in [*self.lanes.values()]:
                lane.due = 0.0

    def _is_gone(self) -> bool:
        """The system counts a thread for a moment after its function has returned."""
        try:
            self._own_cpu()
        except OSError:
            return True
        return not (meters.HAS_THREAD_CLOCKS or self.looked_at)

    def catch_up(self) -> None:
        """If the next look is overdue, let it happen."""
        looked_at = self.looked_at
        if self._asleep is not None and Clock.now() - looked_at > LATE * self.tick:
            self._wait_until(lambda: self.looked_at != looked_at)

    @staticmethod
    def _wait_until(condition: Callable[[], bool]) -> None:
        deadline = Clock.now() + _PATIENCE
        while not condition() and Clock.now() < deadline:
            Real.sleep(0.0001)

    def _run(self, asleep: _thread.LockType, started: _thread.LockType) -> None:
        """The starter goes on only as this thread falls asleep, since it would miss a long call that began earlier."""
        first: list[Any] = [started.release]
        try:
            OWN_THREADS[_thread.get_ident()] = _thread.get_native_id()
            if hasattr(_signal, "pthread_sigmask"):  # a signal that the program blocks must stay pending
                _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
            self._own_cpu, busy = meters.cpu_meter(), False
            while True:
                latest = max([*self.lanes.values()], key=lambda lane: lane.reading.at, default=None)
                self._turns.ask(None if latest is None else latest.core, busy)
                sleep = functools.partial(asleep.acquire, timeout=self._pause())
                calls, first = [*first, Clock.now, sleep, Clock.now], []
                self.looked_at = self.looked_at or Clock.now()
                # As one call, so that only the sleep lets go of the interpreter between the two readings.
                *_, slept_at, is_stopped, woke_at = map(operator.call, calls)
                if is_stopped:
                    break
                busy = self._look(slept_at, woke_at)
        except Exception as error:
            self._fault(error)
        finally:
            self._turns.reset()
            self.looked_at = 0.0
            if first:
                started.release()

    def _pause(self) -> float:
        """Each look interrupts a loop, so while all steps are short the next can wait until one would be long."""
        now, lanes = Clock.now(), [*self.lanes.values()]
        if any(lane.in_uvloop or lane.unannounced for lane in lanes):
            return self.tick
        age = max((now - began for lane in lanes if (began := lane.began)), default=0.0)
        return max(_FIRST_LOOK * self.tick - age, self.tick)

    def _look(self, slept_at: float, woke_at: float) -> bool:
        """Returns whether a long step is keeping its thread busy."""
        now, busy = Clock.now(), False
        lanes = [
            (lane, began)
            for lane in [*self.lanes.values()]
            if (now - began >= self.tick if (began := lane.began) else lane.in_uvloop or lane.unannounced)
        ]
        frames = of_other_threads() if lanes else {}
        # A call that holds the interpreter is still on the stack only if this thread slept behind it, and then looked
        # at once. One that began in the middle of a look has returned by now.
        was_ready = Clock.now() - woke_at < turn_length() and slept_at - self.looked_at < self.tick
        # The meters come next, since the loop's thread may take the interpreter back and move on.
        readings, now = [self._read_if_alive(lane) for lane, _ in lanes], Clock.now()
        witnessed, passed_over = self._turns.account_for(now - self.looked_at)
        has_moved_on = now - self.looked_at > LATE * self.tick and not (was_ready or passed_over)
        found = [[(frame, position_of(frame)) for frame in self._inner(frames.get(lane.ident))] for lane, _ in lanes]
        for (lane, began), reading, inner in zip(lanes, readings, map(dict, found), strict=True):
            if reading is None:
                continue
            reading = reading._replace(others=meters.process_cpu() - reading.cpu - self._own_cpu())
            step = self._announced(lane, began) if began else self._unannounced(lane, inner, reading)
            if step is not None and lane.began == began:
                stack = tuple(inner.values())[[*inner].index(step.entry) if step.entry in inner else 0 :]
                previous = step.samples[-1] if step.samples else Sample(step.start, ())
                if stack == previous.stack:
                    stack = previous.stack  # a long wait then takes little memory
                step.samples.append(Sample(reading, () if has_moved_on else stack, witnessed + self.tick, passed_over))
                busy |= reading.cpu - previous.reading.cpu > self.tick / 10
        self.looked_at = now
        return busy

    def _read_if_alive(self, lane: Lane) -> Reading | None:
        try:
            return self.read(lane)
        except OSError:
            self.lanes.pop(lane.ident, None)
            return None

    def _inner(self, frame: FrameType | None) -> list[FrameType]:
        """Those that the loop has called, outermost first. To read the rest too would often outlast a turn."""
        frames: list[FrameType] = []
        while frame is not None and frame.f_code not in self._callers:
            frames.append(frame)
            if frame.f_code in self.unseen:
                frames.clear()
            frame = peek(getattr, frame, "f_back")
        return frames[::-1]

    @staticmethod
    def _announced(lane: Lane, began: float) -> Step:
        step = lane.step
        if step is None or step.start.at != began:
            step = lane.step = Step(lane.start(), lane.queued)
        return step

    @staticmethod
    def _unannounced(lane: Lane, frames: dict[FrameType, Position], reading: Reading) -> Step | None:
        """uvloop calls protocols and readers where no patch can see it. While a frame lasts, so does its step."""
        for step in lane.unannounced[-1:]:
            if step.entry in frames:
                return step
            step.entry = None
            if not step.samples:
                with contextlib.suppress(ValueError):  # the loop's thread has taken it
                    lane.unannounced.remove(step)
        entry = next((frame for frame, at in frames.items() if lane.in_uvloop and not is_ours(at)), None)
        # Holding a frame keeps its variables alive, so do that only if it seems to have been there last time too.
        if entry is not None and id(entry) == lane.glimpsed and not lane.began:
            lane.unannounced.append(Step(reading, lane.queued, entry))
            lane.due = 0.0
        lane.glimpsed = id(entry)
        return None


def position_of(frame: FrameType) -> Position:
    return frame.f_code, frame.f_lasti, module_of(frame)


def is_ours(position: Position) -> bool:
    return position[2].startswith("leakguard._")
