"""A *run*: everything from one start to the end of its stop. It belongs to the loop that started it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import inspect
import logging
import threading
from collections.abc import Awaitable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from leakguard.service._waiting import Latch, also_holding_up, holding_up, pause

if TYPE_CHECKING:
    from leakguard.service._base import Service
    from leakguard.service._lifecycle import Lifecycle

_T = TypeVar("_T")
_log = logging.getLogger("leakguard.service")

# A loop tells nobody when it closes or pauses, so a caller that waits on another loop has to look.
_POLL_SECONDS = 0.05
_PAUSED_POLLS = 20


@dataclasses.dataclass
class StopRequest:
    """Made by whoever asks first for a run to stop."""

    awaited: bool  # whether that caller is still there to be given on_stop's exception


class Run:
    """The workers of one start, and the stop that ends them. Only its own loop touches its tasks."""

    def __init__(self, lifecycle: Lifecycle, service: Service) -> None:
        self.service = service
        self.name = type(service).__name__
        self.loop = asyncio.get_running_loop()
        self.started = Latch()  # on_start is over, one way or the other
        self.ended = Latch()
        self.came_up = False  # on_start returned
        self.owes_on_stop = False
        self.error: BaseException | None = None
        self._lifecycle = lifecycle
        self._thread = threading.current_thread()
        self._workers: dict[asyncio.Task[Any], contextvars.Context] = {}
        self._spawning = 0
        self._stopper: asyncio.Task[None] | None = None
        self._stop_errors: list[BaseException] = []  # at most one; pop() hands it to exactly one thread

    def call_hook(self, name: str) -> Awaitable[object]:
        result = getattr(self.service, name)()
        if not inspect.isawaitable(result):
            raise TypeError(f"{self.name}.{name} must be defined with `async def`")
        return result

    def is_here(self) -> bool:
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False

    def owns_current_task(self) -> bool:
        if not self.is_here():
            return False
        task = asyncio.current_task()
        # An eager worker takes its first step inside spawn(), before it is listed.
        return self._spawning > 0 or task in self._workers or task is self._stopper

    def is_waiting_for_caller(self) -> bool:
        held_up = holding_up.get()
        return self.owns_current_task() or any(x in held_up and not x.is_set for x in (self.started, self.ended))

    def release_swept_caller(self) -> None:
        """Let a worker that calls stop() during a runner's final sweep wait for that stop, as an outsider does.

        The sweep waits only for the tasks that it cancelled, so the loop would otherwise close in mid-stop.
        """
        task = asyncio.current_task()
        if task is not None and task in self._workers and all(other.cancelling() for other in asyncio.all_tasks()):
            del self._workers[task]

    def spawn(self, coro: Coroutine[Any, Any, _T], name: str | None) -> asyncio.Task[_T]:
        context = contextvars.copy_context()
        self._spawning += 1
        try:
            worker = self.loop.create_task(coro, name=name, context=context)
        finally:
            self._spawning -= 1
        self._workers[worker] = context
        worker.add_done_callback(self._worker_ended)
        return worker

    def _worker_ended(self, worker: asyncio.Task[Any]) -> None:
        self._workers.pop(worker, None)
        if worker.cancelled() or (error := worker.exception()) is None:
            return
        if self.error is None:
            self.error = error
        self._lifecycle.crashed(self)
        _log.error("%s is stopping because its worker %r raised", self.name, worker.get_name(), exc_info=error)

    def begin_stop(self) -> None:
        if not self.is_here():
            with contextlib.suppress(RuntimeError):  # the loop has closed, which whoever waits will see
                self.loop.call_soon_threadsafe(self.begin_stop)
            return
        coro = self._stop()
        # A task that is cancelled before its first step never enters its coroutine, so enter it here.
        coro.send(None)
        # Not create_task(): an eager factory would run the stop inside the worker that asked for it.
        self._stopper = asyncio.Task(coro, loop=self.loop, name=f"{self.name}.stop")
        # From a callback, so that this task too is done before anybody learns that the service has stopped.
        self._stopper.add_done_callback(self._stopper_ended)

    async def _stop(self) -> None:
        # Only a sweep of all tasks cancels this one. The sweep waits for it, so the stop can still complete.
        with contextlib.suppress(asyncio.CancelledError):
            await pause()
        held_up = also_holding_up(self.ended)
        holding_up.set(held_up)
        for worker, context in self._workers.items():
            context.run(holding_up.set, held_up)
            worker.cancel()
        while self._workers:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(list(self._workers))
        while self._stopper and self._stopper.cancelling():
            self._stopper.uncancel()
        if self.owes_on_stop:
            self.owes_on_stop = False
            await self.call_hook("on_stop")

    def _stopper_ended(self, stopper: asyncio.Task[None]) -> None:
        self._stopper = None
        try:
            stopper.result()
        except BaseException as error:
            self._stop_errors.append(error)
        self._lifecycle.finished(self)

    def _take_stop_error(self) -> BaseException | None:
        try:
            return self._stop_errors.pop()
        except IndexError:
            return None

    def log_stop_error(self) -> None:
        error = self._take_stop_error()
        if error is not None and not isinstance(error, asyncio.CancelledError):
            _log.error("%s.on_stop raised, and no caller was waiting for it", self.name, exc_info=error)

    async def wait_for_own_stop(self, request: StopRequest) -> bool:
        """Like :meth:`wait`, for the caller that asked for the stop, which is given on_stop's exception."""
        try:
            ended = await self.wait(self.ended)
        except BaseException:
            request.awaited = False
            self.log_stop_error()
            raise
        if (error := self._take_stop_error()) is not None:
            raise error
        return ended

    async def outlast(self) -> None:
        """Wait for the end as a task group does: a cancellation is raised only afterwards."""
        cancellation = None
        while not self.ended.is_set and not self.loop.is_closed():
            try:
                await self.wait(self.ended)
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation

    async def wait(self, latch: Latch) -> bool:
        """Wait for ``latch`` on any loop. Return False if this run's loop closes first."""
        paused = 0
        while not latch.is_set and not self.loop.is_closed():
            # A loop that is paused in a third thread may be resumed there. In ours, or in a dead one, it will not.
            stranded = self._thread is threading.current_thread() or not self._thread.is_alive()
            paused = paused + 1 if stranded and not self.loop.is_running() else 0
            if paused > _PAUSED_POLLS:
                raise RuntimeError(
                    f"{self.name} was started on an event loop that is neither running nor closed, so its workers"
                    " cannot end; run that loop or close it"
                )
            await latch.wait(None if self.is_here() else _POLL_SECONDS)
        return latch.is_set
