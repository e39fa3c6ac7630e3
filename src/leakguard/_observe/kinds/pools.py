"""The executors of `concurrent.futures`: who made each, whose it is, and which jobs it was given."""

import concurrent.futures
import sys
import weakref
from types import FrameType
from typing import Any

from leakguard._observe import names
from leakguard._observe.ledger import Origin, Table
from leakguard._observe.lineage import Lineage, running_loop
from leakguard._observe.loops import Loop, Loops
from leakguard._observe.patches import Patches
from leakguard._observe.places import PLUMBING, module_of, role_of

_MODULES = ("concurrent.futures.thread", "concurrent.futures.process")


class Pool:
    """The `detail` of a worker's or a job's origin."""

    def __init__(self, executor: object, origin: Origin | None) -> None:
        self.executor: weakref.ref[Any] = weakref.ref(executor)
        self.origin = origin  # None if it was made before we watched
        self.is_default = False  # a loop owns it, and shuts it down
        self._loop: weakref.ref[Loop] | None = None

    @property
    def loop(self) -> Loop | None:
        return self._loop() if self._loop else None

    def give_to(self, loop: Loop | None) -> None:
        self.is_default, self._loop = True, weakref.ref(loop) if loop else None


class Pools:
    def __init__(self, patches: Patches, lineage: Lineage, loops: Loops) -> None:
        self.thread_jobs, self.process_jobs = Table(), Table()
        self._patches, self._lineage = patches, lineage
        self._pools: dict[int, Pool] = {}
        patches.each_subclass(concurrent.futures.Executor, self._class_defined)
        loops.each_class(lambda cls: patches.after(cls, "set_default_executor", self._made_default))

    def enlist(self, worker: Origin) -> Pool | None:
        """If an executor is starting this worker, make it the executor's: its site, and a fixture's blame."""
        pool = self._calling_pool(("_adjust_thread_count", "_spawn_process"))
        if pool is not None and pool.origin is not None and not pool.is_default:
            worker.copy_site(pool.origin)
            tag = pool.origin.tag
            if tag is None or any(blame.fixture is not None for blame in tag):
                worker.tag = tag
        return pool

    def _class_defined(self, cls: type) -> None:
        if cls.__module__ in _MODULES and cls.__name__.endswith("PoolExecutor"):
            jobs = self.thread_jobs if cls.__name__ == "ThreadPoolExecutor" else self.process_jobs
            self._patches.after(cls, "__init__", self._made)
            # A work item exists before any worker can see it, which is not so of the future that `submit` returns.
            # The module is gone if an in-process pytest run imported it, and then so is all use of this class.
            if (work_item := getattr(sys.modules.get(cls.__module__), "_WorkItem", None)) is not None:
                self._patches.after(work_item, "__init__", lambda _, args, __: self._submitted(jobs, args[0]))

    def _made(self, result: None, args: tuple[Any, ...], kwargs: object) -> None:
        executor = args[0]
        pool = self._remember(Pool(executor, self._lineage.trace(executor)))
        caller = sys._getframe(2)
        if module_of(caller) == "asyncio.base_events":
            pool.give_to(caller.f_locals.get("self"))
        elif names.stored(executor, "_thread_name_prefix") in ("uvloop", "winloop"):  # compiled, so no frame
            pool.give_to(running_loop())

    def _made_default(self, result: None, args: tuple[Any, ...], kwargs: dict[str, object]) -> None:
        executor = args[1] if len(args) > 1 else kwargs.get("executor")
        if executor is not None:
            self._pool_of(executor).give_to(args[0])

    def _submitted(self, jobs: Table, item: object) -> None:
        if (pool := self._calling_pool(("submit",))) is not None:
            origin = self._lineage.trace(item)
            origin.detail = pool
            if pool.origin is not None and not pool.is_default:
                origin.copy_site(pool.origin)
            jobs.add(id(item), origin)

    def _calling_pool(self, methods: tuple[str, ...]) -> Pool | None:
        frame: FrameType | None = sys._getframe(1)
        for _ in range(10):  # past our own frames, and those of other libraries that wrap `start`
            if frame is None:
                break
            if frame.f_code.co_name in methods and role_of(frame) == PLUMBING and module_of(frame) in _MODULES:
                return self._pool_of(frame.f_locals["self"])
            frame = frame.f_back
        return None

    def _pool_of(self, executor: object) -> Pool:
        pool = self._pools.get(id(executor))
        if pool is None or pool.executor() is not executor:
            pool, loop = self._remember(Pool(executor, None)), running_loop()
            if is_default_executor(executor, loop):
                pool.give_to(loop)
        return pool

    def _remember(self, pool: Pool) -> Pool:
        key, executor = id(pool.executor()), pool.executor()
        self._pools[key] = pool
        pool.executor = weakref.ref(executor, lambda _: self._pools.pop(key, None))
        return pool


def is_default_executor(executor: object, loop: Loop | None) -> bool:
    """For an executor whose making nobody saw."""
    prefix = names.stored(executor, "_thread_name_prefix")
    return prefix in ("asyncio", "uvloop", "winloop") or names.stored(loop, "_default_executor") is executor
