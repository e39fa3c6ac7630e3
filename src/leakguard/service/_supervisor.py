"""Runs a worker again whenever it fails."""

from __future__ import annotations

import asyncio
import dataclasses
import random
from collections.abc import Callable, Coroutine
from typing import Any

from leakguard.service._timeouts import check_seconds
from leakguard.service._waiting import Latch
from leakguard.service._workers import WorkerGroup, log

Factory = Callable[[], Coroutine[Any, Any, object]]

# Not the module's generator: a program may have seeded that, and forked workers must not all restart in step.
_jitter = random.SystemRandom()


@dataclasses.dataclass(frozen=True)
class RestartPolicy:
    restarts: int | None
    backoff: float
    max_backoff: float

    def __post_init__(self) -> None:
        if isinstance(self.restarts, bool) or not isinstance(self.restarts, int | None):
            raise TypeError(f"restarts must be a whole number or None, not {self.restarts!r}")
        if self.restarts is not None and self.restarts < 0:
            raise ValueError(f"restarts must be 0 or more, not {self.restarts}")
        check_seconds("backoff", self.backoff)
        check_seconds("max_backoff", self.max_backoff)

    @property
    def healthy_after(self) -> float:
        """An attempt that lasts so many seconds has recovered, and its failure is the first of a new series."""
        return max(1, 100 * self.backoff)


class Supervisor:
    """One worker that runs the attempts, each as a worker of its own.

    None of the user's code runs in the supervisor's task, so its ``cancelling()`` is true only if somebody means to end
    it. In a shared task, a ``TaskGroup`` whose child fails would leave that count raised on Python 3.11 and 3.12.
    """

    def __init__(self, workers: WorkerGroup, factory: Factory, policy: RestartPolicy, name: str | None) -> None:
        self._workers, self._factory, self._policy = workers, factory, policy
        self._coro = self._call_factory()  # the latest attempt's. A bad factory raises in the caller of supervise().
        self._name: str = getattr(self._coro, "__qualname__", "worker") if name is None else name
        self._has_begun = False

    def start(self) -> asyncio.Task[None]:
        task = self._workers.spawn(self._run(), self._name, self._workers.fail)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not self._has_begun:  # it was cancelled before its first step
            self._coro.close()

    def _call_factory(self) -> Coroutine[Any, Any, object]:
        coro = self._factory()
        if not asyncio.iscoroutine(coro):
            raise TypeError(f"a supervised worker's factory must return a coroutine, but {self._factory!r} did not")
        return coro

    async def _run(self) -> None:
        workers, policy, culprit = self._workers, self._policy, f"worker {self._name!r}"
        task, failures, ceiling = asyncio.current_task(), 0, policy.backoff
        assert task is not None
        while True:
            began = workers.loop.time()
            if (error := await self._attempt(task)) is None:
                return
            if task.cancelling():
                workers.log_error(error, culprit)
                raise asyncio.CancelledError
            if workers.loop.time() - began >= policy.healthy_after:
                failures, ceiling = 0, policy.backoff
            failures, ceiling = failures + 1, min(ceiling, policy.max_backoff)
            if policy.restarts is not None and failures > policy.restarts:
                raise error
            delay = ceiling * _jitter.uniform(0.5, 1)
            log.warning("%s's %s raised, and restarts in %.3g s", workers.service, culprit, delay, exc_info=error)
            del error  # its traceback holds the attempt's variables
            workers.restarting[task] = self._name
            try:
                await Latch().wait(delay)  # unlike asyncio.sleep, tests do not patch it
            finally:
                del workers.restarting[task]
            ceiling *= 2

    async def _attempt(self, task: asyncio.Task[None]) -> Exception | None:
        """Run one attempt, and return the exception with which it failed."""
        try:
            if self._has_begun:
                self._coro = self._call_factory()
            self._has_begun = True
            attempt = self._workers.spawn(self._coro, self._name, lambda error, culprit: None)
        except Exception as error:
            return error
        self._workers.attempts[task] = attempt
        try:
            await attempt  # this passes a cancellation on to it, and waits for its end
        except asyncio.CancelledError as cancellation:
            if task.cancelling() and not attempt.cancelled() and isinstance(late := attempt.exception(), Exception):
                return late  # it raised just before the cancellation
            if task.cancelling():
                raise
            failure = RuntimeError(f"worker {self._name!r}, or something that it awaited, was cancelled")
            failure.__cause__ = cancellation
            return failure
        except Exception as error:
            return error
        except BaseException:
            if not attempt.done():
                raise
            # Such as SystemExit, which has failed the service and left the loop once already.
        finally:
            del self._workers.attempts[task]
        return None
