"""A base class for asyncio services whose ``start`` and ``stop`` are safe to call at any time.

Everything from one start to the end of its stop is a *run*, and belongs to the loop that started it. All that
threads must agree on is one immutable *phase*, which is only ever replaced by compare-and-swap.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import enum
import inspect
import logging
import threading
import types
from collections.abc import Awaitable, Coroutine, Generator
from typing import Any, Self, TypeVar

__all__ = ["Service", "State"]

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

# A loop tells nobody when it closes or pauses, so a caller that waits on another loop has to look.
_POLL_SECONDS = 0.05
_PAUSED_POLLS = 20

# The starts and stops that are waiting for the current code, which therefore must not wait for them. A context
# variable, so that it follows a hook through gather(), shield() and the hooks of the services that it owns.
_holding_up: contextvars.ContextVar[tuple[_Latch, ...]] = contextvars.ContextVar("leakguard.service", default=())


class State(enum.Enum):
    """Where a service is in its life. It can be started from ``STOPPED`` and from ``FAILED``."""

    STOPPED = "stopped"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    FAILED = "failed"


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
    def __lifecycle(self) -> _Lifecycle:
        # Made on first use, since a subclass may never call our __init__. setdefault is atomic.
        attributes = vars(self)
        found: _Lifecycle = attributes.get("_Service__life") or attributes.setdefault("_Service__life", _Lifecycle())
        return found


@dataclasses.dataclass
class _StopRequest:
    """Made by whoever asks first for a run to stop."""

    awaited: bool  # whether that caller is still there to be given on_stop's exception


@dataclasses.dataclass(frozen=True)
class _Phase:
    state: State
    run: _Run | None = None  # None when STOPPED or FAILED
    request: _StopRequest | None = None  # while STARTING, a stop that is to follow
    error: BaseException | None = None  # what is left of the latest run


class _Lifecycle:
    """The state machine. A caller that loses a swap reads the phase again and decides anew."""

    def __init__(self) -> None:
        self.phase = _Phase(State.STOPPED)
        self._lock = threading.RLock()  # re-entrant, because the collector can close an abandoned start anywhere

    def _swap(self, expected: _Phase, new: _Phase) -> bool:
        with self._lock:
            if self.phase is not expected:
                return False
            self.phase = new
            return True

    async def start(self, service: Service) -> bool:
        while True:
            phase = self.phase
            run = phase.run
            if run is None:
                run = _Run(self, service)
                if self._swap(phase, _Phase(State.STARTING, run)):
                    await self._run_on_start(run)
                    return True
            elif run.loop.is_closed():
                self._take_over(phase, run, _StopRequest(awaited=False))
            elif phase.state is State.RUNNING:
                return False
            elif phase.state is State.STARTING:
                if run.is_waiting_for_caller():
                    return False
                # If that start fails, this caller tries its own: False must not hide a service that never ran.
                if await run.wait(run.started) and run.came_up:
                    return False
            elif run.owns_current_task():
                raise RuntimeError(
                    f"{run.name} cannot be restarted by its own worker or on_stop(), because the stop waits for them;"
                    " call start() from a separate task"
                )
            else:
                await run.wait(run.ended)

    async def _run_on_start(self, run: _Run) -> None:
        token = _holding_up.set(_also_holding_up(run.started))
        try:
            await run.call_hook("on_start")
        except GeneratorExit:
            # Closed from outside: this is not the context that was marked, and nothing may be awaited.
            self._leave_starting(run)
            raise
        except BaseException:
            _holding_up.reset(token)
            self._leave_starting(run)
            await run.outlast()
            raise
        _holding_up.reset(token)
        run.came_up = run.owes_on_stop = True
        self._leave_starting(run)

    def _leave_starting(self, run: _Run) -> None:
        while (phase := self.phase).run is run:
            state = State.RUNNING if run.came_up and phase.request is None else State.STOPPING
            if self._swap(phase, _Phase(state, run, phase.request)):
                run.started.set()
                if state is State.STOPPING:
                    run.begin_stop()
                return

    async def stop(self) -> bool:
        while True:
            phase = self.phase
            run = phase.run
            if run is None:
                return False
            if phase.state is State.RUNNING:
                run.release_swept_caller()
            inside = run.is_waiting_for_caller()
            request = _StopRequest(awaited=not inside)
            if run.loop.is_closed():
                run = self._take_over(phase, run, request)
                if run is None:
                    continue
            elif phase.state is State.STOPPING or phase.request:
                if inside:
                    await _pause()  # so that a worker that asks in a loop can still be cancelled
                    return False
                if await run.wait(run.ended):
                    return False
                continue
            elif not self._request_stop(phase, run, request):
                continue
            if inside:
                return True
            if await run.wait_for_own_stop(request):
                return run.came_up

    def _request_stop(self, phase: _Phase, run: _Run, request: _StopRequest) -> bool:
        if phase.state is State.STARTING:
            return self._swap(phase, _Phase(State.STARTING, run, request))
        if not self._swap(phase, _Phase(State.STOPPING, run, request)):
            return False
        run.begin_stop()
        return True

    def _take_over(self, phase: _Phase, dead: _Run, request: _StopRequest) -> _Run | None:
        """Finish on this loop a run whose own has closed. Its workers can never run again, but on_stop is owed."""
        run = _Run(self, dead.service)
        run.came_up, run.owes_on_stop, run.error = dead.came_up, dead.owes_on_stop, dead.error
        if not self._swap(phase, _Phase(State.STOPPING, run, request)):
            return None
        run.begin_stop()
        return run

    def crashed(self, run: _Run) -> None:
        while (phase := self.phase).run is run and phase.state is not State.STOPPING and phase.request is None:
            self._request_stop(phase, run, _StopRequest(awaited=False))

    def finished(self, run: _Run) -> None:
        state = State.FAILED if run.error is not None and run.came_up else State.STOPPED
        phase = self.phase
        self._swap(phase, _Phase(state, error=run.error))  # cannot lose: only a live run's own loop ends STOPPING
        run.ended.set()
        if not (phase.request and phase.request.awaited):
            run.log_stop_error()


class _Run:
    """The workers of one start, and the stop that ends them. Only its own loop touches its tasks."""

    def __init__(self, lifecycle: _Lifecycle, service: Service) -> None:
        self.service = service
        self.name = type(service).__name__
        self.loop = asyncio.get_running_loop()
        self.started = _Latch()  # on_start is over, one way or the other
        self.ended = _Latch()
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
        held_up = _holding_up.get()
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
            await _pause()
        held_up = _also_holding_up(self.ended)
        _holding_up.set(held_up)
        for worker, context in self._workers.items():
            context.run(_holding_up.set, held_up)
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

    async def wait_for_own_stop(self, request: _StopRequest) -> bool:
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

    async def wait(self, latch: _Latch) -> bool:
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


class _Latch:
    """An event that is set once, and that any number of loops can wait for."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}

    def set(self) -> None:
        self.is_set = True
        for event, loop in self._waiters.copy().items():
            with contextlib.suppress(RuntimeError):  # that waiter's loop has closed
                loop.call_soon_threadsafe(event.set)

    async def wait(self, timeout: float | None) -> None:
        event = asyncio.Event()
        # Listed first and checked second, the reverse of set(), so that no wake-up falls between the two.
        self._waiters[event] = loop = asyncio.get_running_loop()
        timer = None if timeout is None else loop.call_later(timeout, event.set)
        try:
            if not self.is_set:
                await event.wait()
        finally:
            del self._waiters[event]
            if timer:
                timer.cancel()


def _also_holding_up(latch: _Latch) -> tuple[_Latch, ...]:
    return (*(other for other in _holding_up.get() if not other.is_set), latch)


@types.coroutine
def _pause() -> Generator[None, None, None]:
    """Give the loop one turn, whatever a test has put in the place of ``asyncio.sleep``."""
    yield
