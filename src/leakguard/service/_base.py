"""The class that users derive from."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

from leakguard.service._lifecycle import Lifecycle, State
from leakguard.service._run import ServiceRun
from leakguard.service._supervisor import Factory, RestartPolicy, Supervisor
from leakguard.service._timeouts import check_seconds

_T = TypeVar("_T")
_S = TypeVar("_S", bound="Service")


class Service:
    """Owns worker tasks and child services, and can be started, stopped and restarted from any task or thread.

    Subclasses override :meth:`on_start`, :meth:`on_drain` and :meth:`on_stop`. They need not call
    ``super().__init__()``.
    """

    async def on_start(self) -> None:
        """Make this run's queues and events, and :meth:`spawn` its workers.

        If it raises, the workers and children are stopped but :meth:`on_stop` does not run.
        """

    async def on_drain(self) -> None:
        """Finish queued work. It runs first in a stop, while the workers still run.

        It is cancelled at the stop's timeout, and skipped after a failure.
        """

    async def on_stop(self) -> None:
        """Release what :meth:`on_start` acquired. Every worker has ended by now, and the children still run."""

    @property
    def state(self) -> State:
        """The state at this instant."""
        return lifecycle_of(self).phase.state

    @property
    def error(self) -> BaseException | None:
        """The first exception of a critical worker or a child since the latest start."""
        return lifecycle_of(self).error

    @property
    def degraded(self) -> frozenset[str]:
        """The names of the supervised workers that are waiting to be restarted, here and in its descendants."""
        run = lifecycle_of(self).run
        family = run.family() if run else ()
        return frozenset(name for each in family for name in each.workers.restarting.copy().values())

    async def start(self) -> bool:
        """Start the service on the running loop, and return whether this call was the one that did."""
        return await lifecycle_of(self).start(self)

    async def stop(self, timeout: float | None = None) -> bool:
        """Drain, end the workers, run :meth:`on_stop`, stop the children, and return whether this call did that.

        After ``timeout`` seconds it cancels the drain and raises :class:`StopTimeout`. The stop goes on then, as it
        does if the caller is cancelled. For the service's own workers, hooks and children, which the stop waits
        for, this asks for the stop and returns.
        """
        if timeout is not None:
            check_seconds("timeout", timeout)
        return await lifecycle_of(self).stop(timeout)

    async def wait(self) -> None:
        """Return when the service has stopped, or raise :attr:`error` if it failed."""
        await lifecycle_of(self).wait()

    def spawn(
        self, coro: Coroutine[Any, Any, _T], name: str | None = None, *, critical: bool = True
    ) -> asyncio.Task[_T]:
        """Run ``coro`` as a worker, which a stop cancels. If it raises and is ``critical``, the service fails.

        Raises ``RuntimeError``, and closes ``coro``, unless the service is starting or running on this loop. During
        the drain, the service's own workers and hook can still spawn.
        """
        if not asyncio.iscoroutine(coro):
            owner = type(self).__name__
            raise TypeError(f"{owner}.spawn() takes a coroutine, as in spawn(self.work()), but got {coro!r}")
        try:
            workers = _open_run(self, "spawn", "spawn a worker").workers
        except RuntimeError:
            coro.close()
            raise
        return workers.spawn(coro, name, workers.fail if critical else workers.log_error)

    def supervise(
        self,
        factory: Factory,
        *,
        restarts: int | None = None,
        backoff: float = 0.1,
        max_backoff: float = 30,
        name: str | None = None,
    ) -> asyncio.Task[None]:
        """Run ``factory()`` as a worker, and again whenever it fails. Return the task that runs these attempts.

        Cancelling that task ends them. An attempt fails if it raises, or is cancelled in any other way. The delay is
        random, between half and all of a limit that doubles from ``backoff`` up to ``max_backoff``.

        Past ``restarts`` failures in a row the service fails, and with None it never does. An attempt that lasts 100
        times ``backoff``, and at least a second, resets the count and the delay.
        """
        if not callable(factory):
            if asyncio.iscoroutine(factory):
                factory.close()
            owner = type(self).__name__
            raise TypeError(f"{owner}.supervise() takes a function, as in supervise(self.work), but got {factory!r}")
        policy = RestartPolicy(restarts, backoff, max_backoff)
        return Supervisor(_open_run(self, "supervise", "spawn a worker").workers, factory, policy, name).start()

    async def start_child(self, service: _S) -> _S:
        """Start ``service`` and return it. It is stopped after :meth:`on_stop`, and if it fails, so does this one."""
        if not isinstance(service, Service):
            raise TypeError(f"{type(self).__name__}.start_child() takes an instance of Service, but got {service!r}")
        run, child = _open_run(self, "start_child", "start a child"), lifecycle_of(service)
        if child.run and run in child.run.family():
            raise ValueError(f"{run.name} cannot be its own child or descendant")
        run.children[child] = service  # before its start, so that a concurrent stop waits for it
        try:
            await service.start()
        except BaseException:
            if child.run is None:
                run.forget(child)
            raise
        if child not in run.children or run.ended.is_set:
            await service.stop()
            raise RuntimeError(f"{run.name} stopped while its child {type(service).__name__} was starting")
        if child.error is not None:
            raise child.error
        run.watch(child)
        return service

    def _error_for_failed_child(self, child: Service, error: BaseException) -> BaseException:
        return error

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: types.TracebackType | None
    ) -> None:
        run = lifecycle_of(self).phase.run
        try:
            await self.stop()
        except asyncio.CancelledError:
            # A cancelled anyio scope cancels every await in it, so without this the block would end before the workers.
            if run and isinstance(error, asyncio.CancelledError):
                await run.outlast()
            raise


def lifecycle_of(service: Service) -> Lifecycle:
    # Made on first use, since a subclass may never call our __init__. setdefault is atomic.
    attributes = vars(service)
    found: Lifecycle = attributes.get("_Service__life") or attributes.setdefault("_Service__life", Lifecycle())
    return found


def _open_run(service: Service, method: str, action: str) -> ServiceRun:
    """Return the current run, if the caller may add a worker or child to it."""
    owner, phase = type(service).__name__, lifecycle_of(service).phase
    run = phase.run
    if run and not run.is_here():
        raise RuntimeError(f"{owner}.{method}() must be called on the event loop that started the service")
    if run is None or (phase.state is State.STOPPING and not run.is_draining_for_caller()):
        raise RuntimeError(f"{owner} is {phase.state.value}: it can {action} only while starting or running")
    return run
