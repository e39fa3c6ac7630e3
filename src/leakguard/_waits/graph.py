"""Who waits for whom, among the tasks and threads of this process."""

import collections
import gc
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any, Generic, NamedTuple, TypeVar

from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import names, stacks, trio
from leakguard._cpython import tasks as asyncio_tasks
from leakguard._cpython.peek import outwards
from leakguard._cpython.places import Place, module_of
from leakguard._cpython.real import OWN_THREADS, get_ident
from leakguard._waits import wait
from leakguard._waits.awaits import is_main
from leakguard._waits.hooks import tasks, threads
from leakguard._waits.hooks.frames import entered_by_coroutine, entered_by_frame
from leakguard._waits.reach import is_boundary
from leakguard._waits.wait import Wait

_POOL_DEPTH, _POOL_SIZE = 5, 2000  # how far from a pool, and among how many objects, its queue is sought


T = TypeVar("T")


class _Cached(Generic[T]):
    """Like `functools.cached_property`, which on Python 3.11 makes all instances and threads share one lock."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: object) -> T:
        vars(instance)[self._compute.__name__] = value = self._compute(instance)
        return value


class Waiter:
    """A task or thread at one moment."""

    def __init__(self, subject: Any, its_wait: Wait, chain: list[Any], stack: list[FrameType] | None = None) -> None:
        self.subject, self.wait = subject, its_wait
        self.chain = chain  # a suspended task's coroutines
        self.stack = stack  # the frames of a thread, or of the task that a thread is running
        self.is_task = tasks.is_task(subject)

    @property
    def frames(self) -> list[FrameType]:
        """Outermost first."""
        return self.stack or [frame for each in self.chain if (frame := names.frame_of(each)) is not None]

    @property
    def children(self) -> list[Any]:
        """The tasks of the task groups that it is inside."""
        return [child for manager, _ in self.entered for child in tasks.children_of(manager)] if self.is_task else []

    @property
    def entered(self) -> list[tuple[Any, Place | None]]:
        """The context managers that it is inside, each with the place of its `with`."""
        if self.stack is not None:
            return [found for frame in self.stack for found in entered_by_frame(frame)]
        return [found for coroutine in self.chain for found in entered_by_coroutine(coroutine)]


class Hold(NamedTuple):
    """Who has what another waits for."""

    holder: Any  # a task or thread, which may have ended. None if it has been collected.
    lines: tuple[Place, ...]  # where it took it, innermost first
    noun: str | None = None  # for what a pool has lent


class WaitGraph:
    """Reads each task or thread once, when it is first asked about. It holds live objects, so do not keep it.

    Any thread may use one. Long scans call `pause`. `known_tasks` saves the search for all tasks.
    """

    def __init__(
        self,
        session: Session | None,
        pause: Callable[[], None] = lambda: None,
        known_tasks: Iterable[Any] | None = None,
    ) -> None:
        self.session, self._pause, self._known_tasks = session, pause, known_tasks
        self._unwound: dict[FrameType, int] = {}
        self._waiters: dict[int, Waiter] = {}
        self._awaited: dict[Waiter, list[Any]] = {}
        self._holds: dict[int, list[Hold]] = {}

    @_Cached
    def stacks(self) -> dict[int, list[FrameType]]:
        """Each thread's frames, outermost first, by its ident."""
        found = {ident: outwards(frame)[::-1] for ident, frame in stacks.of_other_threads().items()}
        if get_ident() not in OWN_THREADS:
            found[get_ident()] = threads.before_signal(stacks.of_thread(get_ident()))
        return {ident: frames for ident, frames in found.items() if frames}

    @_Cached
    def tasks(self) -> list[Any]:
        """The unfinished tasks of all open loops."""
        if self._known_tasks is not None:
            return [task for task in self._known_tasks if tasks.is_task(task) and not tasks.is_done(task)]
        if self.session is None:
            found = asyncio_tasks.everywhere()
        else:  # from Python 3.14, `everywhere` walks the heap
            found = [task for origin in self.session.origins.tasks.everything() if (task := origin()) is not None]
            running = filter(None, map(threads.loop_in, self.stacks.values()))
            found += (task for loop in running for task in asyncio_tasks.unfinished_on(loop))
        pending = {id(task): task for task in found if asyncio_tasks.is_pending(task)}.values()
        return [task for task in pending if not task.get_loop().is_closed()] + self.trio_tasks

    @_Cached
    def trio_tasks(self) -> list[Any]:
        if self.session is None:
            found = trio.everywhere()
        else:
            kinds = [kind for kind in self.session.living if kind.name == "task"]
            tables = [kind.table for kind in kinds if kind.table is not self.session.origins.tasks]
            found = [task for table in tables for origin in table.everything() if tasks.is_trios(task := origin())]
        return [task for task in found if trio.is_pending(task) and not trio.is_machinery(task)]

    def rewind(self, traceback: TracebackType | None) -> None:
        """Before any question: take this thread to be where an exception was raised, though it has unwound since."""
        while traceback is not None:
            self._unwound[frame := traceback.tb_frame] = traceback.tb_lasti
            if (traceback := traceback.tb_next) is None:
                self.stacks[get_ident()] = threads.before_signal(outwards(frame)[::-1])

    def places_of(self, waiter: Waiter) -> list[Place]:
        """Outermost first, without the test runner's."""
        frames = threads.inside_test_runner(waiter.frames) if waiter.stack else waiter.frames
        return [Place(frame.f_code, self._unwound.get(frame, frame.f_lasti), module_of(frame)) for frame in frames]

    def threads(self) -> list[Waiter]:
        return [waiter for ident in self.stacks if (waiter := self.of(threads.with_ident(ident))) is not None]

    def everyone(self) -> list[Waiter]:
        return [*self.threads(), *(waiter for task in self._paced(self.tasks) if (waiter := self.of(task)))]

    def of(self, subject: Any) -> Waiter | None:
        """For a task or thread. None if it has ended, or is neither."""
        key = subject if type(subject) is int else id(subject)
        if key not in self._waiters:
            if (waiter := self._read(subject)) is None:
                return None
            self._waiters[key] = waiter
        return self._waiters[key]

    def _read(self, subject: Any) -> Waiter | None:
        if tasks.is_task(subject):
            if tasks.is_done(subject):
                return None
            if not tasks.is_running(chain := tasks.chain_of(subject)):
                return Waiter(subject, tasks.wait_of(subject, chain), chain)
            entry = names.frame_of(chain[0])
            for ident, frames in self.stacks.items():
                if entry in frames:  # a step waits on whatever its thread does
                    return Waiter(subject, threads.wait_of(ident, frames), [], frames[frames.index(entry) :])
            return Waiter(subject, Wait(wait.UNKNOWN), chain)
        thread = threads.ident_of(subject) if type(subject) is int or threads.is_thread(subject) else None
        if thread is None or thread not in self.stacks:
            return None
        return Waiter(subject, threads.wait_of(thread, self.stacks[thread]), [], self.stacks[thread])

    def origin_of(self, subject: object) -> Origin | None:
        found = (kind.table.of(subject) for kind in (self.session.living if self.session else ()))
        return next((origin for origin in found if origin is not None), None)

    def step_of(self, thread: Waiter) -> Waiter | None:
        """The task that a thread is running."""
        stack = thread.stack or []
        if not any(frame.f_code.co_flags & inspect.CO_COROUTINE for frame in stack):
            return None
        current = asyncio_tasks.current_task(loop) if (loop := threads.loop_in(stack)) is not None else None
        candidates = self.tasks if current is None else [current]
        found = (self.of(task) for task in candidates if tasks.is_running(tasks.chain_of(task)))
        return next((step for step in found if step and step.stack and step.stack[0] in stack), None)

    def awaited_by(self, waiter: Waiter) -> list[Any]:
        """The tasks and threads whose end or result it waits for. A future stands for one that is not known."""
        if waiter not in self._awaited:
            self._awaited[waiter] = self._find_awaited(waiter)
        return self._awaited[waiter]

    def _find_awaited(self, waiter: Waiter) -> list[Any]:
        its = waiter.wait
        if its.primitive is wait.POLL:
            return self._main_of(waiter)
        if not waiter.is_task:
            if its.is_blocked and (step := self.step_of(waiter)) is not None:
                return [step.subject]
            if not its.is_blocked and threads.main_future_in(waiter.frames) is not None:
                return self._main_of(waiter)
        if its.primitive is wait.FUTURE:
            return [deliverer] if (deliverer := self._deliverers.get(id(its.on))) is not None else []
        return [each if _is_subject(each) else self._deliverers.get(id(each), each) for each in its.awaited]

    def _main_of(self, thread: Waiter) -> list[Any]:
        """What a thread runs its loop for."""
        if (future := threads.main_future_in(thread.stack or [])) is not None:
            found = tasks.wait_on_future(future)
            return list(found.awaited or [future])
        on_loop = [task for task in self.tasks if tasks.is_polled_through(task, thread.wait.on)]
        return [task for task in on_loop if is_main(task)]

    @_Cached
    def _deliverers(self) -> dict[int, Any]:
        """The task or thread that is working on each future, by the future's id."""
        found = {id(threads.job_future_in(frames)): threads.with_ident(ident) for ident, frames in self.stacks.items()}
        for task in self._paced(self.tasks):
            found.update((id(value), task) for value in tasks.delivered_by(task))
        found.pop(id(None), None)
        return found

    def holds_for(self, waiter: Waiter) -> list[Hold]:
        """Who has the lock, the permits or the pooled connections that it waits for."""
        its = waiter.wait
        if its.on is not None and its.primitive in (wait.ITEM, wait.CONDITION):
            return next((holds for parts, holds in self._pools if id(its.on) in parts), [])
        if its.on is None or not its.primitive.is_held:
            return []
        if id(its.on) not in self._holds:
            self._holds[id(its.on)] = self._find_holds(tasks.innermost_of(its.on), is_single=its.primitive is wait.LOCK)
        return self._holds[id(its.on)]

    def _find_holds(self, lock: object, *, is_single: bool) -> list[Hold]:
        holds = [*self._entered_by_tasks.get(id(lock), ())]
        holds += self._entered_by_threads.get(id(lock), ()) if threads.is_threads_lock(lock) else ()
        if holds and is_single:
            return holds
        owners = [*tasks.owners_of(lock), *map(threads.with_ident, filter(None, [threads.owner_of(lock)]))]
        # A `with` block is certain and has its line, so a loan or an owner only adds a holder that has none.
        for others in (self._lent_locks.get(id(lock), []), [Hold(owner, ()) for owner in owners]):
            known = {id(hold.holder) for hold in holds}
            holds += [hold for hold in others if id(hold.holder) not in known]
        return holds

    def needs_of(self, waiter: Waiter) -> list[Any]:
        """Whoever it waits for: `awaited_by`, or else the holders."""
        return self.awaited_by(waiter) or [hold.holder for hold in self.holds_for(waiter)]

    def reached_from(self, roots: Iterable[Waiter], edges: Callable[[Waiter], list[Any]]) -> Iterator[Waiter]:
        """The roots and all that they wait for, nearest first."""
        found = dict.fromkeys(roots)
        queue, followed = collections.deque(found), set()
        yield from list(found)
        while queue:
            waiter = queue.popleft()
            if waiter.is_task and waiter.wait.on is not None:  # all that wait on one semaphore lead to the same holders
                if id(waiter.wait.on) in followed:
                    continue
                followed.add(id(waiter.wait.on))
            for other in filter(None, map(self.of, edges(waiter))):
                if other not in found:
                    found[other] = None
                    queue.append(other)
                    yield other

    def _loans(self, *, of_locks: bool) -> dict[int, tuple[object, list[Hold]]]:
        """Each lock or pool with its holds, by its id. Locks are asked apart, since that reads every task."""
        found: dict[int, tuple[object, list[Hold]]] = {}
        for lender in self.session.lenders if self.session else ():
            for loan in lender.loans() if (getattr(lender, "name", None) == "lock") is of_locks else ():
                hold = Hold(loan.holder, loan.lines, None if of_locks else loan.noun)
                found.setdefault(id(loan.source), (loan.source, []))[1].append(hold)
        return found

    @_Cached
    def _lent_locks(self) -> dict[int, list[Hold]]:
        return {id(tasks.innermost_of(lock)): holds for lock, holds in self._loans(of_locks=True).values()}

    @_Cached
    def _pools(self) -> list[tuple[set[int], list[Hold]]]:
        """For each pool that has lent something: the ids of its parts, on one of which its callers wait."""
        return [(_parts_of(pool), holds) for pool, holds in self._loans(of_locks=False).values()]

    @_Cached
    def _entered_by_tasks(self) -> dict[int, list[Hold]]:
        return self._index((task, self._entered_by(task)) for task in self._paced(self.tasks))

    def _entered_by(self, task: Any) -> list[tuple[Any, Place | None]]:
        if tasks.is_running(chain := tasks.chain_of(task)):
            return waiter.entered if (waiter := self.of(task)) else []
        return [found for coroutine in chain for found in entered_by_coroutine(coroutine)]

    @_Cached
    def _entered_by_threads(self) -> dict[int, list[Hold]]:
        """Without what the tasks that they are running have entered."""
        entered = []
        for thread in self.threads():
            frames, step = thread.frames, self.step_of(thread)
            outside = frames[: len(frames) - len(step.frames)] if step else frames
            entered.append((thread.subject, [found for frame in outside for found in entered_by_frame(frame)]))
        return self._index(entered)

    def _index(self, entered: Iterable[tuple[Any, list[tuple[Any, Place | None]]]]) -> dict[int, list[Hold]]:
        found = collections.defaultdict(list)
        locks: dict[int, Any] = {}
        for subject, managers in entered:
            for manager, place in managers:
                if id(manager) not in locks:
                    locks[id(manager)] = tasks.innermost_of(manager), manager  # which keeps its id from being reused
                lock = locks[id(manager)][0]
                if lock is not None and (lock is manager or not self._has_let_go(subject, manager)):
                    found[id(lock)].append(Hold(subject, (place,) if place else ()))
        return dict(found)

    def _has_let_go(self, subject: Any, condition: object) -> bool:
        """`Condition.wait` releases the lock, though its caller is still in the `with` block."""
        waiter = self.of(subject)
        return waiter is None or waiter.wait.on is condition or tasks.is_in_condition_wait(waiter.chain)

    def _paced(self, things: list[Any]) -> Iterator[Any]:
        for index, thing in enumerate(things):
            if index % 128 == 127:
                self._pause()
            yield thing


def _is_subject(thing: object) -> bool:
    return tasks.is_task(thing) or threads.is_thread(thing)


def _parts_of(pool: object) -> set[int]:
    found, level = {id(pool)}, [pool]
    for _ in range(_POOL_DEPTH):
        following = [each for each in gc.get_referents(*level)[:_POOL_SIZE] if id(each) not in found]
        found.update(map(id, following))
        level = [each for each in following if not (callable(each) or is_boundary(each))]
    return found
