"""The private names that `blocking` needs."""

import _thread
import asyncio
import math
import sys
from collections.abc import Callable
from contextvars import Context
from types import SimpleNamespace
from typing import Any

from leakguard._cpython import tasks
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import Place

_EXCUSED = ("importlib._bootstrap", "_frozen_importlib", "bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy")
_STEPS = ("builtin_function_or_method", "method", "TaskStepMethWrapper")
_has_gil = getattr(sys, "_is_gil_enabled", lambda: True)
_switch_interval = sys.getswitchinterval


class PerThread(_thread._local):
    """`threading.local` is per greenlet under gevent."""

    thread: Any = None


def hook_handles(patches: Patches, make: Callable[[Function], Function]) -> None:
    """The method through which asyncio's loops run each step."""
    patches.wrap(asyncio.Handle, "_run", make)


def callback_of(handle: Any) -> tuple[object, Context]:
    return handle._callback, handle._context


def run_as_a_step(callback: Callable[[], object]) -> None:
    """On a stand-in loop."""
    loop: Any = SimpleNamespace(get_debug=bool)
    asyncio.Handle(callback, (), loop)._run()


def hook_trio_runs(patches: Patches, started: Callable[[], None]) -> None:
    patches.when_imported(
        "trio._core._run", "trio's runs", lambda run: patches.after(run, "setup_runner", lambda *call: started())
    )


def task_of(callback: Any) -> Any:
    """The task of which it is a step, or None."""
    task = callback.__self__ if type(callback).__name__ in _STEPS else callback
    return task if tasks.is_task(task) else None


def is_excused(place: Place) -> bool:
    """An import, a debugger, or our own work. Those of our frames that only pass a call on hide from tracebacks."""
    if place.module.startswith("leakguard._"):
        return "__tracebackhide__" not in place.code.co_varnames
    return place.module in _EXCUSED or place.module.partition(".")[0] in _EXCUSED


def gil_slice() -> float:
    """For how long a thread that has just taken the GIL is sure to keep it."""
    return _switch_interval() if _has_gil() else math.inf
