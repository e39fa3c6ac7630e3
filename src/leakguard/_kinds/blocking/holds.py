"""Works out, from the looks at a long step, for how long it held its loop and where.

Only time that is accounted for counts: the thread ran, or it slept while the watchdog saw the process go on. So a
busy machine can make a hold seem shorter, and never longer.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

from leakguard._kinds.blocking.hooks.steps import LongStep
from leakguard._kinds.blocking.hooks.watchdog import LATE, Reading, Sample, Stack

_MOST = 2 / 3
_CONTENTION = 4  # on a busy machine, a thread holds the interpreter for longer than it runs


class Hold(NamedTuple):
    proved: float  # what is compared with the limit
    seconds: float  # by the clock, less the wait for a core
    stack: Stack
    on_one_line: bool  # a wait or a single call, where work moves from line to line


def measure(step: LongStep, counts: Callable[[Stack], bool]) -> Hold:
    """`counts` says whether time that was spent at a stack can be a block."""
    ran = slept = seconds = 0.0
    stacks: dict[Stack, float] = collections.defaultdict(float)
    before, counted = step.start, counts(())
    for sample in step.samples:
        after, was_counted, counted = sample.reading, counted, counts(sample.stack)
        is_late = after.at - before.at > LATE * step.tick
        in_doubt = is_late and sample.passed_over and (not was_counted or after.modules != before.modules)
        if counted and not in_doubt:
            running, sleeping = _split(before, sample, LATE * step.tick)
            ran, slept = ran + running, slept + sleeping
            seconds += max(after.at - before.at - (after.collecting - before.collecting), 0)
            stacks[sample.stack] += running + sleeping
        before = after
    slept = max(slept - step.queued, 0)
    stacks.pop((), None)
    return Hold(
        ran + slept, max(seconds - step.queued, ran + slept), _heaviest(stacks), slept > ran or len(stacks) == 1
    )


def _split(before: Reading, sample: Sample, late: float) -> tuple[float, float]:
    """For how long the thread ran between two looks, and for how long it slept or waited for a core."""
    after = sample.reading
    elapsed, collecting = after.at - before.at, after.collecting - before.collecting
    cpu = min(max(after.cpu - before.cpu, 0), elapsed)
    running = max(cpu - collecting, 0)
    if elapsed > late:
        running = min(running, sample.witnessed)
    if after.cpu == before.cpu:  # a stop wakes a thread, and so does waiting for the interpreter
        return 0, max(min(elapsed - collecting, late), 0)
    if elapsed > late:
        return running, 0
    others = 0 if after.others is None or before.others is None else max(after.others - before.others, 0)
    return running, max(elapsed - max(cpu, collecting) - _CONTENTION * others, 0)


def _heaviest(stacks: dict[Stack, float]) -> Stack:
    """Follow the calls inwards while one function has most of the time, so that the answer does not hang on luck."""
    depth = 0
    while True:
        shares: dict[object, float] = collections.defaultdict(float)
        for stack, weight in stacks.items():
            if len(stack) > depth:
                shares[stack[depth][0]] += weight
        code = max(shares, key=shares.__getitem__, default=None)
        if code is None or (depth and shares[code] < _MOST * sum(stacks.values())):
            break
        stacks = {stack: weight for stack, weight in stacks.items() if len(stack) > depth and stack[depth][0] == code}
        depth += 1
    totals: dict[Stack, float] = collections.defaultdict(float)
    for stack, weight in stacks.items():
        totals[stack[:depth]] += weight
    return max(totals, key=totals.__getitem__, default=())
