"""Reads how a future or callback failed without retrieving its exception, so that asyncio logs what it would have.

A future's `_log_traceback` flag says that nobody has retrieved its exception. asyncio also clears it in three places
where nobody has: in `cancel`, in `gather` after the first failure, and in `run_coroutine_threadsafe`. There these hooks
can keep the flag set, and then they suppress the log that it would cause. Such an exception is called silenced.
"""

import asyncio
import concurrent.futures
import dis
import functools
import traceback
from asyncio import CancelledError  # bound now, since tests mock the package's names
from collections.abc import Callable
from contextvars import Context
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from leakguard._cpython import futures, names
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import PLUMBING, USER, Place, module_of, role_of, variables
from leakguard._cpython.real import getframe
from leakguard._cpython.tasks import context_of

_NOT_LOST = (CancelledError, KeyboardInterrupt, SystemExit)  # the last two come out of the loop's `run_forever`
_NEVER_RETRIEVED = "exception was never retrieved"
_ABOUT_FUTURES = (_NEVER_RETRIEVED, "unhandled exception during asyncio.run() shutdown")
_SILENCED, _NOTE = "_leakguard_silenced", "_leakguard_note"  # attributes that we give to failed futures
_ABOUT_HANDLERS = "Unhandled exception in client_connected_cb"


class Failure(NamedTuple):
    error: BaseException
    future: Any = None  # a task, or the future of an executor's job; None for a callback
    callback: Any = None  # uvloop and transports do not name it
    args: tuple[Any, ...] = ()
    context: Context | None = None  # the callback's; None for the current one

    @property
    def stack(self) -> list[Place]:
        """The traceback, outermost first."""
        trace, places = _traceback_of(self.error), []
        for frame, _ in traceback.walk_tb(trace):
            places.append(Place(frame.f_code, trace.tb_lasti, module_of(frame)))
            trace = trace.tb_next
        return places

    @property
    def signature(self) -> tuple[object, ...]:
        """The exception's type, and the line that raised it."""
        trace = _traceback_of(self.error)
        while trace is not None and trace.tb_next is not None:
            trace = trace.tb_next
        line = trace and (trace.tb_frame.f_code.co_filename, trace.tb_lineno)
        return names.class_name(type(self.error)), line


def _traceback_of(error: BaseException) -> Any:
    return vars(BaseException)["__traceback__"].__get__(error)


def failure_of(future: Any) -> Failure | None:
    """Retrieved or not. For the future that `gather` returns, it is the failure of the child that ended it."""
    error = future._exception
    while type(future).__name__ == "_GatheringFuture":
        future = next((child for child in future._children if getattr(child, "_exception", None) is error), None)
    return Failure(error, future) if future is not None and _can_be_lost(error) else None


def unretrieved(future: Any) -> Failure | None:
    return failure_of(future) if future._log_traceback else None


def mark_retrieved(future: Any) -> None:
    future._log_traceback = False


def is_silenced(future: object) -> bool:
    return getattr(future, _SILENCED, None) is True


def attach(future: object, note: object) -> None:
    """The collector clears weak references before it destroys a future, so what is needed then is kept on it."""
    setattr(future, _NOTE, note)


def attached(future: object) -> Any:
    return getattr(future, _NOTE, None)


def has_handler(loop: Any) -> bool:
    try:
        return loop.get_exception_handler() is not None
    except (NotImplementedError, AttributeError):  # a loop that is only partly real, as tests of loops make
        return False


def _can_be_lost(error: object) -> bool:
    return names.is_a(error, BaseException) and not issubclass(type(error), _NOT_LOST)


class Listener(Protocol):
    def silence(self, future: Any, passed_to: object) -> bool:
        """asyncio is about to clear the flag of a failed future. True keeps it set."""

    def discards_results(self, gathering: Any) -> bool:
        """Whether the caller of this `gather` throws its list away."""

    def destroyed(self, future: Any) -> None:
        """A failed task, or a silenced future, is being destroyed."""

    def logged(self, failure: Failure) -> None:
        """A loop is about to log it, for want of a handler."""


def hook_silencers(patches: Patches, listener: Listener) -> None:
    def keep_through_cancel(original: Function) -> Function:
        def cancel(task: Any, /, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            if task._log_traceback and patches.active:
                with patches:
                    if _silence(listener, task):
                        return False  # as for any task that is done
            return original(task, *args, **kwargs)

        return cancel

    def keep_through_exception(original: Function) -> Function:
        def exception(future: Any, /) -> object:
            __tracebackhide__ = True
            if future._log_traceback and patches.active:
                with patches:
                    if _is_read_for_nobody(future, getframe(1), listener):
                        return future._exception
            return original(future)

        return exception

    futures.wrap_tasks(patches, "cancel", keep_through_cancel)
    futures.wrap_futures(patches, "exception", keep_through_exception)


def _silence(listener: Listener, future: Any, passed_to: object = None) -> bool:
    if is_kept := listener.silence(future, passed_to):
        setattr(future, _SILENCED, True)
    return is_kept


def _is_read_for_nobody(future: Any, caller: FrameType, listener: Listener) -> bool:
    reader = module_of(caller), caller.f_code.co_qualname
    if reader == ("asyncio.futures", "_set_concurrent_future_state"):
        return _silence(listener, future, variables(caller)["concurrent"])
    if reader != ("asyncio.tasks", "gather.<locals>._done_callback"):
        return False
    gather = variables(caller)
    if (outer := gather["outer"]) is None or outer.done():
        return _silence(listener, future)
    return bool(gather["return_exceptions"]) and is_silenced(future) and listener.discards_results(outer)


def hook_destruction(patches: Patches, listener: Listener) -> None:
    """asyncio says nothing when it destroys a task whose exception was retrieved."""

    def make(original: Function) -> Function:
        def finalise(task: Any) -> None:
            try:
                has_failed = task._exception is not None
            except RuntimeError:  # its constructor failed
                has_failed = False
            if has_failed and patches.active:
                with patches:
                    listener.destroyed(task)
            original(task)

        return finalise

    futures.wrap_tasks(patches, "__del__", make)


def hook_gather(patches: Patches, made: Callable[[Any], None]) -> None:
    patches.before(vars(asyncio.tasks)["_GatheringFuture"], "__init__", made)


def is_result_discarded(frame: FrameType | None) -> bool:
    """Whether the innermost user's frame will await what it is now calling, and then throw the result away."""
    while frame is not None and role_of(frame) == PLUMBING:
        frame = frame.f_back
    return frame is not None and _awaits_and_discards(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _awaits_and_discards(code: CodeType, offset: int) -> bool:
    later = [each for each in dis.get_instructions(code) if each.offset > offset]
    use = next((each for each in later if each.opname.startswith(("SEND", "STORE", "RETURN", "POP_TOP"))), None)
    if use is None or use.opname != "SEND":
        return False
    return next(each.opname for each in later if each.offset >= use.argval and each.opname != "END_SEND") == "POP_TOP"


def hook_jobs(patches: Patches, wrapped: Callable[[Any], None], failed: Callable[[Failure], None]) -> None:
    """For the futures that `run_in_executor` and `wrap_future` make."""

    def make(original: Function) -> Function:
        def chain_future(source: object, destination: object) -> object:
            __tracebackhide__ = True
            if patches.active and names.is_a(source, concurrent.futures.Future):
                with patches:
                    wrapped(destination)  # first, since a job that has ended may be copied at once
            return original(source, destination)

        return chain_future

    def copied(result: None, args: tuple[Any, ...], kwargs: object) -> None:
        if failure := unretrieved(args[1]):
            failed(failure)

    patches.wrap(asyncio.futures, "_chain_future", make)
    patches.after(asyncio.futures, "_copy_future_state", copied)


def hook_concurrent_reads(patches: Patches, read: Callable[[Any], None]) -> None:
    """Call `read` with each failed future of `concurrent.futures` whose exception someone retrieves."""

    def make(original: Function) -> Function:
        def retrieve(future: Any, /, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            try:
                return original(future, *args, **kwargs)
            finally:
                if getattr(future, "_exception", None) is not None and patches.active:
                    with patches:
                        read(future)
                del future  # the exception's traceback holds this frame

        return retrieve

    for name in ("result", "exception"):
        patches.wrap(concurrent.futures.Future, name, make)
    if hasattr(concurrent.futures.Future, "_get_snapshot"):  # `wrap_future` reads through it from Python 3.15
        patches.wrap(concurrent.futures.Future, "_get_snapshot", make)


def hook_handler(patches: Patches, cls: type, listener: Listener) -> None:
    def make(original: Function) -> Function:
        def call_exception_handler(loop: Any, context: Any) -> object:
            __tracebackhide__ = True
            with patches:
                if patches.active and type(context) is dict and _can_be_lost(context.get("exception")):
                    message = text if type(text := context.get("message")) is str else ""
                    if message.endswith(_NEVER_RETRIEVED) and is_silenced(context.get("future")):
                        listener.destroyed(context["future"])
                        return None
                    if not has_handler(loop) and (failure := _failure_in(context, message, getframe(1))):
                        listener.logged(failure)
            return original(loop, context)

        return call_exception_handler

    patches.wrap(cls, "call_exception_handler", make)


def _failure_in(context: dict[str, Any], message: str, caller: FrameType) -> Failure | None:
    error = context["exception"]
    while role_of(caller) == PLUMBING and module_of(caller).startswith("leakguard.") and caller.f_back is not None:
        caller = caller.f_back
    if message.endswith(_ABOUT_FUTURES):
        future = context.get("future", context.get("task"))
        return failure_of(future) if getattr(future, "_exception", None) is error else None
    if role_of(caller) == USER:  # whoever passes an exception to the loop has retrieved it
        return None
    if message == _ABOUT_HANDLERS:
        return Failure(error, variables(caller).get("task"))
    if (handle := context.get("handle")) is not None:
        callback, args = (getattr(handle, name, None) for name in ("_callback", "_args"))
        return Failure(error, None, callback, args or (), context_of(handle))
    # A transport also logs what went wrong with the connection, which ended no callback of the user's.
    failure = Failure(error)
    return failure if "transport" in context and any(place.role == USER for place in failure.stack) else None
