"""What the monitor asks of each kind beyond `Living`: which of its things count, and where each is."""

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from leakguard._core.kind import Details, Living
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import names, stacks, tasks
from leakguard._cpython.peek import outwards
from leakguard._cpython.real import FREE_THREADED, running_loop
from leakguard._kinds._coroutines import describe_coroutine
from leakguard._kinds.process import Processes
from leakguard._kinds.task import Tasks
from leakguard._kinds.task.trio_tasks import TrioTasks
from leakguard._kinds.thread import Threads
from leakguard._kinds.thread import hooks as threads
from leakguard._monitor import hooks
from leakguard._monitor.lines import LinePicker
from leakguard._waits import awaits

Locate = Callable[[Any], FrameType | None]


def readers_of(session: Session) -> list["KindReader"]:
    """A process pool does not say which worker has a job, so only its workers are listed."""
    workers = session.kind(Threads)
    return [
        _AsyncioTaskReader(session.kind(Tasks)),
        _TrioTaskReader(session.kind(TrioTasks)),
        _JobReader(workers),
        _ThreadReader(workers),
        _ProcessReader(session.kind(Processes)),
        *(_ResourceReader(kind) for kind in session.living if kind.name == "resource"),
    ]


class KindReader:
    """The defaults suit a kind whose things run no code."""

    can_be_stuck = False

    def __init__(self, kind: Living[Any]) -> None:
        self.kind = kind

    def origins(self) -> list[Origin]:
        return self.kind.table.everything()

    def unnoted(self) -> Iterator[Origin]:
        """What exists now although the kind did not see it start."""
        for thing, origin in self.kind.existing():
            if origin.owners is not None and self.kind.table.of(thing) is None:
                yield origin

    def recogniser(self) -> Callable[[object], bool]:
        """A function that says whether an object, which exists already, is one of this kind's things."""
        return lambda thing: self.kind.table.of(thing) is not None

    def is_listed(self, origin: Origin) -> bool:
        """For what is older than the monitor. Runners' and libraries' own machinery is not."""
        return origin.owners is not None

    def is_idle(self, thing: Any) -> bool:
        """Whether it is live, but should not count as alive just now."""
        return False

    def has_finished(self, thing: Any) -> bool:
        """Whether it is a finished task, which something keeps in memory."""
        return False

    def error_of(self, thing: Any) -> Exception | None:
        """The exception of a finished task, if nobody has retrieved it."""
        return None

    def coroutine_of(self, thing: Any) -> object:
        return None

    def locator(self, lines: LinePicker) -> Locate | None:
        """A function that gives the frame at which each thing waits. It serves for one moment only."""
        return None

    def details(self, origin: Origin, thing: Any) -> Details | None:
        return self.kind.describe(origin, thing)


class _RunningReader(KindReader):
    """For things that have stacks. Without the GIL, reading a frame that another thread may run can crash."""

    def is_readable(self, thing: Any) -> bool:
        return not FREE_THREADED

    def details(self, origin: Origin, thing: Any) -> Details | None:
        return self.kind.describe(origin, thing) if self.is_readable(thing) else None


class _TaskReader(_RunningReader):
    def locator(self, lines: LinePicker) -> Locate:
        return lambda task: lines.of_coroutine(self.coroutine_of(task)) if self.is_readable(task) else None


class _AsyncioTaskReader(_TaskReader):
    can_be_stuck = True

    def has_finished(self, thing: Any) -> bool:
        return bool(thing.done())

    def error_of(self, thing: Any) -> Exception | None:
        return hooks.unretrieved_error(thing)

    def coroutine_of(self, thing: Any) -> object:
        return tasks.coroutine_of(thing)

    def is_readable(self, thing: Any) -> bool:
        return not FREE_THREADED or thing.get_loop() is running_loop()

    def details(self, origin: Origin, thing: Any) -> Details | None:
        if not self.is_readable(thing):
            return None
        # A generic target's variables are not read. Up to Python 3.12, that would keep their values alive.
        target = names.Target(origin.tally.function, True)
        details = describe_coroutine(self.coroutine_of(thing), target, thing.get_name())
        return details._replace(waiting_on=details.waiting_on or awaits.awaited_future(thing))


class _TrioTaskReader(_TaskReader):
    def has_finished(self, thing: Any) -> bool:
        return True

    def coroutine_of(self, thing: Any) -> object:
        return thing.coro


class _ThreadReader(_RunningReader):
    kind: Threads

    def is_idle(self, thing: Any) -> bool:
        return threads.ident_of(thing) in self.kind.jobs.running  # a pool's busy worker is listed as its job

    def locator(self, lines: LinePicker) -> Locate | None:
        return _thread_locator(lines, threads.ident_of)


class _JobReader(_RunningReader):
    def __init__(self, workers: Threads) -> None:
        super().__init__(workers.jobs)
        self._running = workers.jobs.running

    def is_idle(self, thing: Any) -> bool:
        return not thing.future.running()

    def locator(self, lines: LinePicker) -> Locate | None:
        idents = {id(job): ident for ident, job in self._running.copy().items()}
        return _thread_locator(lines, lambda job: idents.get(id(job), 0))


def _thread_locator(lines: LinePicker, ident_of: Callable[[Any], int]) -> Locate | None:
    if FREE_THREADED:
        return None
    frames = stacks.of_other_threads()
    return lambda thing: lines.of_frames(outwards(frames.get(ident_of(thing)))[::-1])


class _ProcessReader(KindReader):
    def unnoted(self) -> Iterator[Origin]:
        for child, origin in self.kind.existing():
            noted = self.kind.table.origins.get(child.pid)
            if origin.owners is not None and (noted is None or noted() is not child):
                origin.stand_in = child
                yield origin

    def is_listed(self, origin: Origin) -> bool:
        """A session disowns the children that it finds at its start, as it does machinery."""
        return origin.owners is not None or not origin.lines


class _ResourceReader(KindReader):
    """The kind's things stand in for the user's objects. Of those that hold each other, the outermost counts."""

    def origins(self) -> list[Origin]:
        return sorted(self.kind.since(0), key=lambda origin: origin.serial)

    def recogniser(self) -> Callable[[object], bool]:
        ids = {id(resource.thing()) for origin in self.kind.since(0) if (resource := origin()) is not None}
        return lambda thing: thing is not None and id(thing) in ids
