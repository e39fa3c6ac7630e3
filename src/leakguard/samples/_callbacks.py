"""Calls a user's sink, resolver or binder so that it can neither end a worker nor keep one alive."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

_T = TypeVar("_T")


async def call(function: Callable[..., Awaitable[_T]], *arguments: object, timeout: float) -> _T:
    """Await ``function(*arguments)``. Raise ``CancelledError`` if, and only if, the calling task was cancelled."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        async with asyncio.timeout(timeout):
            result = await function(*arguments)
    except (Exception, asyncio.CancelledError) as error:
        if task.cancelling() > before:
            if isinstance(error, asyncio.CancelledError):
                raise
            raise asyncio.CancelledError from error
        if isinstance(error, asyncio.CancelledError):
            raise RuntimeError(f"{function!r} awaited something that was cancelled") from error
        raise
    if task.cancelling() > before:  # it swallowed the cancellation, and a stop sends only one
        raise asyncio.CancelledError
    return result
