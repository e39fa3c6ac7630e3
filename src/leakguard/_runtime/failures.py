"""Reads how a future failed without retrieving its exception, so that asyncio logs what it would have."""

import asyncio
from typing import Any

GATHERING: Any = vars(asyncio.tasks)["_GatheringFuture"]


def exception_of(future: Any) -> BaseException | None:
    error: BaseException | None = future._exception
    return error


def unretrieved(future: Any) -> BaseException | None:
    return exception_of(future) if future._log_traceback else None


def child_that_raised(gathering: Any, error: BaseException) -> Any:
    return next((child for child in gathering._children if getattr(child, "_exception", None) is error), None)


def callback_of(handle: Any) -> Any:
    """None on uvloop, and for a handle that its own callback has cancelled."""
    return getattr(handle, "_callback", None)


def context_of(handle: Any) -> Any:
    """None on uvloop, which reports a failure while it is still in that context."""
    return getattr(handle, "_context", None)
