"""Lets the process exit although leaks would block it for ever.

Python joins pool workers and non-daemon threads, and multiprocessing joins its children. Those that were leaked get a
few seconds instead, and are then named and left behind. Everything else about the exit stays as it was.
"""

import contextlib
import io
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from leakguard._core.session import Session
from leakguard._cpython import greenlets
from leakguard._cpython.real import Real
from leakguard._frontends.abandon import hooks
from leakguard._judge import shutdown
from leakguard._kinds.process import Child, Processes
from leakguard._kinds.process import hooks as processes
from leakguard._kinds.thread import Threads
from leakguard._kinds.thread import hooks as threads
from leakguard._model import DEFAULT_GRACE
from leakguard._report.words import plain

_PAUSE = 0.01


class _Fork(NamedTuple):
    """A leaked child that is a copy of this process, and so holds the run's output open."""

    child: Child
    pool: object
    handle: Any  # psutil's. Holding it from now on makes a later kill safe against the pid's reuse.


class Abandoned:
    """What a run leaves behind that could hold up its exit."""

    def __init__(self, session: Session, since: int) -> None:
        is_interrupted = any(watch.interrupted for watch in session.watches)
        self._patience = DEFAULT_GRACE if is_interrupted else shutdown.PATIENCE
        self._kind, children = session.kind(Threads), session.kind(Processes)
        self._threads = self._kind.holding_exit(since)
        self._functions = {threads.target_of(thread).function for thread in self._threads} - {threads.POOL_WORKER}
        self._forks = [
            _Fork(child, origin.pool, handle)
            for child, origin in children.running(since)
            if origin.owners is not None and child.forked and (handle := processes.descendant(child.pid)) is not None
        ]
        self._jobs = [(job.future, origin.pool) for origin in children.jobs.since(since) if (job := origin())]
        if self._threads or self._forks:
            hooks.replace_shutdown(self._shut_down)

    def _shut_down(self, begin: Callable[[], None]) -> None:
        left = self._end_busy_pools()
        for thread in self._threads:
            hooks.forget_worker(thread)
        forks = [fork for fork in self._forks if fork.pool is None]
        for fork in forks:
            hooks.forget_process(fork.child.process and fork.child.process())
        begin()
        while others := [thread for thread in threading.enumerate() if self._is_innocent(thread)]:
            others[0].join()

        awaited = [fork.child for fork in forks if not fork.child.daemon]  # multiprocessing ends its daemons itself
        _wait_until(self._patience, lambda: not any(child.is_running for child in awaited) and self._threads_are_done())
        running = [thread for thread in self._threads if threads.is_running(thread)]
        left += [f"process {child.target.function}" for child in awaited if child.is_running]
        left += [f"thread {each}" for each in map(self._kind.function_of, running) if each != threads.POOL_WORKER]
        if left:
            with contextlib.suppress(OSError, ValueError):  # it is closed
                print(plain(f"leakguard: abandoned at exit: {', '.join(sorted(set(left)))}"), file=sys.stderr)

        hooks.run_exit_hooks()
        for fork in forks:
            _kill(fork.handle)
        if running:
            _flush_files()
            hooks.unbuffer_output()
        hooks.forget_threads()

    def _end_busy_pools(self) -> list[str]:
        """An executor waits for its jobs unless a worker dies. An idle one ends its workers itself."""
        _wait_until(self._patience, lambda: all(future.done() for future, _ in self._jobs))
        busy = [pool for future, pool in self._jobs if not future.done()]
        workers = [fork for fork in self._forks if any(fork.pool is pool for pool in busy)]
        for fork in workers:
            _kill(fork.handle)
        return [f"process {fork.child.target.function}" for fork in workers]

    def _threads_are_done(self) -> bool:
        """They have ended, or nothing can wake any thread in time."""
        if not any(map(threads.is_running, self._threads)):
            return True
        proof = self._kind.asleep(Real.clock() + self._patience, 0)
        return proof is not None and proof()

    def _is_innocent(self, thread: threading.Thread) -> bool:
        """Not leaked, nor a leak's successor, so it is waited for as usual."""
        if thread is threading.current_thread() or thread is threading.main_thread() or thread.daemon:
            return False
        leaked = any(thread is each for each in self._threads) or threads.target_of(thread).function in self._functions
        return not leaked and thread.is_alive()


def _wait_until(patience: float, done: Callable[[], bool]) -> None:
    deadline = Real.clock() + patience
    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C ends the wait
        while not done() and Real.clock() < deadline:
            greenlets.pause(_PAUSE)


def _flush_files() -> None:
    """Python closes a file as it frees it, but never frees what a thread that still runs can reach."""
    for file in hooks.instances_of(io.IOBase):
        with contextlib.suppress(Exception):  # it is closed, or no real file
            if file.writable() and file.seekable():  # to flush a pipe could block
                file.flush()


def _kill(handle: Any) -> None:
    """Kill a leaked child and the children that it forked. psutil checks that each pid is still the same process."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in [handle, *handle.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
