"""Sees to it that a loop's shutdown ends, without cutting a cleanup short."""

import contextlib
import math
from asyncio import all_tasks
from collections.abc import Callable
from typing import Any

from leakguard._core.session import Session
from leakguard._cpython import loops, names, tasks
from leakguard._cpython.loops import Loop
from leakguard._cpython.real import Real, keep_for_ever
from leakguard._cpython.unwinding import Cancelled
from leakguard._judge.sleepers import Sleepers

PATIENCE = 5.0  # seconds for a task that has gone back to work, and again for the default executor
CLEANUP = 60.0  # seconds for a task that is cleaning up
_QUICK = 50  # iterations of the loop, after which a sweep counts as slow
_PAUSE, _RECHECK = 0.001, 0.25


class _Patience:
    """Made just before some tasks are cancelled."""

    def __init__(self, session: Session, loop: Loop, to_cancel: list[Any]) -> None:
        self._tasks, self._loop, self._began = session.origins.tasks, loop, Real.clock()
        self._cancelled = {id(task): Cancelled(task) for task in to_cancel}

    def is_over(self) -> bool:
        elapsed = Real.clock() - self._began
        return elapsed >= PATIENCE and (elapsed >= CLEANUP or not any(map(self._is_cleaning_up, all_tasks(self._loop))))

    def _is_cleaning_up(self, task: Any) -> bool:
        if (cancelled := self._cancelled.get(id(task))) is not None:
            return cancelled.is_cleaning_up()
        return (origin := self._tasks.of(task)) is not None and origin.is_cleanup


def unwind_roots(session: Session, loop: Loop, roots: list[Any]) -> None:
    """After Ctrl-C or a timeout the main task is still pending. What its cleanup stops is no leak."""
    if not roots:
        return
    patience, sleepers = _Patience(session, loop, roots), Sleepers(session)
    sleepers.keep_asleep([loop])

    def needs_the_sweep() -> bool:
        is_idle = loops.is_busy(loop) is False and sleepers.next_timer_in(loop) == math.inf
        return is_idle and loops.waits_only_for_timers(loop) and not any(kind.holds_up(loop) for kind in session.wakers)

    for task in roots:
        task.cancel()
    try:
        while not all(task.done() for task in roots) and sleepers.run_once(loop):
            if needs_the_sweep() or patience.is_over():
                break
            Real.sleep(0 if loops.is_busy(loop) else _PAUSE)
    finally:
        sleepers.end()


def free_runner(session: Session, loop: Loop) -> None:
    """Wait for what the runner would wait for after its sweep, but not for ever."""
    deadline = Real.clock() + PATIENCE
    while not loop.is_closed() and any(kind.holds_up(loop) for kind in session.wakers):
        if Real.clock() > deadline or not loops.run_once(loop):
            _note_abandoned(session, [function for kind in session.wakers for function in kind.abandon(loop)])
            return
        Real.sleep(0 if loops.is_busy(loop) else _PAUSE)


def run_bounded(session: Session, loop: Loop, cancel_all: Callable[[], object]) -> None:
    """Run a runner's own sweep. If it has not ended in time, break it off and abandon the tasks that are left."""
    __tracebackhide__ = True
    sweeping, patience, expired = Real.lock(), None, False
    with session.contain:
        patience = _Patience(session, loop, tasks.unfinished_on(loop))

    def check() -> None:
        nonlocal expired
        with session.contain:
            if sweeping.locked() and (patience is None or patience.is_over()):
                expired = True
                loop.stop()

    def remind() -> None:
        seconds = PATIENCE
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while not sweeping.acquire(timeout=seconds):
                loop.call_soon_threadsafe(check)
                seconds = _RECHECK
            sweeping.release()

    def count_down(left: int) -> None:
        # A loop timer would never fire under a frozen clock, so a slow sweep gets a thread; a quick one needs none.
        if sweeping.locked():
            if left:
                loop.call_soon(count_down, left - 1)
            else:
                Real.start_thread(remind, ())

    with sweeping:
        loop.call_soon(count_down, _QUICK)
        try:
            cancel_all()
        except RecursionError:  # tasks that await one another pass the cancellation round for ever
            expired = True
        except RuntimeError:
            if not expired:
                raise
    if expired:
        with session.contain:
            _abandon_tasks(session, loop)


def _abandon_tasks(session: Session, loop: Loop) -> None:
    for task in all_tasks(loop):
        if not task.cancelling():  # a broken-off sweep had not reached it
            with contextlib.suppress(RecursionError):
                task.cancel()
    for _ in range(_QUICK):
        loops.run_once(loop)
    left = all_tasks(loop)
    _note_abandoned(session, [names.of_coroutine(task.get_coro()).function for task in left])
    keep_for_ever(left)  # to finalise them would run their handlers with no loop


def _note_abandoned(session: Session, functions: list[str]) -> None:
    for watch in session.watches:
        watch.abandoned.update(functions)
