"""Times each step that a loop runs: one call of a callback, or one stretch of a task between two awaits."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from typing import Any, NamedTuple

from leakguard._cpython import loops, names, tasks
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.real import running_loop
from leakguard._kinds.blocking import hooks, meters
from leakguard._kinds.blocking.meters import Meters
from leakguard._kinds.blocking.watchdog import LATE, LoopThread, Reading, Sample, SampledStep, Watchdog

_DOUBT = 0.25  # ticks for which a thread may be off its core before its wait for a core is read again


class LongStep(NamedTuple):
    callback: Any  # or its task; None if only the samples tell
    context: Context | None  # None for the current one
    start: Reading
    samples: Sequence[Sample]  # the last is its end
    queued: float  # how long its thread waited for a core
    tick: float


class Steps:
    """Calls `report`, on the loop's own thread, with each step that reaches the limit."""

    def __init__(self, patches: Patches, report: Callable[[LongStep], None]) -> None:
        self._patches, self._report = patches, report
        self._local, self._limit = hooks.PerThread(), math.inf
        self._callers = {_Timed.__call__.__code__, tasks.CALLBACK}
        self._watchdog = Watchdog(self._callers, patches.fault)
        self._watchdog.hidden.add(Steps._end.__code__)
        hooks.hook_handles(patches, self._time_handles)

    def set_limit(self, seconds: float) -> None:
        """With `math.inf` there is no watchdog."""
        watchdog = self._watchdog
        self._limit, watchdog.tick = seconds, min(max(seconds / 10, 0.002), 0.01)
        if watchdog.note_collection in gc.callbacks:
            gc.callbacks.remove(watchdog.note_collection)
        if self._is_on:
            gc.callbacks.append(watchdog.note_collection)
        else:
            watchdog.stop()

    @property
    def _is_on(self) -> bool:
        return self._patches.active and self._limit < math.inf

    def watch(self, cls: type) -> None:
        """uvloop's handles are compiled, so callbacks are wrapped when scheduled. `call_at` calls `call_later`."""
        if cls.__module__ not in loops.COMPILED:
            return
        self._patches.wrap(cls, "call_soon", lambda original: self._time_scheduled(original, 1))
        self._patches.wrap(cls, "call_soon_threadsafe", lambda original: self._time_scheduled(original, 1))
        self._patches.wrap(cls, "call_later", lambda original: self._time_scheduled(original, 2))
        self._patches.wrap(cls, "run_forever", self._watch_run)

    def is_hooked(self) -> bool:
        """Run a callback, and see whether it is timed."""
        timed: list[bool] = []
        hooks.run_as_a_step(lambda: timed.append(bool(self._local.thread and self._local.thread.began)))
        return timed == [True]

    def split(self) -> None:
        """Report this thread's running step as far as it has got, and count the rest as a new one."""
        if (loop := running_loop()) is None:
            if self._local.thread is not None:
                self._end_untimed(self._local.thread)
            return
        thread, task = self._local.thread or self._new_thread(), tasks.current_task(loop)
        if is_timed := thread.began and not thread.is_adopted:
            self._end(thread, task)
        thread.began = self._refresh(thread)
        if not is_timed:
            # It began before the hooks, so only the start of the next step shows its end. Make sure of a next step.
            thread.is_adopted, thread.adopted_task, thread.due = True, task, 0.0
            loop.call_soon(int)

    def _time_handles(self, original: Function) -> Function:
        """The hot path. `_Timed` does the same for uvloop."""
        local, clock = self._local, Meters.now

        def run(handle: Any) -> None:
            __tracebackhide__ = True
            thread = local.thread or self._new_thread()
            if (now := clock()) > thread.due:
                now = self._refresh(thread)
            thread.began = now
            try:
                original(handle)
            finally:
                if clock() - now >= self._limit:
                    self._end(thread, *hooks.callback_of(handle))
                thread.began, handle = 0.0, None  # a traceback may keep this frame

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
            thread = self._local.thread or self._new_thread()
            thread.in_uvloop += 1
            try:
                original(loop)
            finally:
                thread.in_uvloop -= 1
                with self._patches:
                    self._end_untimed(thread)

        self._callers.add(run_forever.__code__)
        return run_forever

    def _new_thread(self) -> LoopThread:
        thread = self._local.thread = LoopThread()
        self._watchdog.threads[thread.ident] = thread
        return thread

    def _refresh(self, thread: LoopThread) -> float:
        """Do what is too expensive for every step. Returns the time."""
        thread.returned = None
        with self._patches:
            self._end_untimed(thread)
            if self._is_on:
                self._watchdog.start()
                thread.reading = reading = self._watchdog.read(Meters.thread_cpu())
                # Read schedstat only if the thread was descheduled.
                if (off_core := reading.at - reading.cpu) - thread.off_core > _DOUBT * self._watchdog.tick:
                    thread.queued, thread.off_core = meters.time_queued(), off_core
                thread.due = reading.at + self._watchdog.tick
        return Meters.now()

    def _end(self, thread: LoopThread, callback: object, context: Context | None = None) -> None:
        # `began` is 0 if a loop has run inside this step.
        if not (self._patches.active and thread.began and Meters.now() - thread.began >= self._limit):
            return
        with self._patches:
            end = self._watchdog.read(Meters.thread_cpu())
            step, thread.step, thread.returned = thread.step, None, None
            if step is None or step.start.at != thread.began:
                step = thread.new_step()
            samples = [sample for sample in step.samples[:] if sample.reading.at < end.at]
            last = samples[-1] if samples else Sample(step.start, ())
            queued = self._queued_since(step)
            is_overdue = end.at - last.reading.at > LATE * self._watchdog.tick
            witnessed = self._watchdog.witness() if is_overdue else math.inf
            samples.append(Sample(end, last.stack, last.calls, witnessed, is_overdue, is_overdue))
            if thread.adopted_task is not None:
                samples = [*_inside(thread.adopted_task, samples)]
            self._report(LongStep(callback, context, step.start, samples, queued, self._watchdog.tick))

    def _end_untimed(self, thread: LoopThread) -> None:
        """End the steps whose end no hook has seen."""
        if thread.is_adopted:
            self._end(thread, thread.adopted_task, tasks.context_of(thread.adopted_task))
            thread.began, thread.is_adopted, thread.adopted_task = 0.0, False, None
        if thread.untimed:
            steps, thread.untimed = thread.untimed, []
            for step in steps:
                if self._patches.active and step.samples[-1].reading.at - step.start.at >= self._limit:
                    queued = self._queued_since(step)
                    self._report(LongStep(None, None, step.start, step.samples[1:], queued, self._watchdog.tick))

    @staticmethod
    def _queued_since(step: SampledStep) -> float:
        return 0.0 if step.queued is None else max((meters.time_queued() or 0) - step.queued, 0)


def _inside(task: Any, samples: list[Sample]) -> Iterator[Sample]:
    """The samples from the task's coroutine inwards, for as long as that was running."""
    code = names.code_of(coroutine) if names.is_coroutine(coroutine := task.get_coro()) else None
    for sample in samples:
        start = next((index for index, position in enumerate(sample.stack) if position[0] is code), None)
        if start is None and sample.stack:
            return
        yield sample._replace(stack=sample.stack[start:], calls=sample.calls[start:])


class _Timed(loops.Wrapper):
    """A callback on uvloop, which prints as the callback does."""

    __slots__ = ("__wrapped__", "_steps")

    def __init__(self, steps: Steps, callback: Function) -> None:
        self._steps, self.__wrapped__ = steps, callback

    def __call__(self, *args: object) -> None:
        __tracebackhide__ = True
        steps = self._steps
        thread = steps._local.thread or steps._new_thread()
        if (now := Meters.now()) > thread.due:
            now = steps._refresh(thread)
        thread.began = now
        try:
            self.__wrapped__(*args)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
            raise
        finally:
            if Meters.now() - now >= steps._limit:
                steps._end(thread, self.__wrapped__)
            thread.began = 0.0
            del self, args

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
