"""Patches the locks that are written in Python, and reads the state of threading's compiled ones."""

import _thread
import asyncio
import functools
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, Protocol

from leakguard._cpython import names, tasks
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.real import getframe

COMPILED = (_thread.LockType, _thread.RLock)
BEFORE_RUN = "_check_running"  # what an asyncio loop calls before it runs
_CONDITION, _FUTURE, _TASK = threading.Condition, asyncio.Future, asyncio.Task  # bound now, since tests mock them
_WAITS = (threading.Condition.wait.__code__, threading.Condition.wait_for.__code__)
_ANYIO = ("anyio._backends._asyncio", "anyio._backends._trio")
_IDLE_WORKERS = "concurrent.futures.thread"  # it counts them with a semaphore, which nobody holds


class LockListener(Protocol):
    def taken(self, lock: object, noun: str, caller: FrameType) -> None: ...
    def released(self, lock: object, count: int = 1) -> None: ...
    def keeping(self, lock: object) -> Callable[[], None]: ...


def install(patches: Patches, listener: LockListener) -> None:
    """A condition and anyio's adapters pass every call on to one of these classes."""
    hooks = _LockHooks(patches, listener)
    for cls, noun in ((asyncio.locks.Lock, "lock"), (asyncio.locks.Semaphore, "permit")):
        patches.wrap(cls, "acquire", functools.partial(hooks.async_acquire, noun))
        patches.wrap(cls, "release", hooks.release)
    patches.wrap(asyncio.locks.Condition, "wait", hooks.wait)
    patches.wrap(threading.Semaphore, "acquire", functools.partial(hooks.acquire, "permit"))
    patches.put(threading.Semaphore, "__enter__", threading.Semaphore.acquire)  # one function under two names
    for semaphore in (threading.Semaphore, threading.BoundedSemaphore):
        patches.wrap(semaphore, "release", hooks.release)
    for name in _ANYIO:
        patches.when_imported(name, "anyio's locks", hooks.anyio_backend)
    patches.when_imported("anyio._core._synchronization", "anyio's locks", hooks.anyio_core)


class _LockHooks:
    """Makes the replacements. An async method stays async, since mocks and `inspect` tell the two apart."""

    def __init__(self, patches: Patches, listener: LockListener) -> None:
        self._patches, self._listener = patches, listener

    def anyio_core(self, module: ModuleType) -> None:
        self._patches.wrap(module.Condition, "wait", self.wait)
        if not hasattr(module, "LockAdapter"):  # before anyio 4.5, one class served both backends
            self.anyio_backend(module)

    def anyio_backend(self, module: ModuleType) -> None:
        for name, noun in (("Lock", "lock"), ("Semaphore", "permit")):
            if (cls := vars(module).get(name)) is not None:
                self._patches.wrap(cls, "acquire", functools.partial(self.async_acquire, noun))
                self._patches.wrap(cls, "acquire_nowait", functools.partial(self.acquire, noun))
                self._patches.wrap(cls, "release", self.release)

    def async_acquire(self, noun: str, original: Function) -> Function:
        patches, taken = self._patches, self._listener.taken

        async def acquire(self: object, /, *args: object, **kwargs: object) -> object:
            try:
                result = await original(self, *args, **kwargs)
            except BaseException as error:
                _drop_our_frame(error)
                raise
            if patches.active:
                try:
                    taken(self, noun, getframe(1))
                except Exception as error:
                    patches.fault(error)
            return result

        return acquire

    def acquire(self, noun: str, original: Function) -> Function:
        patches, taken, home = self._patches, self._listener.taken, getattr(original, "__globals__", None)

        def acquire(self: object, /, *args: object, **kwargs: object) -> object:
            try:
                result = original(self, *args, **kwargs)
            except BaseException as error:
                _drop_our_frame(error)
                raise
            if patches.active and result is not False:
                with patches:
                    caller = getframe().f_back  # None if this is a thread's first call
                    if caller and caller.f_globals.get("__name__") != _IDLE_WORKERS and not _is_acquire(caller, home):
                        taken(self, noun, caller)
            return result

        return acquire

    def release(self, original: Function) -> Function:
        patches, released, home = self._patches, self._listener.released, getattr(original, "__globals__", None)

        def release(self: object, /, *args: Any, **kwargs: Any) -> object:
            try:
                result = original(self, *args, **kwargs)
            except BaseException as error:
                _drop_our_frame(error)
                raise
            if patches.active:
                try:
                    caller = getframe().f_back
                    # When anyio's `acquire` is cancelled, it releases what we have not yet seen it take.
                    if caller is None or not _is_acquire(caller, home):
                        released(self, args[0] if args else kwargs.get("n", 1))
                except Exception as error:
                    patches.fault(error)
            return result

        return release

    def wait(self, original: Function) -> Function:
        """A condition's `wait` releases the lock and takes it again, on behalf of whoever held it."""
        patches, keeping = self._patches, self._listener.keeping

        async def wait(self: object, /, *args: object, **kwargs: object) -> object:
            restore = None
            with patches:
                restore = keeping(underlying(self)) if patches.active else None
            try:
                return await original(self, *args, **kwargs)
            except BaseException as error:
                _drop_our_frame(error)
                raise
            finally:
                if restore is not None:
                    with patches:
                        restore()

        return wait


def _is_acquire(frame: FrameType, home: object) -> bool:
    """Whether it is the lock's own `acquire`, whose hook tells of the outcome. `home` is its module's globals."""
    return frame.f_globals is home and frame.f_code.co_name == "acquire"


def _drop_our_frame(error: BaseException) -> None:
    """A bare `raise` does not add it again."""
    if (traceback := error.__traceback__) is not None:
        BaseException.with_traceback(error, traceback.tb_next)


def thread_of(ident: int) -> object:
    """None if `threading` did not start it. `threading.current_thread` would add such a thread to its list."""
    return vars(threading)["_active"].get(ident)


def underlying(condition: object) -> object:
    lock = names.stored(condition, "_lock")
    inner = names.stored(lock, "_internal_lock")  # an anyio lock that was made outside a loop
    return lock if inner is None else inner


def compiled_lock(value: object) -> object:
    """`value` if it is a `threading.Lock` or `RLock`, the lock of a `threading.Condition`, or else None."""
    lock = underlying(value) if names.is_a(value, _CONDITION) else value
    return lock if type(lock) in COMPILED else None


def is_free(lock: object) -> bool:
    """Whether it is certainly not held. An `RLock` shows that only in its repr."""
    if type(lock) in COMPILED:
        return repr(lock).startswith("<unlocked")
    return names.stored(lock, "_locked") is False


def is_in_wait(frame: FrameType) -> bool:
    """Whether this frame is a `threading.Condition`'s wait, during which its caller does not hold the lock."""
    return frame.f_code in _WAITS


def coroutine_of(holder: object) -> object:
    """None unless the holder is a task, of asyncio or of trio."""
    return tasks.coroutine_of(holder) if names.is_a(holder, _TASK) else names.stored(holder, "coro")


def is_done(future: Any) -> bool:
    return names.is_a(future, _FUTURE) and future.done()


def loop_of(holder: Any) -> object:
    return holder.get_loop() if names.is_a(holder, _TASK) else None
