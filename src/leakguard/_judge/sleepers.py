"""Keeps the grace from waking a task that nobody cancelled."""

from collections.abc import Callable, Iterable
from typing import Any

from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import loops, tasks, timers, unwinding


def pending_on(session: Session, loop: Any) -> list[tuple[Any, Origin]]:
    noted = ((origin(), origin) for origin in session.origins.tasks.since(session.loops.since(loop)))
    return [
        (task, origin) for task, origin in noted if task is not None and not task.done() and task.get_loop() is loop
    ]


class Sleepers:
    """Runs loops with their timers suspended, apart from those of tasks that are ending or that were given a grace."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._suspensions: dict[int, timers.Suspension] = {}  # by the id of the loop
        self._waited_at: dict[int, object] = {}  # by serial: where each task that was waiting at the start was

    def keep_asleep(self, on: Iterable[Any]) -> None:
        for loop in on:
            self._suspensions[id(loop)] = timers.Suspension(loop)
            for task, origin in pending_on(self._session, loop):
                if tasks.waiter_of(task) is not None:
                    self._waited_at[origin.serial] = unwinding.awaits_of(task)

    def run_once(self, loop: Any) -> bool:
        """Run one iteration of a loop. False if it cannot be run."""
        if (suspension := self._suspensions.get(id(loop))) is None or not loops.is_idle(loop):
            return loops.run_once(loop)
        with suspension.suspending(lambda: self._may_fire(loop)):
            return loops.run_once(loop)

    def end(self, closing: Any = None) -> None:
        """On a `closing` loop, the time that the verdict took does not count either."""
        if (suspension := self._suspensions.get(id(closing))) is not None and loops.is_idle(closing):
            with suspension.suspending(lambda: self._may_fire(closing)):
                pass
        for suspension in self._suspensions.values():
            suspension.end()

    def next_timer_in(self, loop: Any) -> float:
        """Seconds until a timer that is not suspended."""
        suspension = self._suspensions.get(id(loop))
        return timers.next_in(loop) if suspension is None else suspension.next_in

    def include(self, thing: Any) -> bool:
        """Whether it is a task in a sleep that is suspended."""
        suspension = self._suspensions.get(id(thing.get_loop())) if tasks.is_task(thing) else None
        return suspension is not None and id(tasks.waiter_of(thing)) in suspension.sleeps

    def _may_fire(self, loop: Any) -> Callable[[Any], bool]:
        awake: set[int] = set()
        for task, origin in pending_on(self._session, loop):
            if self._is_ending(task, origin) or any(owner.wakes_sleepers for owner in origin.owners or ()):
                awake.update((id(task), id(tasks.waiter_of(task))))
        return lambda handle: bool(awake) and not awake.isdisjoint(map(id, timers.futures_of(handle)))

    def _is_ending(self, task: Any, origin: Origin) -> bool:
        """It is cancelled. Or what it awaited has come, such as its peer's end of file, and it is on its way out."""
        if task.cancelling() or origin.is_cleanup:
            return True
        before = self._waited_at.get(origin.serial)
        return before is not None and before != unwinding.awaits_of(task) and not unwinding.is_repeating(task)
