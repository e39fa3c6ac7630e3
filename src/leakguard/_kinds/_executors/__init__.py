"""The executors of `concurrent.futures`: who made each, whose it is, and the jobs that it was given."""

import concurrent.futures
import weakref
from collections.abc import Iterable
from typing import Any

from leakguard._core.kind import Details, Living, Waker
from leakguard._core.ledger import Origin, Owners
from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._cpython.real import getframe, running_loop
from leakguard._kinds._executors import hooks


class Pool(Origin):
    """The origin of an executor. It has no lines if it was made before we watched."""

    is_default = False  # a loop owns it, and shuts it down
    _loop: weakref.ref[Any] | None = None

    @property
    def loop(self) -> Any:
        return self._loop() if self._loop else None

    def give_to(self, loop: object) -> None:
        self.is_default, self._loop = True, weakref.ref(loop) if loop else None


class Pooled(Origin):
    """The origin of what may be an executor's worker or job."""

    pool: Pool | None = None

    def join(self, pool: Pool) -> bool:
        """Whether that gave it the lines at which the pool was made."""
        self.pool = pool
        if pool.is_default or not pool.lines:
            return False
        self.lines, self.heritage = pool.lines, pool.heritage
        return True


class Jobs(Living[Pooled], Waker):
    """The jobs of one sort of executor. A running one is reported as its worker, with its own function and blame."""

    module: str
    executor: str

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._pools: dict[int, Pool] = {}

    def install(self) -> None:
        self.session.patches.when_imported(self.module, f"the jobs of a {self.executor}", self.hook)

    def hook(self, module: Any) -> None:
        self.session.patches.after(getattr(module, self.executor), "__init__", self._made)
        hooks.hook_jobs(self.session.patches, module, self._submitted)

    def enlist(self, worker: Pooled) -> None:
        """If an executor is starting this worker, make it the executor's: its lines, and a fixture's blame."""
        if (executor := hooks.calling_executor()) is None or not worker.join(pool := self.pool_of(executor)):
            return
        if pool.owners is None or any(owner.fixture is not None for owner in pool.owners):
            worker.owners = pool.owners

    def pool_of(self, executor: object) -> Pool:
        pool = self._pools.get(id(executor))
        if pool is None or pool() is not executor:
            pool = self._remember(Pool.without_site(executor, ()))
            if hooks.is_default(executor):
                pool.give_to(running_loop())
        return pool

    def _remember(self, pool: Pool) -> Pool:
        if len(self._pools) % 64 == 63:
            for key in [key for key, each in self._pools.copy().items() if each() is None]:
                self._pools.pop(key, None)
        self._pools[id(pool())] = pool
        return pool

    def _made(self, result: None, args: tuple[Any, ...], kwargs: object) -> None:
        pool = self._remember(self.session.origins.trace(Pool, args[0]))
        if (loop := hooks.loop_making(args[0], getframe(2))) is not None:
            pool.give_to(loop)

    def _submitted(self, job: object) -> None:
        if (executor := hooks.calling_executor()) is not None:
            origin = self.session.origins.trace(Pooled, job)
            origin.join(self.pool_of(executor))
            self.table.add(id(job), origin)

    def is_live(self, origin: Pooled, thing: Any) -> bool:
        return not thing.future.done()

    def target(self, origin: Pooled, thing: Any) -> names.Target:
        return hooks.target_of(thing, [place.code for place in origin.wrappers])

    def describe(self, origin: Pooled, thing: Any) -> Details | None:
        """A job that is only queued is no leak: whatever holds up the queue is."""
        return self.describe_worker(origin, thing) if thing.future.running() else None

    def describe_worker(self, origin: Pooled, job: object) -> Details | None:
        raise NotImplementedError

    def loop_of(self, origin: Pooled, thing: Any) -> object:
        return None if origin.pool is None else origin.pool.loop

    def ending(self, origin: Pooled, thing: Any, *, claim: bool) -> str | None:
        if thing.future.cancelled():
            return None
        return "" if (error := hooks.peek_error(thing)) is None else names.error_text(error)

    def finished_on(self, loop: object, since: int) -> Iterable[Owners]:
        # A finished job is dropped at once, but its origin stays in the table for a while.
        for origin in reversed(self.table.origins.copy().values()):
            if origin.owners and origin.serial > since and self.loop_of(origin, None) is loop:
                yield origin.owners

    def _unfinished(self, loop: Any) -> list[Pooled]:
        origins = self.since(self.session.loops.since(loop))
        return [
            each for each in origins if self.loop_of(each, None) is loop and (job := each()) and not job.future.done()
        ]

    def holds_up(self, loop: object) -> bool:
        return bool(self._unfinished(loop))

    def abandon(self, loop: Any) -> list[str]:
        unfinished = self._unfinished(loop)
        functions = [self.target(origin, job).function for origin in unfinished if (job := origin()) is not None]
        if executors := [executor for job in unfinished if job.pool and (executor := job.pool())]:
            for executor in executors:
                executor.shutdown(wait=False, cancel_futures=True)
            loop.set_default_executor(concurrent.futures.ThreadPoolExecutor())  # the runner shuts down this one instead
        return functions
