"""Tells when a leak may be between two generations: a task has ended, and a callback is about to start the next.

Nothing is alive at that moment, so a list of suspects would miss it.
"""

import collections
import concurrent.futures
import gc
import inspect
from asyncio import BaseEventLoop, Future, Handle  # bound now, since tests mock the package's names
from collections.abc import Iterable, Iterator
from typing import Any

from leakguard._judge.suspects import Trial
from leakguard._observe import names, stacks
from leakguard._observe.kinds.threads import job_in
from leakguard._observe.ledger import Tag
from leakguard._observe.loops import Loop
from leakguard._observe.patches import Patches
from leakguard._observe.places import USER, module_of, role_of

_FUTURES = (Future, concurrent.futures.Future)
_BUILTINS = ("builtin_function_or_method", "TaskStepMethWrapper")  # a task's next step, or such as `set.discard`


def here(trial: Trial, loops: Iterable[Loop]) -> Tag:
    """Who answers for what the ready callbacks of `loops` may be about to start. Empty if they continue nothing.

    A done callback may continue a finished task or job. Any other counts only if its blame has renewed before.
    """
    for loop in loops:
        renewers = _renewers(trial, loop)
        for callback, args in _ready(loop):
            if type(callback).__name__ in _BUILTINS:
                continue
            if any(issubclass(type(arg), _FUTURES) for arg in args):
                if tag := _first_due(trial, _finished(trial, loop)) or renewers:
                    return tag
                break
            if renewers and any(map(_is_users_function, (callback, *args))):
                return renewers
    return ()


def elsewhere(trial: Trial) -> Tag:
    """The same where another thread has the next move: it is running the loop, or has a job's result to pass on."""
    for origin in trial.watcher.thread_jobs.table.since(trial.since):
        job, loop = origin(), origin.detail.loop
        if job is None or loop is None or trial.loop not in (None, loop) or not job.future.done():
            continue
        if (renewers := _renewers(trial, loop)) and _is_with_worker(job):
            return renewers
    for loop, ident in trial.watcher.loops.running_elsewhere() if trial.loop is None else ():
        if tag := here(trial, [loop]):
            return tag
        if (renewers := _renewers(trial, loop)) and _is_in_callback(ident):
            return renewers
    return ()


def _is_users_function(thing: object) -> bool:
    return callable(thing) and not names.of_callable(thing).generic


def _first_due(trial: Trial, tags: Iterable[Tag]) -> Tag:
    return next((tag for tag in tags if any(blame.watch.open and trial.is_due(blame) for blame in tag)), ())


def _renewers(trial: Trial, loop: Loop) -> Tag:
    return _first_due(trial, reversed(trial.watcher.lineage.by_callback.get(loop, ())))


def _finished(trial: Trial, loop: Loop) -> Iterator[Tag]:
    for origin in reversed(trial.watcher.tasks.table.since(trial.since)):
        if origin.tag and (task := origin()) is not None and task.done() and task.get_loop() is loop:
            yield origin.tag
    # A finished job is dropped at once, but its origin stays in the table for a while.
    for origin in reversed([*trial.watcher.thread_jobs.table.origins.values()]):
        if origin.tag and origin.serial > trial.since and origin.detail.loop is loop:
            yield origin.tag


def _ready(loop: Any) -> Iterator[tuple[object, tuple[object, ...]]]:
    """Each callback that the next turn would run, with its arguments."""
    if isinstance(loop, BaseEventLoop):
        for handle in list(vars(loop).get("_ready", ())):
            if names.is_a(handle, Handle):
                yield handle._callback, handle._args or ()
        return
    # uvloop shows its queue and its handles only to the collector. A handle holds its loop, context, callback and args.
    for queue in [held for held in gc.get_referents(loop) if type(held) is collections.deque]:
        for handle in list(queue):
            parts = [part for part in gc.get_referents(handle) if part is not loop and not names.is_a(part, type)]
            if type(handle).__name__ == "Handle" and len(parts) > 2:
                yield parts[1], parts[2] if type(parts[2]) is tuple else ()


def _is_with_worker(job: object) -> bool:
    return any(job_in(stacks.of_thread(ident)) is job for ident in stacks.of_other_threads())


def _is_in_callback(ident: int) -> bool:
    """Whether the thread's loop is awake, and in no task."""
    inside = False
    for frame in reversed(stacks.of_thread(ident)):
        if frame.f_code.co_flags & inspect.CO_COROUTINE or module_of(frame) == "selectors":
            return False
        if frame.f_code.co_name == "_run_once":
            return True
        if module_of(frame) == Patches.__module__:  # uvloop is compiled, so our hook is its only frame
            break
        inside = inside or role_of(frame) == USER
    return inside
