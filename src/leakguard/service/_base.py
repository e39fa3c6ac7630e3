"""The class that users derive from."""

from __future__ import annotations

import asyncio
import types
from collections.abc import Coroutine
from typing import Any, Self, TypeVar

from leakguard.service._lifecycle import Lifecycle, State

_T = TypeVar("_T")


class Service:
    """Owns a set of worker tasks, and can be started, stopped and restarted from any task or thread.

    Subclasses override :meth:`on_start` and :meth:`on_stop`. They need not call ``super().__init__()``.
    """

    async def on_start(self) -> None:
        """Make this run's queues and events, and :meth:`spawn` its workers.

        If it raises, the workers are stopped but :meth:`on_stop` does not run.
        """

    async def on_stop(self) -> None:
        """Release what :meth:`on_start` acquired. Every worker has ended by now."""

    @property
    def state(self) -> State:
        """The state at this instant."""
        return self.__lifecycle.phase.state

    @property
    def error(self) -> BaseException | None:
        """The first exception that a worker raised since the latest start."""
        phase = self.__lifecycle.phase
        return phase.run.error if phase.run else phase.error

    async def start(self) -> bool:
        """Start the service on the running loop, and return whether this call was the one that did."""
        return await self.__lifecycle.start(self)

    async def stop(self) -> bool:
        """Cancel and await the workers, run :meth:`on_stop`, and return whether this call was the one that did.

        The stop completes even if the caller is cancelled. The service's own workers and hooks cannot wait for
        their own end: for them this asks for the stop and returns.
        """
        return await self.__lifecycle.stop()

    def spawn(self, coro: Coroutine[Any, Any, _T], name: str | None = None) -> asyncio.Task[_T]:
        """Run ``coro`` as a worker: a stop cancels it, and if it raises, the service fails.

        Raises ``RuntimeError``, and closes ``coro``, unless the service is starting or running on this loop.
        """
        owner = type(self).__name__
        if not asyncio.iscoroutine(coro):
            raise TypeError(f"{owner}.spawn() takes a coroutine, as in spawn(self.work()), but got {coro!r}")
        phase = self.__lifecycle.phase
        if phase.run is None or phase.state is State.STOPPING:
            coro.close()
            raise RuntimeError(f"{owner} is {phase.state.value}: it can spawn a worker only while starting or running")
        if not phase.run.is_here():
            coro.close()
            raise RuntimeError(f"{owner}.spawn() must be called on the event loop that started the service")
        return phase.run.spawn(coro, name)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: types.TracebackType | None
    ) -> None:
        run = self.__lifecycle.phase.run
        try:
            await self.stop()
        except asyncio.CancelledError:
            # A cancelled anyio scope cancels every await in it, so the block would end before its workers do.
            if run and isinstance(error, asyncio.CancelledError):
                await run.outlast()
            raise

    @property
    def __lifecycle(self) -> Lifecycle:
        # Made on first use, since a subclass may never call our __init__. setdefault is atomic.
        attributes = vars(self)
        found: Lifecycle = attributes.get("_Service__life") or attributes.setdefault("_Service__life", Lifecycle())
        return found
