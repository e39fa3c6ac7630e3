"""Tells whether anything that can still run might break a cycle of waits. It errs towards "might"."""

import collections
import types
from collections.abc import Iterable, Iterator
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.loops import Loop
from leakguard._cpython.places import USER, role_of, variables
from leakguard._waits import wait
from leakguard._waits.graph import Waiter, WaitGraph
from leakguard._waits.hooks import schedulers, tasks, threads
from leakguard._waits.hooks.frames import is_plumbing, values_of
from leakguard._waits.reach import Reach
from leakguard._waits.timeouts import Timeouts

_MOST_OBJECTS, _OBJECTS_EACH = 50_000, 100  # that the tasks of one function reach
_ROUNDS = 5
_INTERRUPTS = {"kill", "killpg", "pthread_kill", "raise_signal", "interrupt_main", "PyThreadState_SetAsyncExc"}
_INTERRUPTS |= {"alarm", "setitimer", "exit", "SystemExit"}
_TIMEOUTS = {"wait_for", "timeout", "timeout_at", "move_on_after", "fail_after"}  # they cancel what is awaited
_GETS_LOOP = {"get_running_loop", "get_event_loop", "get_loop"}


def would_wake(others: Iterable[Waiter], waiter: Waiter) -> bool:
    """Whether one of the others would set the event, fill the queue or the like, if it could run on."""
    on, wakers = waiter.wait.on, waiter.wait.primitive.wakers
    reaches = (Reach(_MOST_OBJECTS).add(other.chain) for other in others if other is not waiter)
    return on is not None and any(id(on) in reach.objects and reach.verbs & wakers for reach in reaches)


def can_be_rescued(graph: WaitGraph, group: list[Waiter], signal_handlers: list[Any]) -> bool:
    """`group` is parked, and waits only for itself."""
    everyone = graph.everyone()
    loops = {id(each): each for waiter in everyone for each in _loops_of(waiter)}
    timeouts = Timeouts(loops.values(), lambda: None)

    def is_untimed(waiter: Waiter) -> bool:
        return not (waiter.is_task and tasks.is_future(waiter.subject) and timeouts.may_cancel(waiter.subject))

    if not all(map(is_untimed, group)):
        return True
    parked = {id(waiter.subject): waiter for waiter in group}
    for _ in range(_ROUNDS):  # those that queue up behind the group cannot run either
        behind = [each for each in everyone if id(each.subject) not in parked and _is_behind(graph, each, parked)]
        parked.update((id(each.subject), each) for each in behind if is_untimed(each))
    if any(id(child) not in parked for waiter in parked.values() for child in waiter.children):
        return True  # if that child fails, its task group cancels the body
    targets = _Targets(graph, list(parked.values()))
    crowds: dict[object, list[Waiter]] = collections.defaultdict(list)
    for waiter in everyone:
        if id(waiter.subject) not in parked and _can_act(waiter):
            if any(id(each) in targets.tasks for each in _at_hand(graph, waiter)):
                return True
            crowds[tuple(map(names.code_of, waiter.chain)) or waiter].append(waiter)
    return (
        any(map(targets.are_open_to_waiters, crowds.values()))
        or any(targets.are_open_to_callbacks(schedulers.callers_of(loop)) for loop in loops.values())
        or targets.are_open_to_callbacks(signal_handlers)
    )


def _loops_of(waiter: Waiter) -> Iterator[Any]:
    if waiter.is_task and tasks.is_future(waiter.subject):
        yield tasks.scheduler_of(waiter.subject)
    elif waiter.wait.primitive is wait.POLL and names.is_a(waiter.wait.on, Loop):
        yield waiter.wait.on


def _is_behind(graph: WaitGraph, waiter: Waiter, parked: dict[int, Waiter]) -> bool:
    needs = graph.needs_of(waiter) if waiter.wait.is_blocked else []
    return bool(needs) and all(id(each) in parked for each in needs)


def _can_act(waiter: Waiter) -> bool:
    if waiter.is_task:
        return True
    return waiter.wait.primitive is not wait.JOB and not threads.serves_test_runner(waiter.subject, waiter.frames)


def _at_hand(graph: WaitGraph, waiter: Waiter) -> list[Any]:
    """What it waits for, and what is in its own variables. It may cancel any task among them."""
    if waiter.stack is None:
        values = [value for each in waiter.chain if not is_plumbing(names.code_of(each)) for value in values_of(each)]
    else:
        values = [value for frame in waiter.stack if role_of(frame) == USER for value in [*variables(frame).values()]]
    return [*values, *(graph.awaited_by(waiter) if waiter.is_task else ()), *waiter.children]


class _Targets:
    """The tasks of a cycle, and what they wait on."""

    def __init__(self, graph: WaitGraph, parked: list[Waiter]) -> None:
        self.tasks = {id(waiter.subject) for waiter in parked if waiter.is_task}
        waits = [(each, each.wait) for each in parked if each.wait.primitive is not wait.POLL]
        self._futures = {id(its.token) for _, its in waits if tasks.is_future(its.token)} - self.tasks
        primitives = {id(its.on): its for _, its in waits if its.on is not None}.values()
        self._wakers = {
            id(each): its.primitive.wakers for its in primitives for each in (its.on, tasks.innermost_of(its.on))
        }
        self._pooled = {id(its.on) for each, its in waits if not its.primitive.is_held and graph.holds_for(each)}

    def are_open_to_waiters(self, crowd: list[Waiter]) -> bool:
        reach = Reach(_MOST_OBJECTS + _OBJECTS_EACH * len(crowd), closed=self._wakers)
        on_stack: set[int] = set()
        for waiter in crowd:
            frames = waiter.stack or []
            reach.add([*waiter.chain, *(value for frame in frames for value in [*variables(frame).values()])], frames)
            reach.add(tasks.callbacks_of(waiter.subject) if tasks.is_future(waiter.subject) else ())
            reach.add([waiter.wait.token])
            on_stack.update(id(value) for each in waiter.chain for value in values_of(each))
        # An exit stack may hold a permit whose taking nobody saw.
        exits = [each for key, each in reach.objects.items() if type(each) is types.MethodType and key not in on_stack]
        if any(id(each.__self__) in self._wakers and each.__name__ in ("__aexit__", "__exit__") for each in exits):
            return True
        return self._are_open_to(reach, self._wakers.keys())

    def are_open_to_callbacks(self, callbacks: list[Any]) -> bool:
        """A pool's protocols give a connection back only when it breaks, which no passing test waits for."""
        reach = Reach(_MOST_OBJECTS, closed=self._wakers).add(callbacks)
        return not self._futures.isdisjoint(reach.objects) or self._are_open_to(
            reach, self._wakers.keys() - self._pooled
        )

    def _are_open_to(self, reach: Reach, primitives: Iterable[int]) -> bool:
        verbs, objects = reach.verbs, reach.objects
        if not reach.is_complete or verbs & _INTERRUPTS:
            return True
        if "stop" in verbs and (verbs & _GETS_LOOP or any(names.is_a(each, Loop) for each in objects.values())):
            return True
        if (reach.cancels or verbs & _TIMEOUTS) and ("all_tasks" in verbs or not self.tasks.isdisjoint(objects)):
            return True
        if verbs & wait.FUTURE.wakers and not self._futures.isdisjoint(objects):
            return True
        return any(key in objects and verbs & self._wakers[key] for key in primitives)
