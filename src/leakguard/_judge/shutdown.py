"""Judges a loop's tasks before its shutdown hides them, and sees to it that the shutdown ends."""

import asyncio
import concurrent.futures
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from leakguard._judge import grace
from leakguard._judge.quiet import has_ready_callbacks
from leakguard._judge.suspects import Suspect, Trial, convict
from leakguard._observe.ledger import Origin
from leakguard._observe.loops import Loop
from leakguard._observe.originals import Real
from leakguard._observe.watcher import Watcher

PATIENCE = 5.0  # seconds for a sweep, and again for the default executor
_HOPS = 50  # turns of the loop before a sweep counts as slow


class LoopJudge:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def closing(self, loop: Loop, since: int) -> None:
        grace.judge(Trial(self._watcher, "when its event loop closed", since, lambda blame: True, loop))

    def collected(self, origin: Origin, task: asyncio.Task[Any]) -> None:
        blames = [blame for blame in origin.tag or () if blame.watch.open and "task" in blame.watch.kinds]
        suspects = [Suspect(self._watcher.tasks, origin, task, blame) for blame in blames]
        convict(suspects, "when it was garbage-collected while pending")

    def sweep(self, loop: Loop, cancel_all: Callable[[], object]) -> None:
        __tracebackhide__ = True
        watcher = self._watcher
        bounded = False
        try:
            since = watcher.loops.since(loop)
            pending = [
                origin
                for origin in watcher.tasks.table.since(since)
                if (task := origin()) is not None and not task.done() and task.get_loop() is loop
            ]
            if pending or (watcher.thread_jobs.table.origins and self._default_jobs(loop)):
                found = {watch: len(watch.findings) for watch in watcher.watches}
                # A block has no say in a shutdown that is none of its business.
                bounded = any(watch.whole_run for watch in watcher.watches)
                self._unwind_roots(loop, pending)
                self.closing(loop, since)
                for blame in {finding.blame for watch, count in found.items() for finding in watch.findings[count:]}:
                    bounded, blame.lead.swept = True, weakref.ref(loop)
        except Exception as error:
            watcher.patches.fault(error)
        finally:
            if not bounded:
                cancel_all()
            elif not _run_bounded(loop, cancel_all):
                with watcher.contain:
                    _abandon_tasks(loop)
        if bounded:
            with watcher.contain:
                self._free_executor(loop)

    def _default_jobs(self, loop: Loop) -> list[Origin]:
        origins = self._watcher.thread_jobs.table.since(self._watcher.loops.since(loop))
        return [each for each in origins if each.detail.loop is loop and (job := each()) and not job.future.done()]

    @staticmethod
    def _unwind_roots(loop: Loop, pending: list[Origin]) -> None:
        """After Ctrl-C or a timeout the main task is still pending. What its cleanup stops is no leak."""
        roots = [task for origin in pending if origin.root and (task := origin()) is not None]
        if roots:
            for task in roots:
                task.cancel()
            _turn_until(loop, lambda: all(task.done() for task in roots))

    def _free_executor(self, loop: Loop) -> None:
        if _turn_until(loop, lambda: not self._default_jobs(loop)):
            return
        for executor in {origin.detail.executor() for origin in self._default_jobs(loop)} - {None}:
            executor.shutdown(wait=False, cancel_futures=True)
        loop.set_default_executor(concurrent.futures.ThreadPoolExecutor())  # the runner shuts down this one instead


def _turn_until(loop: Loop, done: Callable[[], bool]) -> bool:
    deadline = Real.clock() + PATIENCE
    while not done():
        if Real.clock() > deadline or not grace.turn(loop):
            return False
        if not has_ready_callbacks(loop):
            Real.sleep(grace.PAUSE)
    return True


def _run_bounded(loop: Loop, cancel_all: Callable[[], object]) -> bool:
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


def _abandon_tasks(loop: Loop) -> None:
    """Keep tasks that refuse to end from ever being finalised, which would run their handlers with no loop."""
    import ctypes

    for task in asyncio.all_tasks(loop):
        if not task.cancelling():  # a broken-off sweep had not reached it
            with contextlib.suppress(RecursionError):
                task.cancel()
    for _ in range(_HOPS):
        grace.turn(loop)
    for task in asyncio.all_tasks(loop):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(task))
