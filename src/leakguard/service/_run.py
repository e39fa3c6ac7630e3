"""A *run*: everything from one start to the end of its stop. It belongs to the loop that started it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol

from leakguard.service._timeouts import StopDeadline, indent, stack
from leakguard.service._waiting import Latch, also_holding_up, holding_up, pause
from leakguard.service._workers import WorkerGroup, log

# A loop gives no notice when it closes or pauses, so a caller on another loop polls for that.
_POLL_SECONDS = 0.05
_PAUSED_POLLS = 20

Watcher = Callable[[BaseException | None], None]


@dataclasses.dataclass
class StopRequest:
    """Made by whoever asks first for a run to stop."""

    awaited: bool  # whether that caller is still waiting, and so can be given a hook's exception


class ChildLifecycle(Protocol):
    """What a run needs of a child service's state machine."""

    watchers: dict[object, Watcher]

    @property
    def run(self) -> ServiceRun | None: ...

    async def ensure_stopped(self) -> None: ...


class ServiceRun:
    """The hooks, workers and children of one start, and the stop that ends them."""

    def __init__(
        self, service: Any, on_failure: Callable[[ServiceRun], None], on_end: Callable[[ServiceRun], None]
    ) -> None:
        self.service = service
        self.name = type(service).__name__
        self.loop = asyncio.get_running_loop()
        self.workers = WorkerGroup(self.name, self.fail)
        self.children: dict[ChildLifecycle, Any] = {}  # with each one's service, in the order of their starts
        self.started = Latch()  # on_start has returned or raised
        self.ended = Latch()
        self.came_up = False  # start() succeeded
        self.owes_on_stop = False
        self.error: BaseException | None = None
        self.failed = False  # it will end as FAILED
        self.overdue = False  # a stop's timeout has passed
        self._on_failure, self._on_end = on_failure, on_end
        self._thread = threading.current_thread()
        self._starter: asyncio.Task[Any] | None = None  # the task that is in on_start
        self._stopper: asyncio.Task[None] | None = None
        self._drainer: asyncio.Task[Any] | None = None
        self._drain_over = Latch()
        self._timers: list[asyncio.TimerHandle] = []
        self._calls: dict[object, Awaitable[object]] = {}  # the hook, or the child's stop(), that is being awaited
        self._stop_errors: list[BaseException] = []  # at most one; pop() hands it to exactly one thread

    # Who is calling

    def is_here(self) -> bool:
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False

    def call_here(self, function: Callable[..., object], *arguments: object) -> None:
        """Call ``function`` on this run's loop: at once if that is the caller's, and never if it has closed."""
        if self.is_here():
            function(*arguments)
        else:
            with contextlib.suppress(RuntimeError):
                self.loop.call_soon_threadsafe(function, *arguments)

    def family(self) -> Iterator[ServiceRun]:
        """This run and the runs of its descendants."""
        yield self
        for child in self.children.copy():
            if run := child.run:
                yield from run.family()

    def owns_current_task(self) -> bool:
        """Whether the caller is a worker or hook of this run or of a descendant."""
        task = asyncio.current_task()
        return any(
            run.is_here() and (run.workers.include_current_task() or (task and task in (run._starter, run._stopper)))
            for run in self.family()
        )

    def is_waiting_for_caller(self) -> bool:
        """Whether the caller would deadlock by waiting for this run's start or stop."""
        held_up = [latch for latch in holding_up.get() if not latch.is_set]
        return self.owns_current_task() or any(run.started in held_up or run.ended in held_up for run in self.family())

    def is_draining_for_caller(self) -> bool:
        """Whether the stop lets the workers run on for a drain, and the caller is a part of the service."""
        return self.came_up and not self.workers.closed and self._has_drain() and self.is_waiting_for_caller()

    def _has_drain(self) -> bool:
        """Whether ``on_drain`` is overridden. If not, the workers are cancelled at once."""
        return getattr(self.service.on_drain, "__module__", None) != f"{__package__}._base"

    # Starting and failing

    async def on_start(self) -> None:
        """Run the hook in the caller's task. If the run fails meanwhile, raise that error instead."""
        task = self._starter = asyncio.current_task()
        cancellations = task.cancelling() if task else 0
        try:
            await self._call_hook("on_start")
            self.owes_on_stop = True
            if any(worker.done() for worker in self.workers.tasks):
                await pause()  # lets its done callback report an exception
        except asyncio.CancelledError:
            if not (self.failed and task and task.cancelling() <= cancellations + 1):
                raise  # somebody other than fail() has cancelled the caller
        except Exception as error:
            if not self.failed:
                raise
            if error is not self.error:
                log.error("%s.on_start raised while it was being cancelled", self.name, exc_info=error)
        finally:
            self._starter = None
            if self.failed and task:
                task.uncancel()
        if self.error is not None:
            raise self.error

    def cancel_start(self) -> None:
        """Cancel ``on_start`` if it is waiting, unless a failure has done so."""
        if self._starter and not self.failed:
            self._starter.cancel()

    async def _call_hook(self, name: str) -> None:
        result = getattr(self.service, name)()
        if not inspect.isawaitable(result):
            raise TypeError(f"{self.name}.{name} must be defined with `async def`")
        await self._await(name, result)

    async def _await(self, key: object, call: Awaitable[object]) -> None:
        self._calls[key] = call
        try:
            await call
        finally:
            del self._calls[key]

    def fail(self, error: BaseException, culprit: str) -> None:
        log.error("%s is stopping because its %s raised", self.name, culprit, exc_info=error)
        if self.error is not None or self.ended.is_set:
            return
        self.error = error
        self.failed = self.came_up or self._starter is not None
        if self._starter:
            self._starter.cancel()
        self._drain_over.set()
        self._on_failure(self)

    def watch(self, child: ChildLifecycle) -> None:
        """From now on, fail if ``child`` does."""
        service = self.children[child]

        def notice(error: BaseException | None) -> None:
            if error is not None:
                error = self.service._error_for_failed_child(service, error)
                self.call_here(self.fail, error, f"child {type(service).__name__}")

        child.watchers[self] = notice
        if self.overdue:
            self.end_drains()

    def forget(self, child: ChildLifecycle) -> None:
        child.watchers.pop(self, None)
        self.children.pop(child, None)

    def take_over(self, dead: ServiceRun) -> None:
        """Inherit what is left to stop of a run whose loop has closed. Its workers are gone, so there is no drain."""
        self._drain_over.set()
        self.children = dead.children.copy()
        for child in self.children:
            dead.forget(child)
            self.watch(child)

    # Stopping

    def notice_sweep(self) -> None:
        """Adapt to a stop() that is called while a runner, such as ``asyncio.run``, is cancelling every task."""
        task = asyncio.current_task()
        if not (task and task.cancelling() and self.is_here() and all(t.cancelling() for t in asyncio.all_tasks())):
            return
        if any(run.workers.any_cancelled() for run in self.family()):
            self.end_drains()  # they would wait for workers that are gone
        # The runner waits only for the tasks that it cancelled. A worker must therefore wait for the stop as an
        # outside caller does, or the loop would close before the stop has ended.
        self.workers.disown(task)

    def end_drains(self) -> None:
        """Cancel or skip the drain of this run and of its descendants. Safe from any thread."""
        for run in self.family():
            run.overdue = True
            run._drain_over.set()

    def end_drains_after(self, seconds: float) -> None:
        if not self.ended.is_set:
            self._timers.append(self.loop.call_later(seconds, self.end_drains))

    def begin_stop(self) -> None:
        coro = self._stop()
        # A task that is cancelled before its first step never enters its coroutine, so enter it here.
        coro.send(None)
        # Not create_task(): an eager factory would run the stop inside the worker that asked for it.
        self._stopper = asyncio.Task(coro, loop=self.loop, name=f"{self.name}.stop")
        # The end is announced from a callback, so that this task is done by the time that stop() returns.
        self._stopper.add_done_callback(self._stopper_ended)

    async def _stop(self) -> None:
        # Only a sweep of all tasks cancels this one. The sweep waits for it, so the stop can still complete.
        with contextlib.suppress(asyncio.CancelledError):
            await pause()
        holding_up.set(also_holding_up(self.ended))
        errors: list[BaseException] = []
        with self._step(errors), contextlib.suppress(asyncio.CancelledError):
            if self.came_up and not self._drain_over.is_set and self._has_drain():
                self.workers.inherit_holding_up()
                # A worker, so that the others are cancelled at the timeout even if this one does not end.
                self._drainer = self.workers.spawn(
                    self._call_hook("on_drain"), f"{self.name}.on_drain", lambda error, _: errors.append(error)
                )
                self._drainer.add_done_callback(lambda _: self._drain_over.set())
                await self._drain_over.wait()
        await self.workers.close()
        if self.owes_on_stop:
            self.owes_on_stop = False
            with self._step(errors):
                await self._call_hook("on_stop")
        for child, service in reversed(self.children.copy().items()):
            with self._step(errors):
                await self._await(child, service.stop())  # a subclass may have overridden it
            with self._step(errors):
                await child.ensure_stopped()
            self.forget(child)
        for error in errors[1:]:
            self._log(error)
        if errors:
            raise errors[0]

    @contextlib.contextmanager
    def _step(self, errors: list[BaseException]) -> Iterator[None]:
        """Run one step of the stop, with no cancellation pending. Keep its exception, so that the rest still run."""
        while self._stopper and self._stopper.cancelling():
            self._stopper.uncancel()
            self.end_drains()  # the sweep has cancelled the workers that they would wait for
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            errors.append(error)

    def _stopper_ended(self, stopper: asyncio.Task[None]) -> None:
        self._stopper = None
        for timer in self._timers:
            timer.cancel()
        try:
            stopper.result()
        except BaseException as error:
            self._stop_errors.append(error)
        self._on_end(self)

    def _take_stop_error(self) -> BaseException | None:
        try:
            return self._stop_errors.pop()
        except IndexError:
            return None

    def log_stop_error(self) -> None:
        self._log(self._take_stop_error())

    def _log(self, error: BaseException | None) -> None:
        if error is not None and not isinstance(error, asyncio.CancelledError):
            log.error("A hook raised while %s was stopping, and no caller got its error", self.name, exc_info=error)

    # Waiting, on any loop

    def still_running(self) -> Iterator[str]:
        """The lines of a StopTimeout: each hook, worker and child, and where it is."""
        calls = self._calls.copy()
        for hook in ("on_start", "on_stop"):
            if hook in calls:
                yield from (f"hook {hook}", *stack(calls[hook]))
        for task in self.workers.tasks.copy():
            if not task.done() and task not in self.workers.attempts:  # a supervisor is shown as its attempt
                yield "hook on_drain" if task is self._drainer else f"worker {task.get_name()!r}"
                yield from stack(task.get_coro())
        for child, service in self.children.copy().items():
            if (run := child.run) or child in calls:
                yield from (f"child {type(service).__name__}", *stack(calls.get(child)))
                yield from indent(run.still_running() if run else ())

    async def wait_for_own_stop(self, request: StopRequest, deadline: StopDeadline) -> bool:
        """Like :meth:`wait`, for the caller that asked for the stop, which is given a hook's exception."""
        try:
            ended = await self.wait(self.ended, deadline)
        except BaseException:
            request.awaited = False
            self.log_stop_error()
            raise
        if (error := self._take_stop_error()) is not None:
            raise error
        return ended

    async def outlast(self) -> None:
        """Wait for the end. If the caller is cancelled meanwhile, raise that only afterwards, as a task group does."""
        cancellation = None
        while not self.ended.is_set and not self.loop.is_closed():
            try:
                await self.wait(self.ended)
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation

    async def wait(self, latch: Latch, deadline: StopDeadline | None = None) -> bool:
        """Wait for ``latch``. Return False if this run's loop closes first, and raise StopTimeout at the deadline."""
        paused = 0
        while not latch.is_set and not self.loop.is_closed():
            # A paused loop can be resumed only by its own thread: not if that is the caller's, or has ended.
            stranded = self._thread is threading.current_thread() or not self._thread.is_alive()
            paused = paused + 1 if stranded and not self.loop.is_running() else 0
            if paused > _PAUSED_POLLS:
                raise RuntimeError(
                    f"{self.name} was started on an event loop that is neither running nor closed, so its workers"
                    " cannot end; run that loop or close it"
                )
            left = deadline.left if deadline else math.inf
            await latch.wait(left if self.is_here() else min(left, _POLL_SECONDS))
            if deadline and not deadline.left and not latch.is_set:
                error = deadline.missed(self.name, self.still_running())
                self.end_drains()
                raise error from self.error
        return latch.is_set
