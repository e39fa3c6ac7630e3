"""The two signals that explaining and ending a hang need."""

import contextlib
import faulthandler
import functools
import os
import signal
import threading
from collections.abc import Callable

from leakguard._cpython.real import Real, RLock

# Bound now, since tests mock them. A partial is also out of pyfakefs's reach.
_getsignal, _kill, _read = signal.getsignal, functools.partial(os.kill), functools.partial(os.read)
_register, _unregister = getattr(faulthandler, "register", None), getattr(faulthandler, "unregister", None)
_pthread_kill = getattr(signal, "pthread_kill", None)
_MAIN = threading.main_thread().ident
_UNUSED = signal.SIGRTMAX - 5 if hasattr(signal, "SIGRTMAX") else getattr(signal, "SIGURG", None)


class Sigterm:
    """Delays death by SIGTERM until the wait report is written.

    The handler is `faulthandler`'s, which writes to a pipe. Unlike a handler in Python, it needs no help from the main
    thread, and `signal.getsignal` still says `SIG_DFL`. It is set only while the watching thread is able to run during
    a test, so a process that is held by a call which keeps the GIL from the start still dies at once.
    """

    def __init__(self) -> None:
        self.is_armed = False
        self._guard = RLock()
        self._ours: int | None = None  # the address of the handler
        self._pipe: tuple[int, int] | None = None
        if _register is not None:
            with contextlib.suppress(ImportError, OSError):
                import ctypes

                self._handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
                self._pipe = os.pipe()
                for end in self._pipe:
                    os.set_blocking(end, False)
                os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        """The watching thread disarms before a fork, unless it is too busy."""
        self._guard, self._pipe = RLock(), None
        self._remove()

    def arm(self) -> None:
        with self._guard:
            if self._pipe is None or _register is None or _unregister is None or self._handler(signal.SIGTERM):
                return
            if _getsignal(signal.SIGTERM) is signal.SIG_DFL:
                _unregister(signal.SIGTERM)  # in case a test has replaced our handler, and then restored the default
                _register(signal.SIGTERM, self._pipe[1], all_threads=True)
                self._ours, self.is_armed = self._handler(signal.SIGTERM), True

    def disarm(self) -> None:
        with self._guard:
            if self._remove() and self.has_arrived():
                self.die()

    def _remove(self) -> bool:
        was_armed, self.is_armed = self.is_armed, False
        if was_armed and _unregister is not None and self._handler(signal.SIGTERM) == self._ours:
            _unregister(signal.SIGTERM)
        return was_armed

    def has_arrived(self) -> bool:
        with contextlib.suppress(OSError):
            if self._pipe is not None and self._ours is not None and _read(self._pipe[0], 1):
                self._guard.acquire()  # for good, so that the test's end does not race with the report
                return True
        return False

    def die(self) -> None:
        self._remove()
        with contextlib.suppress(OSError):
            while self._pipe is not None and _read(self._pipe[0], 1 << 16):
                pass
        _kill(Real.getpid(), signal.SIGTERM)
        self._guard.release()  # the program has set a handler meanwhile, or blocks the signal

    def close(self) -> None:
        self.disarm()
        pipe, self._pipe = self._pipe, None
        for end in pipe or ():
            with contextlib.suppress(OSError):
                os.close(end)


class Interrupter:
    """Raises an exception in the main thread while it is blocked, which only a signal's handler can do."""

    def __init__(self) -> None:
        self._pending: tuple[BaseException, Callable[[], bool]] | None = None
        self._earlier = None if _UNUSED is None else _getsignal(_UNUSED)
        is_outer_runs = isinstance(getattr(self._earlier, "__self__", None), Interrupter)
        if _UNUSED is not None and (self._earlier is signal.SIG_DFL or is_outer_runs):
            with contextlib.suppress(ValueError, OSError):  # this is not the main thread
                signal.signal(_UNUSED, self._handle)

    def _handle(self, number: int, frame: object) -> None:
        __tracebackhide__ = True
        pending, self._pending = self._pending, None
        if pending is not None and pending[1]():
            raise pending[0]

    def raise_in(self, thread: int, error: BaseException, is_still_due: Callable[[], bool]) -> bool:
        """False if that cannot be done."""
        if thread != _MAIN or _pthread_kill is None or _UNUSED is None or _getsignal(_UNUSED) != self._handle:
            return False
        self._pending = error, is_still_due
        _pthread_kill(thread, _UNUSED)
        return True

    def close(self) -> None:
        if _UNUSED is not None and _getsignal(_UNUSED) == self._handle:
            with contextlib.suppress(ValueError):
                signal.signal(_UNUSED, self._earlier)
