"""Tells whether anything that can still run might break a cycle of waits. It errs towards "might"."""

import types
from collections.abc import Iterable, Iterator
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.loops import Loop
from leakguard._cpython.places import USER, role_of, variables
from leakguard._cpython.tasks import context_of
from leakguard._waits import wait
from leakguard._waits.graph import WaitGraph
from leakguard._waits.hooks import schedulers, tasks, threads
from leakguard._waits.hooks.frames import is_plumbing, values_of
from leakguard._waits.reach import CodeReach
from leakguard._waits.timeouts import Timeouts
from leakguard._waits.waiter import Waiter

_MOST_OBJECTS, _OBJECTS_EACH = 50_000, 100  # that are followed, and how many more for each task
_NEARBY = 500  # objects among which a task has what it is about to set
_ROUNDS = 5
_INTERRUPTS = {"kill", "killpg", "pthread_kill", "raise_signal", "interrupt_main", "PyThreadState_SetAsyncExc"}
_INTERRUPTS |= {"alarm", "setitimer", "exit", "SystemExit"}
_TIMEOUTS = {"wait_for", "timeout", "timeout_at", "move_on_after", "fail_after"}  # they cancel what is awaited


def wakers_of(waiter: Waiter, others: Iterable[Waiter]) -> Iterator[Waiter]:
    """Those that would set the event, fill the queue or the like, if they could run on."""
    on, wakers = waiter.wait.on, waiter.wait.primitive.wakers
    for other in others if on is not None else ():
        reach = CodeReach(_NEARBY).add(other.chain if other is not waiter else ())
        if id(on) in reach.objects and reach.verbs & wakers:
            yield other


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
    cycle = _Cycle(graph, list(parked.values()))
    actors = [waiter for waiter in everyone if id(waiter.subject) not in parked and _can_act(waiter)]
    if any(id(each) in cycle.tasks for waiter in actors for each in _at_hand(graph, waiter)):
        return True
    callbacks = [each for loop in loops.values() for each in schedulers.callers_of(loop)]
    return cycle.are_open_to(actors, [*callbacks, *signal_handlers])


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


class _Cycle:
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

    def are_open_to(self, actors: list[Waiter], callbacks: list[Any]) -> bool:
        """They are taken together, since one may pass a lock or a task to another that releases or cancels it."""
        of_actors = CodeReach(_MOST_OBJECTS + _OBJECTS_EACH * len(actors), closed=self._wakers)
        for actor in actors:
            of_actors.add(_roots_of(actor), actor.stack or ())
        of_callbacks = CodeReach(_MOST_OBJECTS, closed=self._wakers).add(callbacks)
        # An exit stack may hold a permit whose taking nobody saw.
        on_stack = {id(value) for actor in actors for each in actor.chain for value in values_of(each)}
        methods = [each for each in of_actors.objects.values() if type(each) is types.MethodType]
        exits = [each for each in methods if id(each) not in on_stack and id(each.__self__) in self._wakers]
        return (
            any(each.__name__ in ("__aexit__", "__exit__") for each in exits)
            or not self._futures.isdisjoint(of_callbacks.objects)
            or self._are_within([of_actors], self._pooled)
            # A pool's protocols give a connection back only when it breaks, which no passing test waits for.
            or self._are_within([of_actors, of_callbacks], self._wakers.keys() - self._pooled)
        )

    def _are_within(self, reaches: list[CodeReach], primitives: Iterable[int]) -> bool:
        verbs = {verb for reach in reaches for verb in reach.verbs}
        objects = {key for reach in reaches for key in reach.objects}
        if verbs & _INTERRUPTS or any(reach.stops_a_loop or not reach.is_complete for reach in reaches):
            return True
        cancels = verbs & _TIMEOUTS or any(reach.cancels for reach in reaches)
        if cancels and ("all_tasks" in verbs or self.tasks & objects):
            return True
        if verbs & wait.FUTURE.wakers and self._futures & objects:
            return True
        return any(key in objects and verbs & self._wakers[key] for key in primitives)


def _roots_of(actor: Waiter) -> list[Any]:
    """Its code and variables, what it waits on, and for a task its done callbacks and context variables."""
    roots = [*actor.chain, actor.wait.token]
    roots += (value for frame in actor.stack or () for value in [*variables(frame).values()])
    if tasks.is_future(actor.subject):
        roots += tasks.callbacks_of(actor.subject)
        roots += context.values() if (context := context_of(actor.subject)) is not None else ()
    return roots
