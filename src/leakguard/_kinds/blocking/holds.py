"""Works out, from the samples of a long step, for how long it held its loop and where.

Only time that is accounted for counts: the thread ran, or it slept while the watchdog saw the process go on. So a
busy machine can make a hold seem shorter, and hardly longer.
"""

import collections
import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from leakguard._kinds.blocking.sleeps import stated_length
from leakguard._kinds.blocking.steps import LongStep
from leakguard._kinds.blocking.watchdog import LATE, Reading, Sample, Stack

_MOST = 2 / 3
_CONTENTION = 4  # on a busy machine, a thread holds the GIL for longer than it runs
_EDGE = 4  # ticks by which a wait may have begun before its first sample, or ended after its last


class Hold(NamedTuple):
    proved: float  # what is compared with the limit
    seconds: float  # by the clock, less the wait for a core
    stack: Stack
    is_wait: bool  # it mostly slept
    is_for_a_thread: bool  # it mostly slept in one of the waits of `threading`
    on_one_line: bool  # a wait or a single call, where work moves from line to line


class _Account:
    """The time that is charged to one part of a step."""

    def __init__(self) -> None:
        self.ran = self.slept = self.elapsed = 0.0
        self.stacks: dict[Stack, float] = collections.defaultdict(float)
        self.seen: set[Stack] = set()  # also those to which no time could be charged

    def charge(self, stack: Stack, *, ran: float = 0, slept: float = 0) -> None:
        self.ran, self.slept = self.ran + ran, self.slept + slept
        if stack:
            self.stacks[stack] += ran + slept

    def hold(self, queued: float, longest: float) -> Hold:
        """`longest` is the whole step, less collections. A longer sleep was interrupted, or was a finaliser's."""
        slept = max(self.slept - queued, 0)
        for stack in self.seen - {()}:
            if slept < (length := stated_length(stack[-1])) <= longest:
                slept = self.stacks[stack] = length
        proved, is_wait = self.ran + slept, slept > self.ran
        seconds = max(self.elapsed - queued, proved)
        in_threading = sum(weight for stack, weight in self.stacks.items() if stack[-1][2] == "threading")
        is_for_a_thread = is_wait and in_threading > _MOST * sum(self.stacks.values())
        return Hold(proved, seconds, _heaviest(self.stacks), is_wait, is_for_a_thread, is_wait or len(self.stacks) == 1)


def measure(step: LongStep, part_of: Callable[[Sample], Hashable]) -> list[Hold]:
    """A hold for each part of the step. `part_of` returns None for a sample whose time cannot be a block."""
    samples = [Sample(step.start, ()), *step.samples]
    # A thread that waits for the GIL, or is stopped, wakes for a moment. One that used no CPU time at all was asleep.
    asleep = [False, *(old.reading.cpu == new.reading.cpu for old, new in itertools.pairwise(samples)), False]
    readings, parts = _interpolated([sample.reading for sample in samples]), [*map(part_of, samples)]
    accounts: dict[Hashable, _Account] = collections.defaultdict(_Account)
    for index, sample in enumerate(step.samples, 1):
        before, after, account = readings[index - 1], readings[index], accounts[parts[index]]
        elapsed, collecting = after.at - before.at, after.collecting - before.collecting
        cpu, is_late = min(max(after.cpu - before.cpu, 0), elapsed), elapsed > LATE * step.tick
        ran, idle = max(cpu - collecting, 0), max(elapsed - max(cpu, collecting), 0)

        account.seen.add(sample.stack)
        if asleep[index]:
            account.charge(sample.stack, slept=idle)
        elif asleep[index - 1] or asleep[index + 1]:  # a wait ended or began in here
            waits = {parts[index - 1]: samples[index - 1].stack} if asleep[index - 1] else {}
            waits |= {parts[index]: sample.stack} if asleep[index + 1] else {}
            for part, stack in waits.items():
                accounts[part].charge(stack, slept=min(idle, _EDGE * step.tick))
        elif not is_late:
            account.charge(sample.stack, slept=max(idle - _CONTENTION * max(after.others - before.others, 0), 0))

        if is_late:
            ran = min(ran, sample.witnessed)
            # A starved watchdog does not know what ran before its sample. It may have been excused, or an import.
            if sample.was_starved and (parts[index - 1] != parts[index] or after.modules != before.modules):
                continue
        if sample.is_stale:
            accounts[parts[0]].charge((), ran=ran)
        else:
            account.charge(sample.stack, ran=ran)
        account.elapsed += max(elapsed - collecting, 0)
    first, last = readings[0], readings[-1]
    longest = last.at - first.at - (last.collecting - first.collecting)
    return [account.hold(step.queued, longest) for part, account in accounts.items() if part is not None]


def _interpolated(readings: list[Reading]) -> list[Reading]:
    """Where only a thread itself can read its CPU time, spread the step's total evenly."""
    first, last = readings[0], readings[-1]
    if not any(math.isnan(reading.cpu) for reading in readings):
        return readings
    if math.isnan(first.cpu + last.cpu):  # no hook timed it, so none of its time is known to be the loop's
        return [reading._replace(cpu=0, others=reading.at) for reading in readings]

    def at(reading: Reading) -> Reading:
        share = (reading.at - first.at) / (last.at - first.at)
        cpu, others = first.cpu + share * (last.cpu - first.cpu), first.others + share * (last.others - first.others)
        return reading._replace(cpu=cpu, others=others)

    return [*map(at, readings)]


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
