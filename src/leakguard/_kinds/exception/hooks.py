"""Reads how a task or callback failed without retrieving its exception, so that asyncio logs what it would have."""

import asyncio
import traceback
from asyncio import CancelledError  # bound now, since tests mock the package's names
from collections.abc import Callable
from contextvars import Context
from types import FrameType
from typing import Any, NamedTuple

from leakguard._cpython import names
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import PLUMBING, USER, Place, module_of, role_of
from leakguard._cpython.real import getframe
from leakguard._cpython.tasks import is_task

_GATHERING: Any = vars(asyncio.tasks)["_GatheringFuture"]
_NOT_LOST = (CancelledError, KeyboardInterrupt, SystemExit)  # the last two come out of the loop's `run_forever`
_ABOUT_TASKS = ("exception was never retrieved", "unhandled exception during asyncio.run() shutdown")


class Failure(NamedTuple):
    error: BaseException
    task: Any = None
    callback: Any = None  # uvloop and transports do not name it
    args: tuple[Any, ...] = ()
    context: Context | None = None  # the callback's, if it is not the current one

    @property
    def stack(self) -> list[Place]:
        """The traceback, outermost first."""
        trace, places = vars(BaseException)["__traceback__"].__get__(self.error), []
        for frame, _ in traceback.walk_tb(trace):
            places.append(Place(frame.f_code, trace.tb_lasti, module_of(frame)))
            trace = trace.tb_next
        return places


def hook_gather(patches: Patches, made: Callable[[Any], None]) -> None:
    """`gather` retrieves its tasks' exceptions, and passes the first on to a future of its own."""
    patches.before(_GATHERING, "__init__", made)


def hook_handler(patches: Patches, cls: type, lost: Callable[[Failure], None]) -> None:
    """Call `lost` with each failure that a loop of this class is about to log, for want of a handler."""

    def make(original: Function) -> Function:
        def call_exception_handler(loop: Any, context: dict[str, Any]) -> object:
            __tracebackhide__ = True
            with patches:
                if patches.active and (failure := _failure_in(context, getframe(1))) and not has_handler(loop):
                    lost(failure)
            return original(loop, context)

        return call_exception_handler

    patches.wrap(cls, "call_exception_handler", make)


def has_handler(loop: Any) -> bool:
    try:
        return loop.get_exception_handler() is not None
    except (NotImplementedError, AttributeError):  # a loop that is only partly real, as tests of loops make
        return False


def unretrieved(future: Any) -> Failure | None:
    """For a task, or for what `gather` returns."""
    return _behind(future, future._exception) if future._log_traceback else None


def _is_lost(error: object) -> bool:
    return names.is_a(error, BaseException) and not issubclass(type(error), _NOT_LOST)


def _behind(future: Any, error: Any) -> Failure | None:
    while type(future) is _GATHERING:
        future = next((child for child in future._children if getattr(child, "_exception", None) is error), None)
    return Failure(error, future) if is_task(future) and _is_lost(error) else None


def _failure_in(context: Any, caller: FrameType) -> Failure | None:
    if type(context) is not dict or not _is_lost(error := context.get("exception")):
        return None
    if type(message := context.get("message")) is str and message.endswith(_ABOUT_TASKS):
        return _behind(context.get("future", context.get("task")), error)
    while role_of(caller) == PLUMBING and module_of(caller).startswith("leakguard.") and caller.f_back is not None:
        caller = caller.f_back
    if role_of(caller) == USER:  # whoever hands an exception to the loop has looked at it
        return None
    if (handle := context.get("handle")) is not None:
        callback, args, within = (getattr(handle, name, None) for name in ("_callback", "_args", "_context"))
        return Failure(error, None, callback, args or (), within)  # type: ignore[arg-type]
    # A transport also logs what went wrong with the connection, which ended no callback of the user's.
    failure = Failure(error)  # type: ignore[arg-type]
    return failure if "transport" in context and any(place.role == USER for place in failure.stack) else None
