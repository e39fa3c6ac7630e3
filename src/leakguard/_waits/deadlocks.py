"""Decides whether a thread, such as the one that runs a test, will wait for ever. In doubt, it will not.

There are two proofs. Either nothing in the process can run again. Or all that the thread waits for wait for each
other, and nothing that can still run could release or cancel one of them.

Threads are read while they run, so one reading proves nothing. The same waits must be seen several times in a row.
"""

import threading
import weakref
from typing import Any, NamedTuple

from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._cpython.loops import Loop
from leakguard._cpython.places import module_of
from leakguard._cpython.real import OWN_THREADS
from leakguard._cpython.system import ask
from leakguard._waits import wait
from leakguard._waits.graph import WaitGraph
from leakguard._waits.hooks import schedulers, tasks, threads
from leakguard._waits.rescuers import can_be_rescued, wakers_of
from leakguard._waits.stuck import prove
from leakguard._waits.waiter import Waiter

_SIGHTINGS = 3
_MOST_FAILURES = 8  # in a row
_MAIN = threading.main_thread()


class _WaitRef(weakref.ref[Any]):
    """Identifies one wait. `regions` knows by its module that it wakes nothing."""

    __slots__ = ()


class Sighting(NamedTuple):
    """The waits that one reading found. It keeps nothing alive."""

    marks: list[_WaitRef]
    is_total: bool  # every thread was parked, and every loop idle
    unexplained: list[_WaitRef]  # the tasks among them that wait for nobody in particular, as on an event
    tasks: list[_WaitRef]

    def repeats(self, earlier: "Sighting | None") -> bool:
        if earlier is None or len(earlier.marks) != len(self.marks):
            return False
        return all(old() is new() is not None for old, new in zip(earlier.marks, self.marks, strict=True))


class DeadlockDetector:
    """Watches one thread. `spare_threads` is how many native threads are known to wake nobody."""

    def __init__(self, session: Session, ident: int, since: int, spare_threads: int = 0) -> None:
        self._session, self._ident, self._since, self._spare_threads = session, ident, since, spare_threads
        self._latest: Sighting | None = None
        self._repeats = self._totals = self._failures = 0

    def check(self) -> tuple[WaitGraph, Waiter] | None:
        """Call it a few times a second, from another thread. For a deadlock, returns the graph and the thread."""
        try:
            found = self._check()
        except Exception:  # by chance, since what is read keeps changing, unless it happens every time
            self._latest, self._failures = None, self._failures + 1
            if self._failures == _MOST_FAILURES:
                raise
            return None
        self._failures = 0
        return found

    def _check(self) -> tuple[WaitGraph, Waiter] | None:
        earlier, sighting = self._latest, self._sight(WaitGraph(self._session))
        if sighting is None:
            # A task's wait is known by its own future, so it may be recognised later. A thread's may not be.
            is_of_tasks = earlier is not None and len(earlier.marks) == len(earlier.tasks)
            self._latest, self._totals = earlier if is_of_tasks else None, 0
            return None
        self._latest = sighting
        if not sighting.repeats(earlier):
            self._repeats = self._totals = 0
        self._repeats, self._totals = self._repeats + 1, self._totals + 1 if sighting.is_total else 0
        if self._repeats < _SIGHTINGS:
            return None
        is_total = self._totals >= _SIGHTINGS and not self._may_be_signalled()
        needs_proof = not is_total or self._has_native_threads()
        # A graph holds what the tasks wait on, which would spoil the proof. So none exists at this point.
        proved = {*prove(mark() for mark in sighting.tasks)} if needs_proof and sighting.unexplained else set()
        graph = WaitGraph(self._session)
        if (again := self._sight(graph)) is None or not again.repeats(sighting):
            return None
        thread = graph.of(threads.with_ident(self._ident))
        if thread is None or (needs_proof and not all(id(mark()) in proved for mark in sighting.unexplained)):
            return None
        # Beside a native thread, it is total only if the proof has shown that no such thread can wake them.
        if is_total and again.is_total and (not needs_proof or (sighting.unexplained and self._is_all_known(graph))):
            return graph, thread
        return (graph, thread) if self._is_cycle(graph, thread, proved) else None

    def _sight(self, graph: WaitGraph) -> Sighting | None:
        """None unless the thread is parked, and so is all that it waits for."""
        thread = graph.of(threads.with_ident(self._ident))
        if thread is None or any(module_of(frame).startswith("leakguard._judge") for frame in thread.frames):
            return None  # the grace and the sweep bound their own waits
        if not (thread.wait.is_blocked or graph.awaited_by(thread)):
            return None
        group: list[Waiter] = []
        is_total = _is_all_parked(graph)
        for waiter in graph.reached_from([thread], graph.needs_of):
            if not (is_total or waiter is thread or waiter.wait.is_blocked):
                return None  # this early, since a test that does not hang should pay little
            group.append(waiter)
        waits = [each for each in group if each.wait.token is not None and each.wait.primitive is not wait.POLL]
        return Sighting(
            [_WaitRef(each.wait.token) for each in waits if each is not thread or len(group) == 1],
            is_total,
            [_WaitRef(each.subject) for each in group if each.is_task and not graph.needs_of(each)],
            [_WaitRef(each.subject) for each in group if each.is_task],
        )

    def _may_be_signalled(self) -> bool:
        """A child that the test started may also send Ctrl-C."""
        return bool(schedulers.users_signal_handlers()) or self._has_a_process()

    def _has_a_process(self) -> bool:
        """Whether one that the test started is still running, or a descendant of it."""
        kinds = [kind for kind in self._session.living if kind.name == "process"]
        started = ((kind, origin, origin()) for kind in kinds for origin in kind.since(self._since))
        return any(thing is not None and kind.is_live(origin, thing) for kind, origin, thing in started)

    def _has_native_threads(self) -> bool:
        """An extension's thread has no frames, and may call back at any time."""
        import psutil

        count = ask(lambda: psutil.Process().num_threads())
        known = len(WaitGraph(self._session).stacks.keys() | OWN_THREADS.keys()) + self._spare_threads
        return count is None or count > known

    def _is_all_known(self, graph: WaitGraph) -> bool:
        """Whether no thread of the group waits on something that a native thread might complete."""
        thread = graph.of(threads.with_ident(self._ident))
        group = graph.reached_from([thread] if thread else [], graph.needs_of)
        return all(each.is_task or graph.needs_of(each) for each in group)

    def _is_cycle(self, graph: WaitGraph, thread: Waiter, proved: set[int]) -> bool:
        group = list(graph.reached_from([thread], graph.needs_of))
        others = [each for task in graph.tasks if id(task) in proved and (each := graph.of(task))] if proved else []
        if not all(each.wait.is_blocked for each in group[1:]):
            return False
        known: set[int] = set()  # the locks whose holders have been checked
        for waiter in group:
            if waiter.is_task and waiter.wait.on is not None and id(waiter.wait.on) in known:
                continue
            known.add(id(waiter.wait.on))
            if needs := graph.needs_of(waiter):
                if not all(graph.of(each) for each in needs):
                    return False  # a holder has ended, or nobody is known to complete a future
            elif id(waiter.subject) not in proved or not any(wakers_of(waiter, others)):
                return False
        handlers = schedulers.users_signal_handlers()
        if schedulers.is_alarm_set(handlers) or (handlers and self._has_a_process()):
            return False
        return not can_be_rescued(graph, group, list(handlers.values()))


def _is_all_parked(graph: WaitGraph) -> bool:
    idle_runs = []
    for ident, frames in graph.stacks.items():
        subject = threads.with_ident(ident)
        if threads.serves_test_runner(subject, frames):
            continue
        if (thread := graph.of(subject)) is None or not thread.wait.is_blocked:
            return False
        if thread.wait.primitive is wait.POLL:
            idle_runs.append((thread.wait.on, subject is _MAIN))
    for poller, on_main_thread in idle_runs:
        if names.is_a(poller, Loop):
            is_idle = schedulers.is_loop_idle(poller, on_main_thread=on_main_thread)
        else:
            runs = [tasks.scheduler_of(task) for task in graph.trio_tasks if tasks.is_polled_through(task, poller)]
            is_idle = bool(runs) and schedulers.is_trio_idle(runs[0])
        if not is_idle:
            return False
    return not threads.is_any_starting()
