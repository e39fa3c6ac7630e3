"""Times each step that a loop runs: one call of a callback, or one stretch of a task between two awaits."""

import _thread
import asyncio
import gc
import math
import os
import weakref
from collections.abc import Callable, Sequence
from contextvars import Context
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any, NamedTuple

from leakguard._cpython import loops, tasks
from leakguard._cpython.loops import Wrapper
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import Place
from leakguard._cpython.real import getframe, running_loop
from leakguard._kinds.blocking.hooks import meters
from leakguard._kinds.blocking.hooks.meters import Clock
from leakguard._kinds.blocking.hooks.turns import Turns
from leakguard._kinds.blocking.hooks.watchdog import Lane, Reading, Sample, Step, Watchdog, is_ours, position_of

_EXCUSED = ("importlib._bootstrap", "_frozen_importlib", "bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy")
_STEPS = ("builtin_function_or_method", "method", "TaskStepMethWrapper")
_DOUBT = 0.25  # ticks
_watchdogs: weakref.WeakSet[Watchdog] = weakref.WeakSet()


class LongStep(NamedTuple):
    callback: Any  # or its task; None if only the samples tell
    context: Context | None  # if it is not the current one
    start: Reading
    samples: Sequence[Sample]
    queued: float  # how long its thread waited for a core
    tick: float


def task_of(callback: Any) -> Any:
    """The task of which it is a step, or None."""
    task = callback.__self__ if type(callback).__name__ in _STEPS else callback
    return task if tasks.is_task(task) else None


def is_excused(place: Place) -> bool:
    """An import, a debugger, or our own work. Those of our frames that only pass a call on hide from tracebacks."""
    if place.module.startswith("leakguard._"):
        return "__tracebackhide__" not in place.code.co_varnames
    return place.module in _EXCUSED or place.module.partition(".")[0] in _EXCUSED


class _Local(_thread._local):
    lane: Any = None


class Steps:
    """Calls `report`, on the loop's own thread, with each step that took `least` seconds."""

    def __init__(self, patches: Patches, report: Callable[[LongStep], None]) -> None:
        self._patches, self._report = patches, report
        self._local, self._least = _Local(), math.inf
        self._callers = {_Timed.__call__.__code__, tasks.CALLBACK}
        self._turns = Turns(patches)
        self.watchdog = Watchdog(self._callers, self._turns, patches.fault)
        self.watchdog.unseen.add(Steps._end.__code__)
        _watchdogs.add(self.watchdog)
        patches.wrap(asyncio.Handle, "_run", self._time_handles)
        patches.after(BaseProcess, "start", self._resume)

    def set_least(self, seconds: float) -> None:
        """With `math.inf` there is no watchdog."""
        self._least, self.watchdog.tick = seconds, min(max(seconds / 10, 0.002), 0.01)
        if self.watchdog.note_collection in gc.callbacks:
            gc.callbacks.remove(self.watchdog.note_collection)
        if self._is_on:
            gc.callbacks.append(self.watchdog.note_collection)
        else:
            self.watchdog.stop()

    @property
    def _is_on(self) -> bool:
        return self._patches.active and self._least < math.inf

    def watch(self, cls: type) -> None:
        """uvloop's handles are compiled, so callbacks are wrapped when scheduled. `call_at` calls `call_later`."""
        if cls.__module__ not in loops.COMPILED:
            return
        self._patches.wrap(cls, "call_soon", lambda original: self._time_scheduled(original, 1))
        self._patches.wrap(cls, "call_soon_threadsafe", lambda original: self._time_scheduled(original, 1))
        self._patches.wrap(cls, "call_later", lambda original: self._time_scheduled(original, 2))
        self._patches.wrap(cls, "run_forever", self._watch_run)

    def is_hooked(self) -> bool:
        """Run a callback on a stand-in loop, and see whether it is timed."""
        timed: list[bool] = []
        loop: Any = SimpleNamespace(get_debug=bool)
        asyncio.Handle(lambda: timed.append(bool(self._local.lane and self._local.lane.began)), (), loop)._run()
        return timed == [True]

    def cut(self) -> None:
        """Report this thread's running step as far as it has got, and take the rest for a new one."""
        if (loop := running_loop()) is None:
            if self._local.lane is not None:
                self._end_unannounced(self._local.lane)
            return
        lane = self._local.lane or self._new_lane()
        if lane.began and Clock.now() - lane.began >= self._least:
            self._end(lane, tasks.current_task(loop))
        self._renew(lane)
        if lane.began:
            lane.began = Clock.now()
        else:  # it began before our patches
            task = tasks.current_task(loop)
            entry = getattr(task and task.get_coro(), "cr_frame", None) or getframe(1)
            while is_ours(position_of(entry)) and entry.f_back is not None:
                entry = entry.f_back
            step = Step(lane.reading, lane.queued, entry)
            step.task = task
            lane.unannounced.append(step)
            lane.due = 0.0

    def _time_handles(self, original: Function) -> Function:
        """The hot path. `_Timed` does the same for uvloop."""
        local, clock = self._local, Clock.now

        def run(handle: Any) -> None:
            __tracebackhide__ = True
            lane = local.lane or self._new_lane()
            if (now := clock()) > lane.due:
                now = self._renew(lane)
            lane.began = now
            try:
                original(handle)
            finally:
                if clock() - now >= self._least:
                    self._end(lane, handle._callback, handle._context)
                lane.began, handle = 0.0, None  # a traceback may keep this frame

        self._callers.add(run.__code__)
        return run

    def _time_scheduled(self, original: Function, index: int) -> Function:
        def timed_call(*args: Any, **kwargs: Any) -> object:
            __tracebackhide__ = True
            if self._is_on and len(args) > index:
                return original(*args[:index], _Timed(self, args[index]), *args[index + 1 :], **kwargs)
            return original(*args, **kwargs)

        return timed_call

    def _watch_run(self, original: Function) -> Function:
        def run_forever(loop: object) -> None:
            __tracebackhide__ = True
            lane = self._local.lane or self._new_lane()
            lane.in_uvloop += 1
            try:
                original(loop)
            finally:
                lane.in_uvloop -= 1
                with self._patches:
                    self._end_unannounced(lane)

        self._callers.add(run_forever.__code__)
        return run_forever

    def _new_lane(self) -> Lane:
        lane = self._local.lane = Lane()
        self.watchdog.lanes[lane.ident] = lane
        return lane

    def _renew(self, lane: Lane) -> float:
        """Take the readings that are too dear for every step. Returns the time."""
        if self._is_on:
            with self._patches:
                self._end_unannounced(lane)
                self.watchdog.start()
                if lane.core is None or self._turns.follows_the_loop:
                    lane.core = meters.current_core()
                lane.reading = reading = self.watchdog.read(lane)
                # The dearest meter cannot have moved on by more than the time that this thread was off its core.
                if (off_core := reading.at - reading.cpu) - lane.off_core > _DOUBT * self.watchdog.tick:
                    lane.queued, lane.off_core = meters.time_queued(), off_core
                lane.due = reading.at + self.watchdog.tick
        return Clock.now()

    def _resume(self, *ignored: object) -> None:
        """The step that has forked may go on to wait for its child."""
        if self._is_on and self._local.lane is not None and self._local.lane.began:
            self.watchdog.start()

    def _end(self, lane: Lane, callback: object, context: Context | None = None) -> None:
        if not (self._patches.active and lane.began):  # a loop that ran inside this step has ended it
            return
        with self._patches:
            self.watchdog.catch_up()
            step, lane.step = lane.step, None
            if step is None or step.start.at != lane.began:
                step = Step(lane.start(), lane.queued)
            samples = step.samples[:]
            samples.append(Sample(self.watchdog.read(lane), samples[-1].stack if samples else (), 0, True))
            self._tell(callback, context, step, samples)

    def _end_unannounced(self, lane: Lane) -> None:
        while lane.unannounced:
            step = lane.unannounced.pop(0)
            step.entry = None
            if self._patches.active and step.samples and step.samples[-1].reading.at - step.start.at >= self._least:
                self._tell(step.task, None, step, step.samples[:])

    def _tell(self, callback: object, context: Context | None, step: Step, samples: list[Sample]) -> None:
        queued = 0.0 if step.queued is None else (meters.time_queued() or 0) - step.queued
        self._report(LongStep(callback, context, step.start, samples, max(queued, 0), self.watchdog.tick))


class _Timed(Wrapper):
    """A callback on uvloop, which prints as the callback does."""

    __slots__ = ("__wrapped__", "_steps")

    def __init__(self, steps: Steps, callback: Function) -> None:
        self._steps, self.__wrapped__ = steps, callback

    def __call__(self, *args: object) -> None:
        __tracebackhide__ = True
        steps = self._steps
        lane = steps._local.lane or steps._new_lane()
        if (now := Clock.now()) > lane.due:
            now = steps._renew(lane)
        lane.began = now
        try:
            self.__wrapped__(*args)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise
        finally:
            if Clock.now() - now >= steps._least:
                steps._end(lane, self.__wrapped__)
            lane.began = 0.0
            del self, args

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _before_fork() -> None:
    """Python warns of a fork while there are other threads. The next step starts the watchdog again."""
    for watchdog in _watchdogs:
        watchdog.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_watchdogs.clear)
