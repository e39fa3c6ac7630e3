"""Patches methods of asyncio's futures and tasks, whose classes are compiled."""

import _asyncio
import asyncio
from collections.abc import Callable

from leakguard._cpython.patches import Function, Patches, make_patch
from leakguard._cpython.tasks import _Unlocked


def wrap_tasks(patches: Patches, name: str, make: Callable[[Function], Function]) -> None:
    """Like `Patches.wrap`, for a method of every class of task."""
    for cls in (_asyncio.Task, vars(asyncio.tasks)["_PyTask"]):
        _wrap(patches, cls, name, make)


def wrap_compiled(patches: Patches, name: str, make: Callable[[Function], Function]) -> None:
    """The same for the compiled future and task, which each have their own copy of a method."""
    for cls in (_asyncio.Future, _asyncio.Task):
        _wrap(patches, cls, name, make)


def wrap_futures(patches: Patches, name: str, make: Callable[[Function], Function]) -> None:
    """The same for every class of future or task."""
    wrap_compiled(patches, name, make)
    _wrap(patches, vars(asyncio.futures)["_PyFuture"], name, make)


def _wrap(patches: Patches, cls: type, name: str, make: Callable[[Function], Function]) -> None:
    wrapper = make_patch(cls, name, make)
    wrapper.__module__ = cls.__module__  # a compiled method has none to copy, and pickle needs it
    patches.put(_Unlocked(cls), name, wrapper)
