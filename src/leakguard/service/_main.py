"""``run``: a service as a program's main."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterator

from leakguard.service._base import Service, lifecycle_of
from leakguard.service._lifecycle import State
from leakguard.service._timeouts import StopDeadline, StopTimeout, check_seconds, stack
from leakguard.service._waiting import Latch

_OVERTIME_SECONDS = 1.0  # after the timeout has cancelled the drain, for the workers and on_stop to end


def run(service: Service, *, stop_timeout: float | None = 30) -> None:
    """Start ``service`` on a new event loop, stop it on SIGTERM or SIGINT, and return when it has stopped.

    A signal cancels an ``on_start`` that is still waiting. Raises its ``error`` if it failed. If a stop takes more than
    ``stop_timeout`` seconds, whatever began it, this abandons what is still running and raises :class:`StopTimeout`.
    """
    if not isinstance(service, Service):
        raise TypeError(f"run() takes an instance of Service, as in run(Mailer()), but got {service!r}")
    if stop_timeout is not None:
        check_seconds("stop_timeout", stop_timeout)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise RuntimeError("run() makes its own event loop; inside a running one, use `async with service`")

    lifecycle, ending, runner = lifecycle_of(service), Latch(), asyncio.Runner()
    loop = runner.get_loop()
    lifecycle.watchers[ending] = lambda _: ending.set()
    main = loop.create_task(_serve(service, ending), name=f"{type(service).__name__}.main")
    main.add_done_callback(lambda _: ending.set())
    try:
        with _set_on_signals(ending, loop):
            loop.run_until_complete(_enforce_timeout(service, main, ending, stop_timeout))
    except BaseException as error:  # StopTimeout, a second Ctrl-C, or sys.exit() in a task
        if isinstance(error, StopTimeout) or not main.done():
            ending.set()
            _abandon(service, main)
            raise
    finally:
        del lifecycle.watchers[ending]
    runner.close()
    if not (main.cancelled() and main.cancelling()):  # else a signal has cancelled on_start
        main.result()
    if (phase := lifecycle.phase).state is State.FAILED and phase.error is not None:
        raise phase.error


async def _serve(service: Service, ending: Latch) -> None:
    try:
        await service.start()
        await ending.wait()
        await service.stop()  # with no timeout, which a subclass's own stop() may not take
    finally:
        await lifecycle_of(service).ensure_stopped()


async def _enforce_timeout(service: Service, main: asyncio.Task[None], ending: Latch, timeout: float | None) -> None:
    await ending.wait()
    if starting := lifecycle_of(service).run:
        starting.cancel_start()
    deadline = StopDeadline(timeout)
    await asyncio.wait([main], timeout=timeout)
    if not main.done():
        lifecycle = lifecycle_of(service)
        running = list(live.still_running()) if (live := lifecycle.run) else []
        if own := [line for line in stack(main.get_coro()) if line not in running]:
            running += ["its own start() or stop()", *own]
        raise deadline.missed(type(service).__name__, running) from lifecycle.error


def _abandon(service: Service, main: asyncio.Task[None]) -> None:
    """Close the loop without the runner's sweep, which waits for ever for a task that swallows its cancellation."""
    loop, phase = main.get_loop(), lifecycle_of(service).phase
    try:
        if phase.run:
            phase.run.end_drains()
        if phase.state is State.STARTING:
            main.cancel()
        loop.run_until_complete(asyncio.wait([main], timeout=_OVERTIME_SECONDS))
    finally:
        import ctypes

        # Never free these tasks, even at exit. Freeing one throws GeneratorExit into its coroutine, and a loop
        # around `except BaseException` would then spin for ever.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(asyncio.all_tasks(loop)))
        asyncio.set_event_loop(None)
        loop.close()


@contextlib.contextmanager
def _set_on_signals(latch: Latch, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one can handle signals
        yield
        return
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in (signal.SIGINT, signal.SIGTERM)}

    def handle(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, previous[signal.SIGINT])  # so that Ctrl-C now interrupts, even a blocked loop
        latch.set()

    try:
        for number in previous:
            # This wakes the loop when the signal lands on another thread. Windows's loop has that built in.
            with contextlib.suppress(NotImplementedError):
                loop.add_signal_handler(number, latch.set)
            signal.signal(number, handle)
        yield
    finally:
        for number, handler in previous.items():
            with contextlib.suppress(NotImplementedError):
                loop.remove_signal_handler(number)
            signal.signal(number, handler)
