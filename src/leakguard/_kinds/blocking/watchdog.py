"""A thread that samples the stack of each loop whose current step has lasted for a while."""

import contextlib
import functools
import gc
import math
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

from leakguard._cpython.own_threads import OwnThread
from leakguard._cpython.peek import peek
from leakguard._cpython.places import module_of
from leakguard._cpython.real import Real, get_ident
from leakguard._cpython.stacks import of_other_threads
from leakguard._kinds.blocking import hooks, meters
from leakguard._kinds.blocking.meters import Meters

Position = tuple[CodeType, int, str]  # code, offset, module
Stack = tuple[Position, ...]  # outermost first

LATE = 2.5  # ticks between two samples
_FIRST_SAMPLE = 1.75  # ticks into a step
_SPARE_SLEEPS = 3
_SLOWEST_WAKING = 0.02  # of a thread that waits for the GIL, on a busy machine


class Reading(NamedTuple):
    """The meters of a loop's thread at one moment. The CPU times are NaN if the reader cannot tell them apart."""

    at: float
    cpu: float
    others: float  # the CPU time of the program's other threads
    collecting: float  # the time that the process has spent collecting garbage
    modules: int  # how many are imported


class Sample(NamedTuple):
    """A step's stack at one moment. It stands for the time since the sample before."""

    reading: Reading
    stack: Stack
    calls: tuple[object, ...] = ()  # for each frame, an object that tells that call from other calls of its function
    witnessed: float = math.inf  # the most time for which the machine is known to have been running
    was_starved: bool = False  # the loop released the GIL meanwhile, and took it back before the watchdog could
    is_stale: bool = False  # what ran meanwhile has returned, and is no longer on the stack


class SampledStep(NamedTuple):
    start: Reading
    queued: float | None  # its thread's total wait for a core, as it began
    samples: list[Sample]


class LoopThread:
    """A thread that runs loops. It writes these fields without a lock, and the watchdog reads them."""

    def __init__(self) -> None:
        self.ident = get_ident()
        self.cpu = meters.shared_cpu_meter()
        self.began = 0.0  # when the running step did, which also identifies it
        self.due = 0.0  # a step that begins after this time first refreshes the next three fields
        self.reading = Reading(0, 0, 0, 0, 0)
        self.queued: float | None = None
        self.off_core = -math.inf  # the clock less the CPU time, when `queued` was read
        self.step: SampledStep | None = None  # the latest that was sampled
        self.is_adopted = False  # the running step began before the hooks were in place
        self.adopted_task: object = None
        self.in_uvloop = 0
        self.untimed: list[SampledStep] = []  # steps that uvloop ran where no hook sees it
        self.returned: FrameType | None = None  # its variables must be released on this thread

    def new_step(self) -> SampledStep:
        """For the running step. CPU time or a wait for a core that may have come before it is taken to have."""
        reading = self.reading
        gap = max(self.began - reading.at, 0)
        doubt = gap + max(reading.at - reading.cpu - self.off_core, 0)
        start = reading._replace(at=self.began, cpu=reading.cpu + gap)
        return SampledStep(start, None if self.queued is None else self.queued + doubt, [])


class Watchdog:
    def __init__(self, callers: set[CodeType], fault: Callable[[Exception], None]) -> None:
        """`callers` is the code that calls a step, or runs a uvloop."""
        self.tick = 0.01
        self.threads: dict[int, LoopThread] = {}
        self.hidden = {Watchdog.note_collection.__code__}  # left off a stack, with all that it calls
        self._callers = callers
        self._thread = OwnThread(self._run, fault)
        self._is_started = False
        self._sampled_at = self._own_cpu = self._witnessed = 0.0
        self._times_asleep: int | None = None
        self._collections = (0.0, 0.0)  # their total time, and when the running one began

    def start(self) -> None:
        if not self._is_started:
            self._thread.start()
            self._is_started = True

    def stop(self) -> None:
        self._is_started = False
        self._thread.stop()
        for thread in [*self.threads.values()]:
            thread.due = 0.0

    def note_collection(self, phase: str, info: object) -> None:
        total, since = self._collections
        now = Meters.now()
        self._collections = (total, now) if phase == "start" else (total + (since and now - since), 0.0)

    def read(self, cpu: float) -> Reading:
        (total, since), now = self._collections, Meters.now()
        others = Meters.process_cpu() - self._own_cpu - cpu
        return Reading(now, cpu, others, total + (since and now - since), len(sys.modules))

    def witness(self) -> float:
        """Wait for the next sample, which is overdue, and return its `witnessed`."""
        sampled_at, deadline = self._sampled_at, Real.clock() + 1
        while self._is_started and self._sampled_at == sampled_at and Real.clock() < deadline:
            Real.sleep(0.0001)
        return self._witnessed

    def _run(self, own: OwnThread) -> None:
        pause, earlier_cpu = self._pause(), self._own_cpu  # a fork ends the thread, and a new one carries on
        self._sampled_at, self._times_asleep = Real.clock(), meters.times_asleep()
        while own.sleep(pause):
            self._own_cpu = earlier_cpu + Meters.thread_cpu()
            self._sample(own)
            pause = self._pause()

    def _pause(self) -> float:
        """Each sample interrupts a loop, so while all steps are short the next can wait until one would be long."""
        now, threads = Meters.now(), [*self.threads.values()]
        if any(thread.in_uvloop for thread in threads):
            return self.tick
        age = max((now - began for thread in threads if (began := thread.began)), default=0.0)
        return max(_FIRST_SAMPLE * self.tick - age, self.tick)

    def _sample(self, own: OwnThread) -> None:
        now, found = Meters.now(), []
        for thread in [*self.threads.values()]:
            if now - began >= self.tick if (began := thread.began) else thread.in_uvloop:
                with contextlib.suppress(OSError):  # the thread has ended
                    reading = self.read(math.nan if thread.cpu is None else thread.cpu())
                    found.append((thread, began, Sample(reading, *self._stack_of(thread))))
        now = Real.clock()
        elapsed = now - self._sampled_at
        self._witnessed, was_starved = self._explain_wait(elapsed)
        # A call that holds the GIL is still on the stack only if this thread slept behind it, and then sampled at once.
        was_ready = own.slept_at - self._sampled_at < self.tick and now - own.woke_at < hooks.gil_slice()
        is_stale = elapsed > LATE * self.tick and not (was_ready or was_starved)
        for thread, began, sample in found:
            if thread.began == began:
                sample = sample._replace(witnessed=self._witnessed, was_starved=was_starved, is_stale=is_stale)
                (_add_to_timed if began else _add_to_untimed)(thread, sample)
        self._sampled_at = now

    def _explain_wait(self, elapsed: float) -> tuple[float, bool]:
        """`witnessed` and `was_starved`, from how often this thread woke as it waited for the GIL.

        Behind one long call it wakes once in each switch interval. It wakes more often if the GIL is released and
        retaken, and not at all while the process or the machine is paused.
        """
        before, self._times_asleep = self._times_asleep, meters.times_asleep()
        if before is None or self._times_asleep is None or (interval := hooks.gil_slice()) == math.inf:
            return math.inf, False
        sleeps = self._times_asleep - before
        return self.tick + sleeps * max(interval, _SLOWEST_WAKING), sleeps > elapsed / interval + _SPARE_SLEEPS

    def _stack_of(self, thread: LoopThread) -> tuple[Stack, tuple[object, ...]]:
        """The frames that the loop has called, and their calls."""
        innermost = frame = of_other_threads().get(thread.ident)
        found: list[tuple[Position, object]] = []
        while frame is not None and frame.f_code not in self._callers:
            found.append(((frame.f_code, frame.f_lasti, module_of(frame)), _call_of(frame)))
            if frame.f_code in self.hidden:
                found.clear()
            frame = peek(getattr, frame, "f_back")
        if gc.is_tracked(innermost):  # it has returned meanwhile, so dropping it here would run finalisers here
            thread.returned, thread.due = innermost, 0.0
        return tuple(position for position, _ in reversed(found)), tuple(call for _, call in reversed(found))


class _CallMark(functools.partial[object]):
    """A frame's trace function, which does what the frame's own did."""


def _call_of(frame: FrameType) -> object:
    """Holding a frame would keep its variables alive, and the next call reuses its id. So mark the frame."""
    if type(mark := frame.f_trace) is not _CallMark:
        mark = frame.f_trace = _CallMark(mark or _trace_nothing)
    return mark


def _trace_nothing(frame: FrameType, event: str, argument: object) -> None:
    pass


def _add_to_timed(thread: LoopThread, sample: Sample) -> None:
    if (step := thread.step) is None or step.start.at != thread.began:
        step = thread.step = thread.new_step()
    if step.samples and (last := step.samples[-1]).stack == sample.stack and last.calls == sample.calls:
        sample = sample._replace(stack=last.stack, calls=last.calls)  # a long wait then takes little memory
    step.samples.append(sample)


def _add_to_untimed(thread: LoopThread, sample: Sample) -> None:
    """uvloop calls protocols and readers directly. Such a step lasts for as long as its outermost call does."""
    start = next((index for index, at in enumerate(sample.stack) if not at[2].startswith("leakguard._")), None)
    if start is None:
        return
    sample = sample._replace(stack=sample.stack[start:], calls=sample.calls[start:])
    if thread.untimed and (samples := thread.untimed[-1].samples)[0].calls[0] is sample.calls[0]:
        samples.append(sample)
    else:
        thread.untimed[:] = [step for step in thread.untimed if len(step.samples) > 1]
        thread.untimed.append(SampledStep(sample.reading, thread.queued, [sample]))
        thread.due = 0.0
