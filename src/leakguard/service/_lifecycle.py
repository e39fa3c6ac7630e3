"""The state machine. All that threads must agree on is one immutable *phase*, replaced only by compare-and-swap."""

from __future__ import annotations

import asyncio
import dataclasses
import enum
import math
import threading

from leakguard.service._run import ServiceRun, StopRequest, Watcher
from leakguard.service._timeouts import StopDeadline
from leakguard.service._waiting import also_holding_up, holding_up, pause


class State(enum.Enum):
    """Where a service is in its life. It can be started from ``STOPPED`` and from ``FAILED``."""

    STOPPED = "stopped"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class _ServicePhase:
    state: State
    run: ServiceRun | None = None  # None when STOPPED or FAILED
    request: StopRequest | None = None  # while STARTING, a stop that is to follow
    error: BaseException | None = None  # when STOPPED or FAILED, the latest run's


class Lifecycle:
    """The state machine. A caller that loses a swap reads the phase again and decides anew."""

    def __init__(self) -> None:
        self.phase = _ServicePhase(State.STOPPED)
        # A parent, or run(). Each is called with the error when the service fails, and with None when a stop begins.
        self.watchers: dict[object, Watcher] = {}
        # Re-entrant: garbage collection can close an unfinished start(), which swaps, while this thread holds it.
        self._lock = threading.RLock()

    @property
    def run(self) -> ServiceRun | None:
        return self.phase.run

    @property
    def error(self) -> BaseException | None:
        phase = self.phase
        return phase.run.error if phase.run else phase.error

    def _swap(self, expected: _ServicePhase, new: _ServicePhase) -> bool:
        with self._lock:
            if self.phase is not expected:
                return False
            self.phase = new
            return True

    async def start(self, service: object) -> bool:
        while True:
            phase = self.phase
            run = phase.run
            if run is None:
                run = ServiceRun(service, self._failed, self._finished)
                if self._swap(phase, _ServicePhase(State.STARTING, run)):
                    await self._run_on_start(run)
                    return True
            elif run.loop.is_closed():
                self._take_over(phase, run, StopRequest(awaited=False))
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
                    f"{run.name} cannot be restarted by its own worker, hook or child, because the stop waits for them;"
                    " call start() from a separate task"
                )
            else:
                await run.wait(run.ended)

    async def _run_on_start(self, run: ServiceRun) -> None:
        token = holding_up.set(also_holding_up(run.started))
        try:
            await run.on_start()
        except GeneratorExit:
            # The coroutine was closed: it cannot await, and the token belongs to another context.
            self._leave_starting(run)
            raise
        except BaseException:
            holding_up.reset(token)
            self._leave_starting(run)
            await run.outlast()
            raise
        holding_up.reset(token)
        run.came_up = True
        self._leave_starting(run)

    def _leave_starting(self, run: ServiceRun) -> None:
        while (phase := self.phase).run is run:
            state = State.RUNNING if run.came_up and phase.request is None else State.STOPPING
            if self._swap(phase, _ServicePhase(state, run, phase.request)):
                run.started.set()
                if state is State.STOPPING:
                    self._begin_stop(run)
                return

    async def stop(self, timeout: float | None = None) -> bool:
        deadline = StopDeadline(timeout)
        run = None
        try:
            while run := (phase := self.phase).run:
                if phase.state is State.RUNNING:
                    run.notice_sweep()
                inside = run.is_waiting_for_caller()
                request = StopRequest(awaited=not inside)
                if run.loop.is_closed():
                    run = self._take_over(phase, run, request)
                    if run is None:
                        continue
                elif phase.state is State.STOPPING or phase.request:
                    if inside:
                        await pause()  # so that a worker that calls stop() in a loop can still be cancelled
                        return False
                    if await run.wait(run.ended, deadline):
                        return False
                    continue
                elif not self._request_stop(phase, run, request):
                    continue
                if inside:
                    return True
                if await run.wait_for_own_stop(request, deadline):
                    return run.came_up
            return False
        finally:
            # The timeout still bounds the drain if this caller was cancelled, or could not wait.
            if run and deadline.left < math.inf:
                run.call_here(run.end_drains_after, deadline.left)

    async def ensure_stopped(self) -> None:
        """Stop the service and wait for the end, where a subclass's own stop() may have done neither."""
        while run := self.run:
            try:
                await self.stop()
            except asyncio.CancelledError:
                await run.outlast()
                raise
            await run.outlast()

    async def wait(self) -> None:
        while run := (phase := self.phase).run:
            if run.loop.is_closed():
                self._take_over(phase, run, StopRequest(awaited=False))
            elif run.owns_current_task():
                raise RuntimeError(
                    f"{run.name}'s own worker, hook or child cannot wait() for it: a stop waits for them"
                )
            elif await run.wait(run.ended):
                break
        # Read from the run that was waited for, since the service may have been started again by now.
        failed, error = (run.failed, run.error) if run else (phase.state is State.FAILED, phase.error)
        if failed and error is not None:
            raise error

    def _request_stop(self, phase: _ServicePhase, run: ServiceRun, request: StopRequest) -> bool:
        if phase.state is State.STARTING:
            return self._swap(phase, _ServicePhase(State.STARTING, run, request))
        if not self._swap(phase, _ServicePhase(State.STOPPING, run, request)):
            return False
        self._begin_stop(run)
        return True

    def _begin_stop(self, run: ServiceRun) -> None:
        run.call_here(run.begin_stop)
        self._tell_watchers(None)

    def _tell_watchers(self, error: BaseException | None) -> None:
        for watcher in self.watchers.copy().values():
            watcher(error)

    def _take_over(self, phase: _ServicePhase, dead: ServiceRun, request: StopRequest) -> ServiceRun | None:
        """Stop, on the caller's loop, a run whose own loop has closed: on_stop and its children's stops are left."""
        run = ServiceRun(dead.service, self._failed, self._finished)
        run.came_up, run.owes_on_stop, run.error, run.failed = dead.came_up, dead.owes_on_stop, dead.error, dead.failed
        if not self._swap(phase, _ServicePhase(State.STOPPING, run, request)):
            return None
        run.take_over(dead)
        self._begin_stop(run)
        return run

    def _failed(self, run: ServiceRun) -> None:
        while (phase := self.phase).run is run and phase.state is not State.STOPPING and phase.request is None:
            self._request_stop(phase, run, StopRequest(awaited=False))
        self._tell_watchers(run.error)

    def _finished(self, run: ServiceRun) -> None:
        phase = self.phase
        # This swap cannot lose: while a run's loop is open, only that loop leaves STOPPING.
        self._swap(phase, _ServicePhase(State.FAILED if run.failed else State.STOPPED, error=run.error))
        run.ended.set()
        if not (phase.request and phase.request.awaited):
            run.log_stop_error()
