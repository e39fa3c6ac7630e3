"""Who holds each lock, permit and pooled connection, from `with` blocks and from the loans that kinds record."""

import collections
import gc
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._cpython.places import USER, Place, module_of, role_of
from leakguard._waits import wait
from leakguard._waits.hooks import tasks, threads
from leakguard._waits.hooks.frames import entered_by_coroutine, entered_by_frame
from leakguard._waits.reach import is_boundary
from leakguard._waits.waiter import Cached, Waiter, paced

_POOL_DEPTH, _POOL_SIZE = 5, 2000  # how far from a pool, and among how many objects, its queue is sought


class Holding(NamedTuple):
    """Who has what another waits for."""

    holder: Any  # a task or thread, which may have ended. None if it has been collected.
    lines: tuple[Place, ...]  # where it took it, innermost first
    noun: str | None = None  # for what a pool has lent


class _Waiters(Protocol):
    """What `Holds` needs of the wait graph."""

    @property
    def tasks(self) -> list[Any]: ...
    def of(self, subject: Any) -> Waiter | None: ...
    def threads(self) -> list[Waiter]: ...
    def step_of(self, thread: Waiter) -> Waiter | None: ...


class Holds:
    def __init__(self, graph: _Waiters, session: Session | None, pause: Callable[[], None]) -> None:
        self._graph, self._session, self._pause = graph, session, pause
        self._holds: dict[int, list[Holding]] = {}

    def of(self, waiter: Waiter) -> list[Holding]:
        its = waiter.wait
        if its.on is not None and its.primitive in (wait.ITEM, wait.CONDITION):
            found = ((package, holds) for package, parts, holds in self._pools if id(its.on) in parts)
            # A pool's own workers wait on its parts too.
            return next((holds for package, holds in found if _package_of(waiter) != package), [])
        if its.on is None or not its.primitive.is_held:
            return []
        if id(its.on) not in self._holds:
            self._holds[id(its.on)] = self._find_holds(tasks.innermost_of(its.on), is_single=its.primitive is wait.LOCK)
        return self._holds[id(its.on)]

    def _find_holds(self, lock: object, *, is_single: bool) -> list[Holding]:
        holds = [*self._entered_by_tasks.get(id(lock), ())]
        holds += self._entered_by_threads.get(id(lock), ()) if threads.is_threads_lock(lock) else ()
        if holds and is_single:
            return holds
        owners = [*tasks.owners_of(lock), *map(threads.with_ident, filter(None, [threads.owner_of(lock)]))]
        # A `with` block is certain and has its line, so a loan or an owner only adds a holder that has none.
        for others in (self._lent_locks.get(id(lock), []), [Holding(owner, ()) for owner in owners]):
            known = {id(hold.holder) for hold in holds}
            holds += [hold for hold in others if id(hold.holder) not in known]
        return holds

    def _loans(self, *, of_locks: bool) -> dict[int, tuple[object, list[Holding]]]:
        """Each lock or pool with its holds, by its id. Locks are asked apart, since that reads every task."""
        found: dict[int, tuple[object, list[Holding]]] = {}
        for lender in self._session.lenders if self._session else ():
            for loan in lender.loans() if (getattr(lender, "name", None) == "lock") is of_locks else ():
                hold = Holding(loan.holder, loan.lines, None if of_locks else loan.noun)
                found.setdefault(id(loan.source), (loan.source, []))[1].append(hold)
        return found

    @Cached
    def _lent_locks(self) -> dict[int, list[Holding]]:
        return {id(tasks.innermost_of(lock)): holds for lock, holds in self._loans(of_locks=True).values()}

    @Cached
    def _pools(self) -> list[tuple[str, set[int], list[Holding]]]:
        """For each pool that has lent something: its package, the ids of its parts, and the holds."""
        pools = self._loans(of_locks=False).values()
        return [(names.class_name(type(pool)).partition(".")[0], _parts_of(pool), holds) for pool, holds in pools]

    @Cached
    def _entered_by_tasks(self) -> dict[int, list[Holding]]:
        return self._index((task, self._entered_by(task)) for task in paced(self._graph.tasks, self._pause))

    def _entered_by(self, task: Any) -> list[tuple[Any, Place | None]]:
        if tasks.is_running(chain := tasks.chain_of(task)):
            return waiter.entered if (waiter := self._graph.of(task)) else []
        return [found for coroutine in chain for found in entered_by_coroutine(coroutine)]

    @Cached
    def _entered_by_threads(self) -> dict[int, list[Holding]]:
        """Without what the tasks that they are running have entered."""
        entered = []
        for thread in self._graph.threads():
            frames, step = thread.frames, self._graph.step_of(thread)
            outside = frames[: len(frames) - len(step.frames)] if step else frames
            entered.append((thread.subject, [found for frame in outside for found in entered_by_frame(frame)]))
        return self._index(entered)

    def _index(self, entered: Iterable[tuple[Any, list[tuple[Any, Place | None]]]]) -> dict[int, list[Holding]]:
        found = collections.defaultdict(list)
        locks: dict[int, Any] = {}
        for subject, managers in entered:
            for manager, place in managers:
                if id(manager) not in locks:
                    locks[id(manager)] = tasks.innermost_of(manager), manager  # which keeps its id from being reused
                lock = locks[id(manager)][0]
                if lock is not None and (lock is manager or not self._has_let_go(subject, manager)):
                    found[id(lock)].append(Holding(subject, (place,) if place else ()))
        return dict(found)

    def _has_let_go(self, subject: Any, condition: object) -> bool:
        """`Condition.wait` releases the lock, though its caller is still in the `with` block."""
        waiter = self._graph.of(subject)
        return waiter is None or waiter.wait.on is condition or tasks.is_in_condition_wait(waiter.chain)


def _package_of(waiter: Waiter) -> str | None:
    """That of its outermost function which is not plumbing."""
    return next((module_of(frame).partition(".")[0] for frame in waiter.frames if role_of(frame) == USER), None)


def _parts_of(pool: object) -> set[int]:
    found, level = {id(pool)}, [pool]
    for _ in range(_POOL_DEPTH):
        following = [each for each in gc.get_referents(*level)[:_POOL_SIZE] if id(each) not in found]
        found.update(map(id, following))
        level = [each for each in following if not (callable(each) or is_boundary(each))]
    return found
