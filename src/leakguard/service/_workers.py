"""A service's worker tasks, and what happens when one raises."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from leakguard.service._waiting import holding_up

_T = TypeVar("_T")
Factory = Callable[[], Coroutine[Any, Any, object]]
OnError = Callable[[BaseException, str], None]  # given the exception and the culprit, such as "worker 'mailer'"

log = logging.getLogger("leakguard.service")


class Workers:
    """The workers of one start. It is changed only on the loop that made it."""

    def __init__(self, service: str, fail: OnError) -> None:
        self.service = service
        self.fail = fail
        self.loop = asyncio.get_running_loop()
        self.tasks: dict[asyncio.Task[Any], contextvars.Context] = {}
        self.restarts: dict[Supervisor, asyncio.TimerHandle] = {}
        self.closed = False  # the stop has cancelled them, and no more may start
        self._one_was_cancelled = False
        self._spawning = 0

    def spawn(self, coro: Coroutine[Any, Any, _T], name: str | None, on_error: OnError) -> asyncio.Task[_T]:
        context = contextvars.copy_context()
        self._spawning += 1
        try:
            task = self.loop.create_task(coro, name=name, context=context)
        finally:
            self._spawning -= 1
        self.tasks[task] = context
        task.add_done_callback(functools.partial(self._ended, on_error))
        return task

    def _ended(self, on_error: OnError, task: asyncio.Task[Any]) -> None:
        self.tasks.pop(task, None)
        if task.cancelled():
            self._one_was_cancelled = True
        elif (error := task.exception()) is not None:
            # SystemExit and KeyboardInterrupt end the service, whatever kind of worker raised them.
            (on_error if isinstance(error, Exception) else self.fail)(error, f"worker {task.get_name()!r}")

    def log_error(self, error: BaseException, culprit: str) -> None:
        log.error("%s's %s raised, which does not fail the service", self.service, culprit, exc_info=error)

    def include_current_task(self) -> bool:
        # Under an eager task factory, a worker takes its first step inside spawn(), before it is in `tasks`.
        return self._spawning > 0 or asyncio.current_task() in self.tasks

    def any_cancelled(self) -> bool:
        return self._one_was_cancelled or any(task.cancelling() for task in self.tasks.copy())

    def inherit_holding_up(self) -> None:
        """Copy the caller's ``holding_up`` to each worker: what waits for the caller now waits for them too."""
        for context in self.tasks.values():
            context.run(holding_up.set, holding_up.get())

    async def close(self) -> None:
        """Cancel each worker once and wait for all to end, even if the caller is cancelled."""
        self.closed = True
        while self.restarts:
            self.restarts.popitem()[1].cancel()
        self.inherit_holding_up()
        for task in self.tasks:
            task.cancel()
        while self.tasks:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(list(self.tasks))


class Supervisor:
    """Runs a worker again when it raises. It uses callbacks, so each attempt's task is the factory's own coroutine."""

    def __init__(self, workers: Workers, factory: Factory, restarts: int, backoff: float, name: str | None) -> None:
        self._workers, self._factory, self._name = workers, factory, name
        self._restarts, self._backoff = restarts, backoff
        self._failures, self._delay, self._began = 0, backoff, 0.0

    def attempt(self) -> None:
        self._began = self._workers.loop.time()
        coro = self._factory()
        if not asyncio.iscoroutine(coro):
            raise TypeError(f"a supervised worker's factory must return a coroutine, but {self._factory!r} did not")
        self._workers.spawn(coro, self._name, self._raised)

    def _raised(self, error: BaseException, culprit: str) -> None:
        workers = self._workers
        # An attempt that lasted this long was healthy, so its failure is the first of a new series.
        if workers.loop.time() - self._began >= max(1, 100 * self._backoff):
            self._failures, self._delay = 0, self._backoff
        self._failures += 1
        if workers.closed:
            workers.log_error(error, culprit)
        elif self._failures > self._restarts:
            workers.fail(error, culprit)
        else:
            log.warning("%s's %s raised, and restarts in %g s", workers.service, culprit, self._delay, exc_info=error)
            workers.restarts[self] = workers.loop.call_later(self._delay, self._restart, culprit)
            self._delay *= 2

    def _restart(self, culprit: str) -> None:
        del self._workers.restarts[self]
        try:
            self.attempt()
        except Exception as error:
            self._raised(error, culprit)
