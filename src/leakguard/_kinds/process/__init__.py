"""Child processes, however they were started, and the descendants that outlive their parents."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakguard._core.kind import Details, Kind, Living, Waker
from leakguard._core.ledger import NEWEST, Origin, Owner
from leakguard._core.session import Session
from leakguard._cpython import loops, names, stacks
from leakguard._cpython.patches import Function
from leakguard._cpython.real import get_ident, running_loop
from leakguard._kinds._executors import Jobs, Pooled
from leakguard._kinds._executors import hooks as pools
from leakguard._kinds.process import hooks
from leakguard._kinds.process.hooks import BaseProcess
from leakguard._kinds.process.orphans import Orphans


def kinds(session: Session) -> list[Kind]:
    kind = Processes(session)
    return [kind.jobs, kind]  # jobs first, since each is reported in place of its worker


class Child:
    """Stands in for a process. Its origin keeps it alive until the process has ended."""

    daemon: bool | None = None
    process: weakref.ref[Any] | None = None  # multiprocessing's object for it
    forked = False  # it is a copy of us, so it holds our output open
    orphan: Any = None  # psutil's handle, if it is no longer our descendant
    job_reported = False

    def __init__(self, pid: int, target: names.Target) -> None:
        self.pid, self.target, self.name = pid, target, target.function

    @property
    def is_running(self) -> bool:
        if self.orphan is not None:
            return hooks.is_alive(self.orphan)
        running = hooks.is_child_running(self.pid)
        if running is None and (self.process is not None or not hasattr(os, "waitid")):  # maybe the fork server's
            return hooks.descendant(self.pid) is not None
        return bool(running)


class Processes(Living[Pooled], Waker):
    name = "process"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.jobs = _ProcessJobs(session, self)
        self._orphans = Orphans()
        self._launches: dict[int, Pooled] = {}  # by thread, while it is inside a launcher
        self._forks: dict[int, Pooled] = {}  # the same for a bare fork
        self._unplaced: Pooled | None = None  # a fork whose child we could not search for

    def install(self) -> None:
        patches = self.session.patches
        hooks.hook_popen(patches, self._launch)
        patches.wrap(BaseProcess, "start", self._watch_multiprocessing)
        for name in ("posix_spawn", "posix_spawnp", "system"):
            if hasattr(os, name):
                patches.wrap(os, name, self._watch_system if name == "system" else self._watch_spawn)
        self.session.around_fork |= {"before": self._forking, "after": self._forked}
        self._adopt_unseen(Origin.without_site(self, None))

    @contextlib.contextmanager
    def _launching(self) -> Iterator[Pooled | None]:
        """Around a call that starts a process. None if an outer launcher will note it."""
        launch = None
        with self.session.contain:
            if self.session.patches.active and get_ident() not in self._launches:
                launch = self._launches[get_ident()] = self.session.origins.trace(Pooled, self)
                self._mark(launch)
        try:
            yield launch
        finally:
            if launch is not None:
                del self._launches[get_ident()]
                with self.session.contain:
                    self._orphans.end(launch)

    def _mark(self, launch: Origin) -> None:
        if watches := self.session.wanting(self.name):  # a monitor lists no orphans
            self._orphans.begin(launch)
            for watch in watches if self._orphans.are_unwatched else ():
                watch.unwatched.add("orphaned processes, since the limit on file locks (ulimit -x) cannot be set")

    def _launch(self, start: Function, command: object, shell: bool) -> None:
        """`start()` returns the pid."""
        __tracebackhide__ = True
        with self._launching() as launch:
            pid = start()
        with self.session.contain:
            if launch is not None and type(pid) is int:
                if hooks.is_cached_worker(command):
                    launch.owners = None
                self._add(Child(pid, hooks.program(command, shell=shell)), launch)

    def _watch_spawn(self, original: Function) -> Function:
        def spawn(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            with self._launching() as launch:
                pid = original(*args, **kwargs)
            with self.session.contain:
                if launch is not None and type(pid) is int:
                    self._add(Child(pid, hooks.program(args[:1])), launch)
            return pid

        return spawn

    def _watch_system(self, original: Function) -> Function:
        def run(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            with self._launching() as launch:  # its shell has ended when it returns, but may have left orphans
                status = original(*args, **kwargs)
            if launch is not None:
                NEWEST.serial = max(NEWEST.serial, launch.serial)
            return status

        return run

    def _watch_multiprocessing(self, original: Function) -> Function:
        def start(process: Any) -> object:
            __tracebackhide__ = True
            target = None
            with self.session.contain:  # first, since `start` deletes the target
                target = hooks.target_of(process)
            with self._launching() as launch:
                result = original(process)
            with self.session.contain:
                if launch is not None and target is not None and (child := _child_for(process, target)) is not None:
                    self.jobs.enlist(launch)
                    self._add(child, launch)
                    self._note_worker()
            return result

        return start

    def _forking(self) -> None:
        """`os.fork` and uvloop's spawn do not tell their fork handlers the pid."""
        if get_ident() not in self._launches:
            fork = self._forks[get_ident()] = self.session.origins.trace(Pooled, self)
            self._mark(fork)

    def _forked(self) -> None:
        if (fork := self._forks.pop(get_ident(), None)) is not None:
            self._adopt_orphans(0)  # first, since one that has become our child is not this fork's
            self._orphans.end(fork)
            NEWEST.serial = max(NEWEST.serial, fork.serial)
            adopted = self._adopt_unseen(fork)
            self._unplaced = fork if adopted is None else None
            if any(child.forked for child in adopted) if adopted else not loops.is_compiled(running_loop()):
                self._note_worker()

    def _note_worker(self) -> None:
        for watch in self.session.watches:
            watch.has_forked = True

    def conclude(self, nobody: Owner) -> None:
        """Note children that passed no patch, such as an extension module's."""
        self.since(0)  # first, since orphans may have become our children
        if self._adopt_unseen(Origin.without_site(self, (nobody,))) is None and self.name in nobody.watch.kinds:
            nobody.watch.unwatched.add("child processes that passed no hook, since the process table cannot be read")

    def _adopt_unseen(self, launch: Origin) -> list[Child] | None:
        """Put the children that we have not seen down to `launch`. None if they cannot be listed."""
        if (listed := _children()) is None:
            return None
        unseen = [child for child in listed if self._noted(child.pid) is None]
        for child in unseen:
            self._add(child, launch)
        return unseen

    def _noted(self, pid: int) -> Pooled | None:
        origin = self.table.origins.get(pid)
        return origin if origin is not None and origin() is not None else None

    def _add(self, child: Child, launch: Origin) -> None:
        origin = Pooled.without_site(child, launch.owners)
        origin.parent, origin.lines = launch.parent, launch.lines
        vars(origin).update(vars(launch), stand_in=child)
        if child.orphan is None:
            self._orphans.follow(launch, origin)
        if len(self.table.origins) >= self.table.limit:
            self.running()  # lets go of those that have ended, so that the table can drop them
        self.table.add(child.pid, origin)

    def running(self, since: int = 0) -> list[tuple[Child, Pooled]]:
        origins = self.table.since(since)
        return [(child, origin) for origin in origins if (child := origin()) and self.is_live(origin, child)]

    def since(self, serial: int) -> Iterable[Pooled]:
        if self._unplaced is not None and self._adopt_unseen(self._unplaced) is not None:
            self._unplaced = None
        self._adopt_orphans(serial)
        return super().since(serial)

    def _adopt_orphans(self, since: int) -> None:
        for ancestor, handle, command in self._orphans.find(since):
            if self._noted(handle.pid) is None:
                child = Child(handle.pid, hooks.program(command))
                child.orphan = handle
                self._add(child, ancestor)

    def existing(self) -> Iterator[tuple[Any, Pooled]]:
        self.since(0)
        known = {child.pid: (child, origin) for child, origin in self.running()}
        yield from known.values()
        for child in _children() or ():
            if child.pid not in known:
                yield child, Pooled.without_site(child, ())

    def is_live(self, origin: Pooled, thing: Any) -> bool:
        if not (running := thing.is_running):
            origin.stand_in = None
        return bool(running)

    def asleep(self, deadline: float, since: int) -> Callable[[], bool] | None:
        """Nothing here shows what a child will do next."""
        return None if any(origin.owners for _, origin in self.running(since)) else lambda: True

    def target(self, origin: Pooled, thing: Any) -> names.Target:
        target: names.Target = thing.target
        return target

    def describe(self, origin: Pooled, thing: Any) -> Details:
        process = thing.process() if thing.process else None
        fix = None
        if origin.pool is not None:
            fix = "concurrent.futures.ProcessPoolExecutor.shutdown"
        elif process is not None and names.stored(type(process), "run") is not names.stored(BaseProcess, "run"):
            fix = stacks.stop_method_of(type(process))
        if fix is not None and fix.endswith(".close") and names.stored(process, "close") is BaseProcess.close:
            fix = None  # multiprocessing's own `close` stops nothing
        return Details(thing.target, thing.name, likely_fix=fix, more={"daemon": thing.daemon, "pid": thing.pid})


def _child_for(process: Any, target: names.Target) -> Child | None:
    pid, name, daemon = hooks.facts_of(process)
    if type(pid) is not int:
        return None
    child = Child(pid, target)
    child.name, child.daemon, child.process, child.forked = name, daemon, weakref.ref(process), True
    return child


def _children() -> list[Child] | None:
    """Our running children, as the system lists them. None if they cannot be listed now."""
    try:
        listed = hooks.children()
    except OSError:
        return None
    found = {}
    for pid, command, forked in listed or ():
        found[pid] = Child(pid, hooks.program(command))
        found[pid].forked = forked
    for process in hooks.started_by_multiprocessing():  # a fork server's are not our children
        child = _child_for(process, hooks.target_of_started(process))
        if child is not None and child.is_running:
            found[child.pid] = child
    return None if listed is None else list(found.values())


class _ProcessJobs(Jobs):
    name = "process"
    module, executor = pools.PROCESSES, "ProcessPoolExecutor"

    def __init__(self, session: Session, workers: Processes) -> None:
        super().__init__(session)
        self._workers = workers

    def describe_worker(self, origin: Pooled, job: object) -> Details | None:
        """A process pool does not say which worker has which job, so any of its workers stands in."""
        for child, worker in self._workers.running():
            if worker.pool is origin.pool and not child.job_reported:
                child.job_reported = True
                details = self._workers.describe(worker, child)
                return details._replace(target=self.target(origin, job), includes=[worker])
        return None
