"""Tells when nothing in this process can move before the grace is over, so that waiting is pointless.

Any doubt means "not quiet": the cost of that is time, never a wrong verdict.
"""

import asyncio
import threading
from asyncio import BaseEventLoop  # bound now, since tests mock the package's names
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from leakguard._observe import names, stacks
from leakguard._observe.kinds import threads
from leakguard._observe.loops import Loop
from leakguard._observe.originals import Real
from leakguard._observe.watcher import Watcher

_CONDITION_WAIT = threading.Condition.wait.__code__


def has_ready_callbacks(loop: Any) -> bool | None:
    """None if the loop does not show, as uvloop does not."""
    return bool(loop._ready) if isinstance(loop, BaseEventLoop) else None  # type: ignore[attr-defined]


def is_quiet(watcher: Watcher, loops: Sequence[Loop], seconds: float) -> bool:
    deadline = Real.clock() + seconds
    frames = stacks.of_other_threads()
    # A thread that is being started has no frame yet, and whoever starts it looks parked.
    proofs: list[Callable[[], bool]] = [
        lambda: not threads.starting() and stacks.of_other_threads().keys() <= frames.keys()
    ]
    for ident, frame in frames.items():
        if ident not in watcher.foreign_threads:
            if (proof := _parked(watcher, ident, frame, deadline)) is None:
                return False
            proofs.append(proof)
    # One thread may have woken another, or a loop, between two of our looks. If all the proofs still hold
    # afterwards, there was a moment at which everything was asleep at once.
    return all(_loop_is_quiet(loop, seconds) for loop in loops) and all(proof() for proof in proofs)


def _loop_is_quiet(loop: Any, seconds: float) -> bool:
    if not isinstance(loop, asyncio.selector_events.BaseSelectorEventLoop):
        return False
    state = vars(loop)
    if state["_ready"] or len(state["_selector"].get_map()) > 1:  # the one is its self-pipe
        return False
    timers = state["_scheduled"]
    return not timers or bool(timers[0].when() > loop.time() + seconds)


def _parked(watcher: Watcher, ident: int, frame: FrameType, deadline: float) -> Callable[[], bool] | None:
    """If the thread sleeps past the deadline unless it is woken: a check that it has not been."""
    thread = threads.with_ident(ident)
    origin = None if thread is None else watcher.threads.table.of(thread)
    started: threads.Started | None = origin.detail if origin else None
    if started is not None and started.is_plugins:
        return lambda: True
    if started is not None and started.pool is not None and frame.f_code.co_name == "_worker":
        return lambda: _pool_is_idle(watcher, started, ident)
    if frame.f_code is not _CONDITION_WAIT:
        return None
    variables = dict(frame.f_locals)
    timeout, waiter, waiters = (
        variables["timeout"],
        variables.get("waiter"),
        names.stored(variables["self"], "_waiters"),
    )
    # A timed wait began after its thread did, which bounds how soon it can end.
    if timeout is not None and not (started and type(timeout) in (int, float) and started.at + timeout > deadline):
        return None
    return (lambda: waiter in waiters) if waiter in waiters else None  # `notify` removes it


def _pool_is_idle(watcher: Watcher, started: threads.Started, ident: int) -> bool:
    executor = started.pool.executor() if started.pool else None
    if executor is None or executor._shutdown:
        return False
    jobs = [origin() for origin in watcher.thread_jobs.table.since(0) if origin.detail is started.pool]
    return all(job is None or job.future.running() for job in jobs) and (
        (frame := stacks.of_other_threads().get(ident)) is not None and frame.f_code.co_name == "_worker"
    )
