"""Threads of the `threading` module, the workers of thread pools among them."""

from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from leakguard._core.kind import Details, Kind, Living, Waker
from leakguard._core.ledger import Origin, Owner, Owners, next_serial
from leakguard._core.origins import BLOCKS
from leakguard._core.session import Session
from leakguard._cpython import anyio, greenlets, names, stacks
from leakguard._cpython.places import Place
from leakguard._cpython.real import Real, get_ident
from leakguard._kinds._executors import Jobs, Pooled
from leakguard._kinds._executors import hooks as pools
from leakguard._kinds.thread import hooks
from leakguard._kinds.thread.exit_hooks import ExitHooks
from leakguard._kinds.thread.hooks import CACHE_WORKERS, POOL_WORKER


def kinds(session: Session) -> list[Kind]:
    kind = Threads(session)
    return [kind.jobs, kind]  # jobs first, since each is reported in place of its worker


class StartedThread(Pooled):
    """A thread's origin."""

    named: names.Target  # taken at the start, since a thread deletes its target as it ends
    is_plugins = False
    error = ""


def _describe(thread: object, target: names.Target) -> Details | None:
    frames = hooks.frames_of(thread)
    if target.function in (*CACHE_WORKERS, "multiprocessing.pool.worker"):
        job = hooks.job_of_cache_worker(frames)
        if job is None and target.function in CACHE_WORKERS:
            return None
        target = job or target
    shown = stacks.from_entry(frames, target.function)
    waiting_on = None
    if hooks.is_timer(thread) and not shown:
        waiting_on = "threading.Timer"
    elif shown and target.function != POOL_WORKER:
        waiting_on = stacks.library_call(shown) or stacks.builtin_call(shown[-1])
    stack, fix = [Place.of(frame) for frame in shown], stacks.stop_method(target, shown)
    return Details(target, hooks.name_of(thread), stack, waiting_on, fix, {"daemon": hooks.is_daemon(thread)})


class Threads(Living[StartedThread], Waker):
    name = "thread"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.jobs = _ThreadJobs(session, self)
        self._cache_workers: dict[int, StartedThread] = {}  # by their first serial
        self._exit_hooks = ExitHooks()
        self._spared: dict[object, StartedThread] = {}  # those that an exit hook will stop, by their lines
        self._untimed: dict[int, Callable[[], bool]] = {}  # by ident, for waits with no timeout: the last proof
        self._foreign: set[int] = set()  # threads that `threading` did not start and that predate us, such as xdist's
        self._older: dict[int, Origin] = {}  # the other threads that predate us, by id

    def install(self) -> None:
        self._foreign = hooks.foreign_idents()
        self._older = {id(thread): Origin(thread) for thread in hooks.everywhere()}
        self.session.origins.of_this_thread = self._current_origin
        self.session.patches.before(hooks.Thread, "start", self._starting)
        self._exit_hooks.install(self.session.patches)

    def _starting(self, thread: object) -> None:
        if hooks.ident_of(thread) is not None:
            return  # a second start, which is about to raise
        origin = self.session.origins.trace(StartedThread, thread)
        origin.named = hooks.target_of(thread)._replace(bound_to=None)
        if (function := origin.named.function) == POOL_WORKER:
            self.jobs.enlist(origin)
            origin.is_worker = origin.pool is not None
        hooks.on_error(thread, lambda error: vars(origin).update(error=names.error_text(error)))
        origin.running_since, origin.is_plugins = Real.clock(), origin.owners is None
        if function in CACHE_WORKERS:
            self._cache_workers[origin.serial] = origin
        if function in CACHE_WORKERS or function in hooks.HELPERS:
            origin.owners = None
        self.table.add(id(thread), origin)

    def _current_origin(self) -> Origin | None:
        """The origin that this thread passes on: its job's, if it is running one."""
        if (job := self.jobs.running.get(get_ident())) is not None:
            return self.jobs.table.of(job)
        return self.table.of(hooks.with_ident(get_ident()))

    def switching(self, owners: Owners) -> None:
        """A cached worker serves many tests, so it is put down to the one that left it busy."""
        for key, origin in self._cache_workers.copy().items():  # other threads add to it meanwhile
            if (thread := origin()) is not None and not hooks.is_busy_cache_worker(thread, origin.named.function):
                origin.owners = None
            elif thread is None or (hooks.ident_of(thread) is not None and not hooks.is_running(thread)):
                self._cache_workers.pop(key, None)
            elif origin.owners is None:
                origin.owners, origin.serial = _without_bystanders(owners, thread), next_serial()
                self.table.add(id(thread), origin)

    def conclude(self, nobody: Owner) -> None:
        for thread in hooks.everywhere():
            is_older = (known := self._older.get(id(thread))) is not None and known() is thread
            if not (is_older or hooks.is_foreign(thread) or self.table.of(thread) or thread is hooks.MAIN):
                self.table.add(id(thread), self._made_up(thread, (nobody,)))
                self.session.patches.blind("threads, since one began without passing threading.Thread.start")

    def _made_up(self, thread: object, owners: Owners) -> StartedThread:
        target = hooks.target_of(thread)._replace(bound_to=None)
        is_helper = target.function in hooks.HELPERS or hooks.is_foreign(thread) or thread is hooks.MAIN
        is_default = target.function == POOL_WORKER and pools.is_default_worker(hooks.name_of(thread))
        origin = StartedThread.without_site(thread, None if is_helper or is_default else owners)
        origin.named = target
        return origin

    def since(self, serial: int) -> list[StartedThread]:
        """One thread from each line is excused if an exit hook will stop it. More would pile up until then."""
        origins = [each for each in super().since(serial) if each.owners and hooks.is_running(each())]
        if origins and (reach := self._exit_hooks.reach()):
            for origin in origins:
                spared = self._spared.get(line := origin.lines and (origin.lines[0].code, origin.lines[0].offset))
                if (spared is None or not hooks.is_running(spared())) and ExitHooks.would_stop(origin(), reach):
                    self._spared[line] = origin
        return origins

    def function_of(self, thread: object) -> str:
        job = self.jobs.job_of(thread)
        origin = None if job is None else self.jobs.table.of(job)
        return (hooks.target_of(thread) if origin is None else self.jobs.target(origin, job)).function

    def existing(self) -> Iterator[tuple[Any, StartedThread]]:
        for thread in hooks.everywhere():
            origin = self.table.of(thread) or self._made_up(thread, ())
            if (job := self.jobs.job_of(thread)) is not None:  # it goes by its job's name and origin
                noted = self.jobs.table.of(job) or Pooled.without_site(job, ())
                origin = StartedThread.without_site(thread, noted.blamed)
                origin.lines, origin.heritage = noted.lines, noted.heritage
                origin.named = self.jobs.target(noted, job)
            elif origin.named.function in CACHE_WORKERS and origin.owners is None:
                origin = self._made_up(thread, ())
            yield thread, origin

    def is_live(self, origin: StartedThread, thing: Any) -> bool:
        if not hooks.is_running(thing) or (origin.pool is not None and origin.pool.is_default):
            return False
        function = origin.named.function
        return function not in CACHE_WORKERS or hooks.is_busy_cache_worker(thing, function)

    def target(self, origin: StartedThread, thing: Any) -> names.Target:
        return origin.named

    def describe(self, origin: StartedThread, thing: Any) -> Details | None:
        if origin.named.function != POOL_WORKER:
            now = hooks.target_of(thing)  # which also has the object that it is bound to
            owner = now.bound_to if now.function == origin.named.function else None
            details = _describe(thing, origin.named._replace(bound_to=owner))
            if details is not None and any(each is origin for each in [*self._spared.values()]):
                return details._replace(more={**(details.more or {}), "allowed": True})
            return details
        if self.jobs.job_of(thing) is not None:
            return None  # it is judged when that job is
        details = _describe(thing, names.Target(POOL_WORKER, True))
        return details and details._replace(likely_fix="concurrent.futures.ThreadPoolExecutor.shutdown")

    def ending(self, origin: StartedThread, thing: Any, *, claim: bool) -> str:
        return origin.error

    def holding_exit(self, since: int) -> list[Any]:
        """The threads that Python would join at exit. It joins a pool's even if they are daemons."""
        return [
            thread
            for origin in self.table.since(since)
            if origin.owners is not None and (thread := origin()) is not None and hooks.is_running(thread)
            if (not hooks.is_daemon(thread) if origin.pool is None else hooks.ident_of(thread) in self.jobs.running)
        ]

    def asleep(self, deadline: float, since: int) -> Callable[[], bool] | None:
        if greenlets.are_threads():
            return None
        frames = stacks.of_other_threads()
        proofs = [self._parked(ident, frame, deadline) for ident, frame in frames.items() if ident not in self._foreign]
        if None in proofs:
            return None
        # A thread that is being started has no frame yet, and its starter seems to be parked.
        seen = set(frames)
        proofs.append(lambda: not hooks.starting() and stacks.of_other_threads().keys() <= seen)
        return lambda: all(proof is not None and proof() for proof in proofs)

    def _parked(self, ident: int, frame: FrameType, deadline: float) -> Callable[[], bool] | None:
        """If the thread sleeps past the deadline unless it is woken: a check that it has not been."""
        if (earlier := self._untimed.get(ident)) is not None and earlier():
            return earlier  # leaked threads pile up, and each verdict asks about them all
        origin = self.table.of(hooks.with_ident(ident))
        if origin is not None and origin.is_plugins:
            return lambda: True
        if origin is not None and origin.named.function == anyio.WORKER and not anyio.is_busy(origin()):
            return lambda: not anyio.is_busy(origin())  # at its timeout it only retires
        if origin is not None and origin.pool is not None and hooks.waits_for_job(frame):
            return lambda: self.jobs.has_none_for(origin, ident)
        if (wait := hooks.condition_wait(frame)) is None:
            return None
        timeout, is_unnotified = wait
        if timeout is None:
            self._untimed[ident] = is_unnotified
        # A timed wait began after its thread did, which bounds how soon it can end.
        began = origin.running_since if origin is not None else None
        if timeout is not None and not (began and isinstance(timeout, int | float) and began + timeout > deadline):
            return None
        return is_unnotified if is_unnotified() else None


def _without_bystanders(owners: Owners, thread: object) -> Owners:
    """A block does not answer for a job that another task handed to anyio meanwhile."""
    if all(owner.watch.whole_run for owner in owners) or (context := hooks.context_of_cache_worker(thread)) is None:
        return owners
    return tuple(owner for owner in owners if owner.watch.whole_run or owner in context.get(BLOCKS, ()))


class _ThreadJobs(Jobs):
    name = "thread"
    module, executor = pools.THREADS, "ThreadPoolExecutor"

    def __init__(self, session: Session, workers: Threads) -> None:
        super().__init__(session)
        self.running: dict[int, Any] = {}  # by their threads' idents
        self._workers = workers

    def install(self) -> None:
        super().install()
        patches = self.session.patches
        self.session.loops.each_class(lambda cls: patches.after(cls, "set_default_executor", self._made_default))

    def hook(self, module: Any) -> None:
        super().hook(module)
        pools.hook_running(self.session.patches, module, self.running)

    def _made_default(self, result: None, args: tuple[Any, ...], kwargs: dict[str, object]) -> None:
        if (executor := args[1] if len(args) > 1 else kwargs.get("executor")) is not None:
            self.pool_of(executor).give_to(args[0])

    def job_of(self, thread: object) -> Any:
        job = self.running.get(hooks.ident_of(thread)) or pools.job_in(hooks.frames_of(thread))
        return None if job is None or job.future.done() else job

    def describe_worker(self, origin: Pooled, job: object) -> Details | None:
        for ident, running in self.running.copy().items():
            if running is job and (thread := hooks.with_ident(ident)) is not None:
                details = _describe(thread, self.target(origin, job))
                worker = self._workers.table.of(thread)
                return details and details._replace(includes=[worker] if worker else [])
        return None

    def delivering(self, since: int) -> Iterable[object]:
        for job in self.running.copy().values():
            origin = self.table.of(job) if job.future.done() else None
            if origin is not None and origin.serial > since and (loop := self.loop_of(origin, job)) is not None:
                yield loop

    def has_none_for(self, worker: Pooled, ident: int) -> bool:
        """Whether the worker's pool is open, with nothing in its queue, and the worker still waits."""
        executor = worker.pool() if worker.pool else None
        if executor is None or pools.is_shut_down(executor):
            return False
        jobs = [origin() for origin in self.since(0) if origin.pool is worker.pool]
        frame = stacks.of_other_threads().get(ident)
        return all(job is None or job.future.running() for job in jobs) and bool(frame and hooks.waits_for_job(frame))
