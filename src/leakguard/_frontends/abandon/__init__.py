"""Lets the process exit although reported leaks would block it for ever.

The interpreter joins pool workers and non-daemon threads, and multiprocessing joins its children. Those that
were leaked are taken off these lists; everything else about the exit stays as it was.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from leakguard._core.session import Session
from leakguard._frontends.abandon import hooks
from leakguard._kinds.process import Processes
from leakguard._kinds.process import hooks as processes
from leakguard._kinds.thread import Threads
from leakguard._kinds.thread import hooks as threads


class Abandoned:
    """What a run leaves behind that could hold up its exit."""

    def __init__(self, session: Session, since: int) -> None:
        self.exit_status: Callable[[], int] | None = None  # set where the process is known to end with the run
        self._threads = session.kind(Threads).holding_exit(since)
        self._functions = {threads.target_of(thread).function for thread in self._threads} - {threads.POOL_WORKER}
        # Holding psutil's handle from now on makes a later kill safe against the pid's reuse.
        self._children = [
            (child.process, origin.pool is not None, handle)
            for child, origin in session.kind(Processes).running(since)
            if origin.owners is not None and child.forked and (handle := processes.descendant(child.pid)) is not None
        ]
        if self._threads or self._children:
            hooks.replace_shutdown(self._shut_down)

    def _shut_down(self, begin: Callable[[], None]) -> None:
        for thread in self._threads:
            hooks.forget_worker(thread)
        for process, is_pooled, handle in self._children:
            if is_pooled:
                _kill(handle)  # its executor then sees that it is broken, and stops waiting
            elif process is not None:
                hooks.forget_process(process())
        begin()
        while others := [thread for thread in threading.enumerate() if self._is_innocent(thread)]:
            others[0].join()

        hooks.run_exit_hooks()
        for _, _, handle in self._children:
            _kill(handle)  # it holds the run's output open
        if self.exit_status is not None and any(map(threads.is_running, self._threads)):
            # Finalising beside a live thread can abort, for one if it holds the lock of stdout.
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            hooks.exit_now(self.exit_status())
        hooks.forget_threads()

    def _is_innocent(self, thread: threading.Thread) -> bool:
        """Not leaked, nor a leak's successor, so it is waited for as usual."""
        if thread is threading.current_thread() or thread is threading.main_thread() or thread.daemon:
            return False
        leaked = any(thread is each for each in self._threads) or threads.target_of(thread).function in self._functions
        return not leaked and thread.is_alive()


def _kill(handle: Any) -> None:
    """Kill a leaked child and the children that it forked. psutil checks that each pid is still the same process."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in [handle, *handle.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
