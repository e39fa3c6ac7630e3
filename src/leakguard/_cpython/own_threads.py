"""Starts leakguard's background threads, so that the watched program does not notice them.

    def sample(thread: OwnThread) -> None:
        while thread.sleep(1.0):
            ...

    thread = OwnThread(sample, fault=patches.fault)
    thread.start()

Such a thread is unknown to `threading`, is listed in `OWN_THREADS`, and has every signal blocked. It ends before a
fork, and its function is called afresh in the parent, so keep state outside that function. A child has none of them.

A collection runs finalisers on whichever thread triggers it. So automatic collection is postponed while one of these
threads is awake: always wait through `sleep` or `wait`. An object whose last reference the thread drops is still
finalised there, so hold users' objects briefly.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import functools
import gc
import itertools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from leakguard._cpython.real import OWN_THREADS, Real, off_loop

T = TypeVar("T")
_PATIENCE = 1.0  # the longest wait for a thread to start or end
_NEVER = (2**31 - 2,) * 3  # thresholds for the collector. Unlike `gc.disable`, they leave `gc.isenabled` as it is.
_KNOWN_TO_THREADING: dict[int, object] = vars(threading)["_active"]
_exists = functools.partial(os.access, mode=os.F_OK)

_guard = _thread.RLock()
_started: list["OwnThread"] = []
_awake: set[int] = set()
_thresholds: list[tuple[int, ...]] = [gc.get_threshold()]  # the last is the program's own


class OwnThread:
    """`interrupt` must end a `wait` of the thread. It is not needed for `sleep`."""

    def __init__(
        self,
        run: Callable[["OwnThread"], None],
        fault: Callable[[Exception], None],
        interrupt: Callable[[], None] = lambda: None,
    ) -> None:
        self._run, self._fault, self._interrupt = run, fault, interrupt
        self.ident = 0  # while it exists
        self.stopping = False
        self.slept_at = self.woke_at = 0.0  # around the latest wait. No other thread ran between each and that wait.
        self._native_id = 0
        self._alarm = Real.lock()
        self._on_first_wait: list[Callable[[], object]] = []

    def start(self) -> None:
        """Returns when the thread first waits. Does nothing if it is started already."""
        with _guard:
            if self not in _started:
                _started.append(self)
            self._launch()

    def stop(self) -> None:
        """Returns when the thread has ended, or after a second."""
        with _guard:
            if self in _started:
                _started.remove(self)
            self._end()

    def wake(self) -> None:
        """End the current or next `sleep` early."""
        with contextlib.suppress(RuntimeError):
            self._alarm.release()

    def sleep(self, seconds: float) -> bool:
        """For the thread itself. False if its function should return."""
        if not self.stopping:
            self.wait(functools.partial(self._alarm.acquire, timeout=min(max(seconds, 0), _thread.TIMEOUT_MAX)))
        return not self.stopping

    def wait(self, call: Callable[[], T]) -> T:
        """For the thread itself: make a blocking call, with collection allowed. It should be a compiled function."""
        ident = _thread.get_ident()
        _KNOWN_TO_THREADING.pop(ident, None)  # `logging` registers any thread that calls it
        first, self._on_first_wait = self._on_first_wait, []
        results: list[Any] = []
        timed = map(results.append, map(operator.call, [Real.clock, call, Real.clock]))
        steps = itertools.chain(map(operator.call, first), _allow_collection(ident), timed, _postpone_collection(ident))
        try:
            any(steps)  # a single compiled call, so nothing allocates or switches threads between its steps
        except BaseException:
            any(_postpone_collection(ident))
            raise
        self.slept_at, result, self.woke_at = results
        return result  # type: ignore[no-any-return]

    def _launch(self) -> None:
        self.stopping = False  # one that was too busy to end carries on
        if self.ident:
            return
        waiting = Real.lock()
        waiting.acquire()
        self._alarm.acquire(blocking=False)
        self._on_first_wait = [waiting.release]
        with _signals_blocked(), off_loop():  # a thread inherits its starter's mask
            any(_postpone_collection(id(self)))  # on its behalf, until it runs
            try:
                self.ident = -1
                Real.start_thread(self._main, ())
            except RuntimeError:  # no thread can be started
                self.ident = 0
                any(_allow_collection(id(self)))
                raise
            waiting.acquire(timeout=_PATIENCE)

    def _main(self) -> None:
        self.ident = ident = _thread.get_ident()
        OWN_THREADS[ident] = self._native_id = _thread.get_native_id()
        _awake.add(ident)
        _awake.discard(id(self))
        try:
            self._run(self)
        except Exception as error:
            self._fault(error)
        finally:
            _KNOWN_TO_THREADING.pop(ident, None)
            first, self._on_first_wait, self.ident = self._on_first_wait, [], 0
            allow = _allow_collection(ident)
            OWN_THREADS.pop(ident, None)  # the program's next thread may get this ident
            any(itertools.chain(map(operator.call, first), allow))

    def _end(self) -> None:
        self.stopping = True
        if self.ident == _thread.get_ident():
            return
        if self.ident:
            self.wake()
            self._interrupt()
        deadline = Real.clock() + _PATIENCE
        # The system lists a thread for a moment after its function has returned.
        with off_loop():
            while (self.ident or _exists(f"/proc/self/task/{self._native_id}")) and Real.clock() < deadline:
                Real.sleep(0.0001)


def _postpone_collection(key: int) -> Iterator[object]:
    """Lazy steps, all compiled. Python 3.11 may collect as the thresholds are read, so there it is off for that."""
    was_enabled: list[bool] = []
    is_needed = sys.version_info < (3, 12)
    return itertools.chain(
        map(_awake.add, [key]),
        map(was_enabled.append, map(operator.call, [gc.isenabled] * is_needed)),
        map(operator.call, [gc.disable] * is_needed),
        map(_thresholds.append, map(operator.call, [gc.get_threshold])),
        itertools.starmap(gc.set_threshold, [_NEVER]),
        map(operator.call, itertools.compress([gc.enable], was_enabled)),
    )


def _allow_collection(key: int) -> Iterator[object]:
    """Lazy steps, all compiled. The last thread to sleep restores the program's latest thresholds."""
    seen = [*_thresholds, gc.get_threshold()]
    programs = next((each for each in reversed(seen) if each[0] != _NEVER[0]), seen[0])
    _thresholds[: len(seen) - 1] = [programs]
    is_last = map(operator.not_, [_awake])
    restore = itertools.starmap(gc.set_threshold, itertools.compress([programs], is_last))
    return itertools.chain(map(_awake.discard, [key]), restore)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    if not hasattr(_signal, "pthread_sigmask"):
        yield
        return
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        yield
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def absent() -> Iterator[None]:
    """Without these threads, as around a fork."""
    _end_all()
    try:
        yield
    finally:
        _resume()


def _end_all() -> None:
    with _guard:
        for thread in _started:
            thread._end()


def _resume() -> None:
    with _guard:
        for thread in _started:
            try:
                thread._launch()
            except RuntimeError as error:
                thread._fault(error)


def _after_fork_in_parent() -> None:
    """Python 3.13 counts the threads for its warning after this hook. There, resume at the caller's next call."""
    caller = sys._getframe().f_back
    if not _started or sys.version_info < (3, 13) or caller is None or sys.getprofile() is not None:
        _resume()
        return
    offset = caller.f_lasti

    def resume_once_forked(frame: FrameType, event: str, argument: object) -> None:
        if caller.f_lasti != offset or frame is caller:
            sys.setprofile(None)
            _resume()

    sys.setprofile(resume_once_forked)


def _after_fork_in_child() -> None:
    global _guard
    _guard = _thread.RLock()
    for thread in _started:
        thread.ident, thread.stopping = 0, True
    _started.clear()
    OWN_THREADS.clear()
    if _awake:  # one was too busy to end
        _awake.clear()
        any(_allow_collection(0))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_all, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
