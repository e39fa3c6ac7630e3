"""The trial process's side. Once it has collected the tests, workers run the trials, one worker at a time.

A worker is forked before any fixture has run, and only where it would share nothing with its successor. Otherwise
this process is the one worker, and the run starts another to replace it.
"""

import atexit
import contextlib
import os
import select
import signal
import stat
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import psutil

from leakguard._cpython.real import OWN_THREADS, Real, RLock, get_ident, off_loop
from leakguard._trials import hooks
from leakguard._trials.messages import INTERRUPT, Deadline, Ready, Request

_RUN_IS_OVER = 3  # a worker's exit status
_ORPHANED_FOR = 60.0


class Channel:
    """A worker's connection to the run, and its time limit."""

    def __init__(self, descriptor: int, interruption: type[BaseException]) -> None:
        os.set_inheritable(descriptor, False)
        self.descriptor = descriptor
        self.is_closed = False
        self.timed_out = False
        self._connection = Connection(descriptor)
        self._interruption = interruption
        self._is_in_trial = False
        self._deadline: float | None = None
        self._lock = RLock()

    def requests(self) -> Iterator[Request]:
        """Until this worker is retired, or the run is over."""
        Real.start_thread(self._await_hangup, (get_ident(),))
        self.send(Ready(Real.getpid()))
        while not self.is_closed:
            try:
                if (request := self._connection.recv()) is None:
                    return
            except (EOFError, OSError):
                self.is_closed = True
            else:
                self._is_in_trial = True
                yield request
                self._is_in_trial = False

    def send(self, message: object) -> None:
        with self._lock, off_loop(), contextlib.suppress(OSError):
            self._connection.send(message)

    def limit(self, seconds: float) -> None:
        """Have the main thread interrupted if it is still inside `interruptible` after so long."""
        if self._deadline is not None:
            self._deadline = Real.clock() + seconds
        self.send(Deadline(seconds))

    @contextlib.contextmanager
    def interruptible(self, seconds: float) -> Iterator[None]:
        signal.signal(INTERRUPT, self._interrupt)
        self._deadline = float("inf")
        try:
            self.limit(seconds)
            yield
        finally:
            self._deadline = None

    def _interrupt(self, number: int, frame: object) -> None:
        if self._deadline is not None and Real.clock() >= self._deadline:
            self.timed_out = True
            raise self._interruption("leakguard ended this trial")

    def _await_hangup(self, main: int) -> None:
        """If the run is interrupted or killed, end the trial in progress, and time the teardown in its place."""
        OWN_THREADS[get_ident()] = threading.get_native_id()
        poller = _poll()
        poller.register(self.descriptor, select.POLLHUP)
        poller.poll()
        self.is_closed, give_up = True, Real.clock() + _ORPHANED_FOR
        if self._is_in_trial and self._deadline is not None:
            self._deadline = 0
        while Real.clock() < give_up:
            signal.pthread_kill(main, INTERRUPT)
            Real.sleep(0.5)
        os.killpg(0, signal.SIGKILL)


_poll = select.poll  # bound before gevent can replace it


def serve(channel: Channel, work: Callable[[], None]) -> None:
    """Call `work` in each worker."""
    if not _can_fork(channel.descriptor):
        atexit.register(_kill_descendants, set(psutil.Process().children(recursive=True)))
        work()
        return
    while (pid := os.fork()) != 0:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)  # the orphans of its trials
        if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == _RUN_IS_OVER:
            return
    try:
        os.setpgid(0, 0)
        hooks.forget_exit_hooks()
        atexit.register(_kill_descendants, set())
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        hooks.exit_now(_RUN_IS_OVER if channel.is_closed else 0)


def _kill_descendants(spared: set[psutil.Process]) -> None:
    """Those that the trials have left. What was there before is for its owner to stop."""
    for process in set(psutil.Process().children(recursive=True)) - spared:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _can_fork(channel: int) -> bool:
    """Whether the imports have left no thread, child, socket, pipe or selector."""
    process = psutil.Process()
    if sys.platform != "linux" or process.num_threads() > 1 or process.children():
        return False
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {channel}:
        with contextlib.suppress(OSError):  # the listing's own
            if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFCHR, stat.S_IFDIR):
                return False
    return True
