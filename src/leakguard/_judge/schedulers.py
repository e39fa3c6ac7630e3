"""The loops and threads that can move a suspect on, as one grace sees them.

Any doubt means "not quiet": the cost of that is time, never a wrong verdict.
"""

import concurrent.futures
import types
from asyncio import Future, all_tasks  # bound now, since tests mock the package's names
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from leakguard._core.ledger import Owners
from leakguard._cpython import loops, names, transports, trio
from leakguard._cpython.real import Real, running_loop
from leakguard._cpython.tasks import current_task
from leakguard._judge.garbage import Collector
from leakguard._judge.sleepers import Sleepers
from leakguard._judge.suspects import Docket, Suspect

__all__ = ["Schedulers", "checkpoint", "running_loop"]

_FUTURES = (Future, concurrent.futures.Future)
_IN_FLIGHT = 0.05  # seconds for what a peer has already sent, such as the end of a connection, to arrive


@types.coroutine
def _bare_yield() -> Generator[None, None, None]:
    yield


async def checkpoint() -> None:
    """Let the loop run one iteration. Not `asyncio.sleep(0)`, which tests mock."""
    await (trio.checkpoint() if running_loop() is None and trio.current_task() else _bare_yield())


class Schedulers:
    """`driven` are the loops that the grace runs, or runs inside of. None stands for trio, which shows no queue."""

    def __init__(self, docket: Docket, driven: Sequence[Any], sleepers: Sleepers) -> None:
        self._session, self._since, self._is_due = docket.session, docket.since, docket.is_due
        self._closing, self._loops, self._sleepers = docket.loop, driven, sleepers
        self._began = Real.clock()

    def run_once(self) -> None:
        """Run one iteration of each loop. One that cannot be run is dropped."""
        self._loops = [loop for loop in self._loops if self._run_once(loop)]

    def _run_once(self, loop: Any) -> bool:
        with self._session.loops.borrowed(loop, is_ours=loop is self._closing) as is_free:
            return is_free and self._sleepers.run_once(loop)

    def collect_garbage(self) -> None:
        self._session.shared.setdefault(Collector, Collector()).collect(self._since)

    def is_busy(self) -> bool | None:
        """Whether one of the loops has ready callbacks. None if one does not show."""
        busy = [loops.is_busy(loop) for loop in self._loops]
        return True if any(busy) else None if None in busy else False

    def is_quiet(self, seconds: float, suspects: Sequence[Suspect]) -> bool:
        """Whether it is certain that nothing moves these suspects on for so long."""

        def loops_are_idle() -> bool:
            return all(self._has_no_timer(loop, seconds) and loops.waits_only_for_timers(loop) for loop in self._loops)

        def are_beyond_reach() -> bool:
            awake_on = {each.loop for each in suspects if not self._sleepers.include(each.thing)}
            return self.is_busy() is False and all(self._is_deserted(loop, seconds) for loop in awake_on)

        if self._with_threads_asleep(seconds, loops_are_idle):
            return True
        if Real.clock() < self._began + _IN_FLIGHT:
            return False
        if self._closing is None:
            return self._with_threads_asleep(seconds, are_beyond_reach)
        # No thread can count on reaching a loop that is closing, except a job that its runner waits for.
        return are_beyond_reach() and not any(kind.holds_up(self._closing) for kind in self._session.wakers)

    def _has_no_timer(self, loop: Any, seconds: float) -> bool:
        return loops.is_busy(loop) is False and self._sleepers.next_timer_in(loop) > seconds

    def _is_deserted(self, loop: Any, seconds: float) -> bool:
        """It has no task that is awake, no callback in time, and no protocol that might act on a message."""
        if not isinstance(loop, loops.Loop) or (loop.is_running() and loop is not running_loop()):
            return False
        return (
            self._has_no_timer(loop, seconds)
            and all(task is current_task(loop) or self._sleepers.include(task) for task in all_tasks(loop))
            and transports.are_passive(loop)
        )

    def _with_threads_asleep(self, seconds: float, holds: Callable[[], bool]) -> bool:
        if not holds():
            return False
        deadline = Real.clock() + seconds
        proofs = [kind.asleep(deadline, self._since) for kind in self._session.wakers]
        # One thread may wake another, or a loop, between two checks. If all the proofs still hold afterwards, there
        # was a moment at which everything was asleep at once.
        return None not in proofs and holds() and all(proof is not None and proof() for proof in proofs)

    # A leak may be between two generations: a task has ended, and a callback is about to start the next.
    # Nothing is alive at that moment, so a list of suspects would miss it.

    def renewing(self) -> Owners:
        return self.renewing_elsewhere() or self.renewing_here()

    def renewing_here(self) -> Owners:
        """Who answers for what a ready callback may be about to start, in place of one that has ended."""
        return next(filter(None, map(self._renewing_on, self._loops)), ())

    def renewing_elsewhere(self) -> Owners:
        """The same, where another thread has a job's result to pass on, or is running the loop."""
        for loop in (loop for kind in self._session.wakers for loop in kind.delivering(self._since)):
            if self._closing in (None, loop) and (owners := self._renewers(loop)):
                return owners
        for loop, ident in self._session.loops.running_elsewhere() if self._closing is None else ():
            if owners := self._renewing_on(loop):
                return owners
            if (owners := self._renewers(loop)) and loops.is_in_callback(ident):
                return owners
        return ()

    def _renewing_on(self, loop: object) -> Owners:
        """A done callback may continue a finished task or job. Any other counts only if its owner has renewed."""
        for callback, args in loops.ready_callbacks(loop):
            if any(issubclass(type(arg), _FUTURES) for arg in args):
                finished = (each for kind in self._session.wakers for each in kind.finished_on(loop, self._since))
                return self._first_due(finished) or self._renewers(loop)
            if (owners := self._renewers(loop)) and any(map(_is_users_function, (callback, *args))):
                return owners
        return ()

    def _renewers(self, loop: object) -> Owners:
        return self._first_due(reversed(self._session.origins.by_callback.get(loop, ())))

    def _first_due(self, candidates: Iterable[Owners]) -> Owners:
        return next((each for each in candidates if any(o.watch.open and self._is_due(o) for o in each)), ())


def _is_users_function(thing: object) -> bool:
    return callable(thing) and not names.of_callable(thing).generic
