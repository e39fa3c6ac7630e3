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
OnError = Callable[[BaseException, str], None]  # given the exception and the culprit, such as "worker 'mailer'"

log = logging.getLogger("leakguard.service")


class WorkerGroup:
    """The workers of one start. It is changed only on the loop that made it."""

    def __init__(self, service: str, fail: OnError) -> None:
        self.service = service
        self.fail = fail
        self.loop = asyncio.get_running_loop()
        self.tasks: dict[asyncio.Task[Any], contextvars.Context] = {}
        # These two are by a supervisor's task: the attempt that it awaits, or its name while it waits to restart.
        self.attempts: dict[asyncio.Task[None], asyncio.Task[Any]] = {}
        self.restarting: dict[asyncio.Task[None], str] = {}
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

    def disown(self, task: asyncio.Task[Any]) -> None:
        """The stop will neither cancel nor wait for this worker, or for the supervisor that awaits it."""
        for each in (task, *(supervisor for supervisor, attempt in self.attempts.items() if attempt is task)):
            self.tasks.pop(each, None)

    def any_cancelled(self) -> bool:
        return self._one_was_cancelled or any(task.cancelling() for task in self.tasks.copy())

    def inherit_holding_up(self) -> None:
        """Copy the caller's ``holding_up`` to each worker: what waits for the caller now waits for them too."""
        for context in self.tasks.values():
            context.run(holding_up.set, holding_up.get())

    async def close(self) -> None:
        """Cancel each worker once and wait for all to end, even if the caller is cancelled."""
        self.closed = True
        self.inherit_holding_up()
        awaited = set(self.attempts.values())  # each gets its cancellation from its supervisor
        for task in self.tasks:
            if task not in awaited:
                task.cancel()
        while self.tasks:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(list(self.tasks))
