"""Proves that nothing will wake or cancel a task.

`regions` shows that nothing can complete the future that it waits for. A cancellation needs only the task, so the
task is then spared if a timer may cancel it, or if a task that can still wake waits for it or has it at hand.
"""

import contextlib
import itertools
from asyncio import Future, Task  # bound now, since tests mock the package's names
from collections.abc import Callable, Iterable
from typing import Any

from leakguard._cpython.real import Real, off_loop, running_loop
from leakguard._waits.keepers import Keepers, is_serving
from leakguard._waits.regions import CountedRegion, Proof, counts_are_exact
from leakguard._waits.timeouts import Timeouts
from leakguard._waits.waiter import paced

__all__ = ["Keepers", "Proof", "prove", "stuck"]

_BATCH = 400  # tasks in one region
_ITERATIONS, _BLOCKED_AFTER = 3, 0.2
_Group = list[tuple[Task[Any], Proof]]


def stuck(tasks: Iterable[Any]) -> list[Task[Any]]:
    """Those of `tasks` that are proved stuck. Pass them together: one may hold what another waits for."""
    tasks = list(tasks)
    proved = prove(tasks)
    return [task for task in tasks if id(task) in proved]


def prove(
    tasks: Iterable[Any], pause: Callable[[], None] = lambda: None, keepers: Keepers | None = None
) -> dict[int, tuple[Task[Any], Proof]]:
    """By id, the stuck ones among `tasks` and among the tasks that those lead to.

    It may be called on any thread, and calls `pause` often, where it may let other threads run. Calls that
    follow each other closely may share their `keepers`.
    """
    if not counts_are_exact():
        return {}
    remaining = iter(tasks)
    batches = iter(lambda: list(itertools.islice(remaining, _BATCH)), [])
    groups = [group for batch in batches if (group := CountedRegion(batch, pause).unreachable())]
    if not groups:
        return {}
    # Timers are read only now: a task that is still waiting for the same future has set none since.
    loops = {id(loop := Future.get_loop(task)): loop for group in groups for task, _ in group}
    timeouts = Timeouts(loops.values(), pause)
    for loop in loops.values():
        if loop is not running_loop() and loop.is_running():
            _let_run(loop)
    keepers = keepers or Keepers(pause)
    for loop in loops.values():
        keepers.scan(loop)
    left = {id(task): task for group in groups for task, _ in group}
    spared = {key for key, task in paced(left.items(), pause) if timeouts.may_cancel(task) or is_serving(task)}
    while spared := spared | {key for key, task in left.items() if any(each not in left for each in keepers.of(task))}:
        groups = [kept for group in groups if (kept := _without(group, spared, pause))]
        left, spared = {id(task): task for group in groups for task, _ in group}, set()  # those may now spare others
    return {id(entry[0]): entry for group in groups if all(proof.holds for _, proof in group) for entry in group}


def _without(group: _Group, spared: set[int], pause: Callable[[], None]) -> _Group:
    """Those that stay out of reach if the spared ones run."""
    earlier = {id(task): proof for task, proof in group if id(task) not in spared}
    if len(earlier) == len(group):
        return group
    again = CountedRegion([task for task, _ in group if id(task) in earlier], pause, only_these=True).unreachable()
    return [(task, earlier[id(task)]) for task, _ in again]


def _let_run(loop: Any) -> None:
    """A timer that another thread is just firing is in no queue, so let its cancellation arrive."""
    finished = Real.lock()

    def iterate(left: int) -> None:
        if left:
            loop.call_soon(iterate, left - 1)
        else:
            finished.release()

    finished.acquire()
    with contextlib.suppress(RuntimeError), off_loop():  # it may have been closed
        loop.call_soon_threadsafe(iterate, _ITERATIONS)
        finished.acquire(timeout=_BLOCKED_AFTER)
