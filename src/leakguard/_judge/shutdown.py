"""Sees to it that a loop's shutdown ends."""

import contextlib
from asyncio import all_tasks
from collections.abc import Callable

from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython.loops import Loop, is_busy, turn
from leakguard._cpython.real import Real

PATIENCE = 5.0  # seconds for a sweep, and again for the default executor
_HOPS = 50  # turns of the loop before a sweep counts as slow
_PAUSE = 0.001


def pending_on(session: Session, loop: Loop) -> list[Origin]:
    origins = session.origins.tasks.since(session.loops.since(loop))
    return [each for each in origins if (task := each()) is not None and not task.done() and task.get_loop() is loop]


def unwind_roots(loop: Loop, pending: list[Origin]) -> None:
    """After Ctrl-C or a timeout the main task is still pending. What its cleanup stops is no leak."""
    roots = [task for origin in pending if origin.root and (task := origin()) is not None]
    for task in roots:
        task.cancel()
    _turn_until(loop, lambda: all(task.done() for task in roots))


def free_runner(session: Session, loop: Loop) -> None:
    """Wait for what the runner would wait for after its sweep, but not for ever."""
    kinds = session.wakers
    if not loop.is_closed() and not _turn_until(loop, lambda: not any(kind.holds_up(loop) for kind in kinds)):
        for kind in kinds:
            kind.abandon(loop)


def _turn_until(loop: Loop, done: Callable[[], bool]) -> bool:
    deadline = Real.clock() + PATIENCE
    while not done():
        if Real.clock() > deadline or not turn(loop):
            return False
        if not is_busy(loop):
            Real.sleep(_PAUSE)
    return True


def run_bounded(loop: Loop, cancel_all: Callable[[], object]) -> bool:
    """Run a runner's own sweep, and break it off if it has not ended in time. True if it ended by itself."""
    __tracebackhide__ = True
    sweeping = Real.lock()
    expired = False

    def expire() -> None:
        nonlocal expired
        if sweeping.locked():
            expired = True
            loop.stop()

    def watchdog() -> None:
        if sweeping.acquire(timeout=PATIENCE):
            sweeping.release()
        else:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(expire)

    def hop(left: int) -> None:
        # A loop timer would never fire under a frozen clock, so a slow sweep gets a thread; a quick one needs none.
        if sweeping.locked():
            if left:
                loop.call_soon(hop, left - 1)
            else:
                Real.start_thread(watchdog, ())

    with sweeping:
        loop.call_soon(hop, _HOPS)
        try:
            cancel_all()
        except RecursionError:  # tasks that await one another pass the cancellation round for ever
            return False
        except RuntimeError:
            if not expired:
                raise
    return not expired


def abandon_tasks(loop: Loop) -> None:
    """Keep tasks that refuse to end from ever being finalised, which would run their handlers with no loop."""
    import ctypes

    for task in all_tasks(loop):
        if not task.cancelling():  # a broken-off sweep had not reached it
            with contextlib.suppress(RecursionError):
                task.cancel()
    for _ in range(_HOPS):
        turn(loop)
    for task in all_tasks(loop):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(task))
