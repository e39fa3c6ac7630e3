"""The state machine. All that threads must agree on is one immutable *phase*, replaced only by compare-and-swap."""

from __future__ import annotations

import dataclasses
import enum
import threading
from typing import TYPE_CHECKING

from leakguard.service._run import Run, StopRequest
from leakguard.service._waiting import also_holding_up, holding_up, pause

if TYPE_CHECKING:
    from leakguard.service._base import Service


class State(enum.Enum):
    """Where a service is in its life. It can be started from ``STOPPED`` and from ``FAILED``."""

    STOPPED = "stopped"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    FAILED = "failed"


@dataclasses.dataclass(frozen=True)
class _Phase:
    state: State
    run: Run | None = None  # None when STOPPED or FAILED
    request: StopRequest | None = None  # while STARTING, a stop that is to follow
    error: BaseException | None = None  # what is left of the latest run


class Lifecycle:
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
                run = Run(self, service)
                if self._swap(phase, _Phase(State.STARTING, run)):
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
                    f"{run.name} cannot be restarted by its own worker or on_stop(), because the stop waits for them;"
                    " call start() from a separate task"
                )
            else:
                await run.wait(run.ended)

    async def _run_on_start(self, run: Run) -> None:
        token = holding_up.set(also_holding_up(run.started))
        try:
            await run.call_hook("on_start")
        except GeneratorExit:
            # Closed from outside: this is not the context that was marked, and nothing may be awaited.
            self._leave_starting(run)
            raise
        except BaseException:
            holding_up.reset(token)
            self._leave_starting(run)
            await run.outlast()
            raise
        holding_up.reset(token)
        run.came_up = run.owes_on_stop = True
        self._leave_starting(run)

    def _leave_starting(self, run: Run) -> None:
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
            request = StopRequest(awaited=not inside)
            if run.loop.is_closed():
                run = self._take_over(phase, run, request)
                if run is None:
                    continue
            elif phase.state is State.STOPPING or phase.request:
                if inside:
                    await pause()  # so that a worker that asks in a loop can still be cancelled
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

    def _request_stop(self, phase: _Phase, run: Run, request: StopRequest) -> bool:
        if phase.state is State.STARTING:
            return self._swap(phase, _Phase(State.STARTING, run, request))
        if not self._swap(phase, _Phase(State.STOPPING, run, request)):
            return False
        run.begin_stop()
        return True

    def _take_over(self, phase: _Phase, dead: Run, request: StopRequest) -> Run | None:
        """Finish on this loop a run whose own has closed. Its workers can never run again, but on_stop is owed."""
        run = Run(self, dead.service)
        run.came_up, run.owes_on_stop, run.error = dead.came_up, dead.owes_on_stop, dead.error
        if not self._swap(phase, _Phase(State.STOPPING, run, request)):
            return None
        run.begin_stop()
        return run

    def crashed(self, run: Run) -> None:
        while (phase := self.phase).run is run and phase.state is not State.STOPPING and phase.request is None:
            self._request_stop(phase, run, StopRequest(awaited=False))

    def finished(self, run: Run) -> None:
        state = State.FAILED if run.error is not None and run.came_up else State.STOPPED
        phase = self.phase
        self._swap(phase, _Phase(state, error=run.error))  # cannot lose: only a live run's own loop ends STOPPING
        run.ended.set()
        if not (phase.request and phase.request.awaited):
            run.log_stop_error()
