"""Calls a service's methods, sync or async, alone or at once, and notices when one does not return."""

import asyncio
import contextlib
import contextvars
import inspect
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from leakguard._cpython.real import Real, get_ident, off_loop, set_running_loop

Method = Callable[[], Any]


class Hung(BaseException):
    """Not an Exception, so that the service's own handlers let it through. Its text names the call."""


class Caller:
    def __init__(self, timeout: float) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()  # ours, and so no workers
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._hung: asyncio.Future[str] = self._loop.create_future()

    async def supervise(self, driver: Coroutine[Any, Any, None]) -> None:
        """Run `driver` in a task, which can be left behind if a call in it hangs and ignores cancellation."""
        task = self._spawn(driver)
        await asyncio.wait([task, self._hung], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise Hung(self._hung.result())
        task.result()

    async def call(self, label: str, method: Method) -> Any:
        with self._deadline(label) as interruptible:
            if interruptible or inspect.iscoroutinefunction(method):
                result = method()
            else:
                result = self._on_threads(label, [method])[0].result()
            return await result if inspect.isawaitable(result) else result

    async def together(self, label: str, methods: Sequence[Method], *, on_threads: bool) -> list[BaseException | None]:
        """What each call raised."""
        if len(methods) == 1:
            return [await self._error_of(label, methods[0])]
        if on_threads and not any(map(inspect.iscoroutinefunction, methods)):
            methods = [outcome.result for outcome in self._on_threads(label, methods)]
        return list(await asyncio.gather(*(self._spawn(self._error_of(label, method)) for method in methods)))

    async def _error_of(self, label: str, method: Method) -> BaseException | None:
        try:
            await self.call(label, method)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            return error  # a stop that lets its worker's cancellation escape
        except Exception as error:
            return error
        return None

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self._loop.create_task(coroutine)
        self.tasks.add(task)
        return task

    @contextlib.contextmanager
    def _deadline(self, label: str) -> Iterator[bool]:
        """Reports a hang to `supervise`. Yields whether it can also break into a call that blocks this thread."""
        interruptible = hasattr(signal, "pthread_kill") and threading.current_thread() is threading.main_thread()
        calling, ident, task = Real.lock(), get_ident(), asyncio.current_task()

        def interrupt(number: int, frame: object) -> None:
            if calling.locked() and asyncio.current_task(self._loop) is task:
                raise Hung(label)

        def expire() -> None:
            if calling.locked() and not self._hung.done():
                self._hung.set_result(label)

        def watchdog() -> None:
            if calling.acquire(timeout=self._timeout):
                calling.release()
                return
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(expire)
            if interruptible:
                signal.pthread_kill(ident, signal.SIGURG)  # ignored by default, so a late one is harmless

        with calling, _interrupts.using(interrupt) if interruptible else contextlib.nullcontext():
            Real.start_thread(watchdog, ())
            yield interruptible

    def _on_threads(self, label: str, methods: Sequence[Method]) -> "list[Future[Any]]":
        """Call each on a thread of its own, all at once. The loop waits meanwhile, and is lent to them."""
        outcomes: list[Future[Any]] = [Future() for _ in methods]
        barrier = threading.Barrier(len(methods))

        def call(method: Method, outcome: "Future[Any]") -> None:
            barrier.wait()
            set_running_loop(self._loop)
            try:
                outcome.set_result(method())
            except BaseException as error:
                outcome.set_exception(error)

        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(call, *pair), daemon=True)
            for pair in zip(methods, outcomes, strict=True)
        ]
        debug, deadline = self._loop.get_debug(), Real.clock() + self._timeout
        self._loop.set_debug(False)  # debug mode refuses calls from other threads
        try:
            for thread in threads:
                thread.start()
            with off_loop():
                for thread in threads:
                    thread.join(max(deadline - Real.clock(), 0))
        finally:
            self._loop.set_debug(debug)
        if not all(outcome.done() for outcome in outcomes):
            raise Hung(label)
        return outcomes


class _Interrupts:
    """Shares one signal among calls that overlap, and gives it back after the last."""

    def __init__(self) -> None:
        self._handlers: list[Callable[[int, object], None]] = []
        self._previous: Any = None

    @contextlib.contextmanager
    def using(self, handler: Callable[[int, object], None]) -> Iterator[None]:
        if not self._handlers:
            self._previous = signal.signal(signal.SIGURG, self._dispatch)
        self._handlers.append(handler)
        try:
            yield
        finally:
            self._handlers.remove(handler)
            if not self._handlers:
                signal.signal(signal.SIGURG, self._previous or signal.SIG_DFL)

    def _dispatch(self, number: int, frame: object) -> None:
        for handler in list(self._handlers):
            handler(number, frame)


_interrupts = _Interrupts()
