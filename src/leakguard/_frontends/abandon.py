"""Lets the process exit although reported leaks would block it for ever.

The interpreter joins pool workers and non-daemon threads, and multiprocessing joins its children. Those that
were leaked are taken off these lists; everything else about the exit stays as it was.
"""

import atexit
import contextlib
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from leakguard._observe import names
from leakguard._observe.kinds import processes, threads
from leakguard._observe.watcher import Watcher

_THREADING: dict[str, Any] = vars(threading)


class _Forgetful(set[object]):
    def add(self, element: object) -> None:
        pass


class Abandoned:
    """What a run leaves behind that could hold up its exit."""

    def __init__(self, watcher: Watcher, since: int) -> None:
        self.exit_status: Callable[[], int] | None = None  # set where the process is known to end with the run
        self._pid = os.getpid()
        self._threads = [
            thread
            for origin in watcher.threads.table.since(since)
            if origin.tag is not None and (thread := origin()) is not None and _blocks_exit(thread, origin.detail)
        ]
        self._functions = {threads.target_of(thread).function for thread in self._threads} - {threads.POOL_WORKER}
        # Holding psutil's handle from now on makes a later kill safe against the pid's reuse.
        self._children = [
            (child, handle)
            for origin in watcher.processes.table.since(since)
            if origin.tag is not None and (child := origin()) is not None and child.forked
            if processes.is_running(child) and (handle := processes.descendant(child.pid)) is not None
        ]
        if self._threads or self._children:
            original = _THREADING["_shutdown"]  # the interpreter looks it up by name as it exits
            _THREADING["_shutdown"] = lambda: self._shut_down(original) if os.getpid() == self._pid else original()

    def _shut_down(self, original: Callable[[], None]) -> None:
        pool_workers = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {})
        for thread in self._threads:
            pool_workers.pop(thread, None)
        for child, handle in self._children:
            process = child.process() if child.process else None
            if child.pool is not None:
                _kill(handle)  # its executor then sees that it is broken, and stops waiting
            elif process is not None:
                vars(multiprocessing.process)["_children"].discard(process)

        # Turn off the interpreter's own join, which cannot leave any thread out.
        _THREADING["_thread_shutdown"], _THREADING["_shutdown_locks"] = lambda: None, _Forgetful()
        original()
        while others := [thread for thread in threading.enumerate() if self._is_innocent(thread)]:
            others[0].join()

        atexit._run_exitfuncs()
        for _, handle in self._children:
            _kill(handle)  # it holds the run's output open
        if self.exit_status is not None and any(map(threads.is_running, self._threads)):
            # Finalising beside a live thread can abort, for one if it holds the lock of stdout.
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(self.exit_status())

    def _is_innocent(self, thread: threading.Thread) -> bool:
        """Not leaked, nor a leak's successor, so it is waited for as usual."""
        if thread is threading.current_thread() or thread is threading.main_thread() or thread.daemon:
            return False
        leaked = any(thread is each for each in self._threads) or threads.target_of(thread).function in self._functions
        return not leaked and thread.is_alive()


def _blocks_exit(thread: object, started: threads.Started) -> bool:
    if not threads.is_running(thread):
        return False
    if started.pool is not None:  # joined even if it is a daemon; an idle one ends when asked
        return threads.job_in(threads.frames_of(thread)) is not None
    return not names.stored(thread, "_daemonic")


def _kill(handle: Any) -> None:
    """Kill a leaked child and the children that it forked. psutil checks that each pid is still the same process."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in [handle, *handle.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
