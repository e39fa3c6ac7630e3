"""Who waits for whom, among the tasks and threads of this process."""

import collections
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import names, stacks, trio
from leakguard._cpython import tasks as asyncio_tasks
from leakguard._cpython.peek import outwards
from leakguard._cpython.places import Place, module_of
from leakguard._cpython.real import OWN_THREADS, get_ident
from leakguard._waits import wait
from leakguard._waits.awaits import is_main
from leakguard._waits.holds import Holding, Holds
from leakguard._waits.hooks import tasks, threads
from leakguard._waits.wait import CurrentWait
from leakguard._waits.waiter import Cached, Waiter, paced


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
        self._holds = Holds(weakref.proxy(self), session, pause)  # no cycle, so users' objects are let go at once
        self._unwound: dict[FrameType, int] = {}
        self._waiters: dict[int, Waiter] = {}
        self._awaited: dict[Waiter, list[Any]] = {}

    @Cached
    def stacks(self) -> dict[int, list[FrameType]]:
        """Each thread's frames, outermost first, by its ident."""
        found = {ident: outwards(frame)[::-1] for ident, frame in stacks.of_other_threads().items()}
        if get_ident() not in OWN_THREADS:
            found[get_ident()] = threads.before_signal(stacks.of_thread(get_ident()))
        return {ident: frames for ident, frames in found.items() if frames}

    @Cached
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

    @Cached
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
        return [*self.threads(), *(waiter for task in paced(self.tasks, self._pause) if (waiter := self.of(task)))]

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
            return Waiter(subject, CurrentWait(wait.UNKNOWN), chain)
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

    @Cached
    def _deliverers(self) -> dict[int, Any]:
        """The task or thread that is working on each future, by the future's id."""
        found = {id(threads.job_future_in(frames)): threads.with_ident(ident) for ident, frames in self.stacks.items()}
        for task in paced(self.tasks, self._pause):
            found.update((id(value), task) for value in tasks.delivered_by(task))
        found.pop(id(None), None)
        return found

    def holds_for(self, waiter: Waiter) -> list[Holding]:
        """Who has the lock, the permits or the pooled connections that it waits for."""
        return self._holds.of(waiter)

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


def _is_subject(thing: object) -> bool:
    return tasks.is_task(thing) or threads.is_thread(thing)
