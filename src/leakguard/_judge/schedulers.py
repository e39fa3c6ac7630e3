"""The loops and threads that can move a suspect on, as one grace sees them.

Any doubt means "not quiet": the cost of that is time, never a wrong verdict.
"""

import concurrent.futures
import gc
import types
from asyncio import Future, all_tasks  # bound now, since tests mock the package's names
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from leakguard._core.ledger import Owner, Owners
from leakguard._core.session import Session
from leakguard._cpython import loops, names, transports, trio
from leakguard._cpython.hurry import Hurry
from leakguard._cpython.real import Real, running_loop
from leakguard._cpython.tasks import current_task

__all__ = ["Schedulers", "checkpoint", "running_loop"]

_FUTURES = (Future, concurrent.futures.Future)
_IN_FLIGHT = 0.05  # seconds for what a peer has already sent, such as the end of a connection, to arrive


@types.coroutine
def _bare_yield() -> Generator[None, None, None]:
    yield


async def checkpoint() -> None:
    """Let the loop turn once. Not `asyncio.sleep(0)`, which tests mock."""
    await (trio.checkpoint() if running_loop() is None and trio.current_task() else _bare_yield())


class Schedulers:
    """`turned` are the loops that the grace turns, or runs `inside` of. None stands for trio, which shows nothing.

    Only owners that are due count, for what is newer than `since`, and only on the `closing` loop if it is given.
    """

    def __init__(
        self,
        session: Session,
        turned: Sequence[Any],
        since: int,
        is_due: Callable[[Owner], bool],
        closing: Any = None,
        *,
        inside: bool = False,
    ) -> None:
        self._session, self._loops, self._since, self._is_due, self._closing = session, turned, since, is_due, closing
        self._hurry = Hurry(closing) if closing is not None and turned and not inside else None
        self._began, self._waived = Real.clock(), 0.0

    def clock(self) -> float:
        return Real.clock() + self._waived + (self._hurry.skipped if self._hurry else 0)

    def pause(self, seconds: float) -> None:
        if seconds:
            Real.sleep(seconds)

    def turn(self) -> None:
        if self._hurry is not None and self._hurry.skipped:
            self._hurry.turn()
        else:
            turn = self._session.loops.borrow if self._closing is None else loops.turn
            self._loops = [loop for loop in self._loops if turn(loop)]

    def collect_garbage(self) -> None:
        gc.collect()

    def is_busy(self) -> bool | None:
        busy = [loops.is_busy(loop) for loop in self._loops]
        return True if any(busy) else None if None in busy else False

    def is_quiet(self, seconds: float) -> bool:
        return self._only_loops_move(seconds, lambda: all(loops.idle_for(loop) > seconds for loop in self._loops))

    def _only_loops_move(self, seconds: float, loops_agree: Callable[[], bool]) -> bool:
        if not loops_agree():
            return False
        deadline = self.clock() + seconds
        proofs = [kind.asleep(deadline, self._since) for kind in self._session.wakers]
        # One thread may have woken another, or a loop, between two of our looks. If all the proofs still hold
        # afterwards, there was a moment at which everything was asleep at once.
        return None not in proofs and loops_agree() and all(proof is not None and proof() for proof in proofs)

    def hurry(self, seconds: float, suspects: Sequence[Any]) -> None:
        if Real.clock() > self._began + _IN_FLIGHT and self._are_beyond_help(seconds, suspects):
            self._waived += seconds
            return
        if (hurry := self._hurry) is None:
            return
        kind, origin, thing, _ = suspects[0]
        if self._only_loops_move(seconds, lambda: hurry.is_possible(seconds)):
            hurry.run(seconds, lambda: kind.is_live(origin, thing))

    def _are_beyond_help(self, seconds: float, suspects: Sequence[Any]) -> bool:
        def loops_agree() -> bool:
            return all(
                _is_deserted(loop, seconds)
                for loop in {each.kind.loop_of(each.origin, each.thing) for each in suspects}
            )

        if self._closing is None:
            return self._only_loops_move(seconds, loops_agree)
        # No thread can count on reaching a loop that is closing, except a job that its runner waits for.
        return loops_agree() and not any(kind.holds_up(self._closing) for kind in self._session.wakers)

    # A leak may be between two generations: a task has ended, and a callback is about to start the next.
    # Nothing is alive at that moment, so a list of suspects would miss it.

    def renewing(self) -> Owners:
        return self.renewing_elsewhere() or self.renewing_here()

    def renewing_here(self) -> Owners:
        return next(filter(None, map(self._renewing_on, self._loops)), ())

    def renewing_elsewhere(self) -> Owners:
        """Another thread has a job's result to pass on, or is running the loop."""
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


def _is_deserted(loop: Any, seconds: float) -> bool:
    """It has no task, no callback in time, and no protocol that might act on a message."""
    if not isinstance(loop, loops.Loop) or (loop.is_running() and loop is not running_loop()):
        return False
    is_empty = loops.is_busy(loop) is False and all_tasks(loop) <= {current_task(loop)}
    return is_empty and transports.next_timer_in(loop) > seconds and transports.are_passive(loop)


def _is_users_function(thing: object) -> bool:
    return callable(thing) and not names.of_callable(thing).generic
