"""Turns Python's trace events into the events of coroutines.

A trace function sees every loop, thread and runner alike. It is set only in a trial process, where nothing
measures coverage.
"""

import contextlib
import dis
import inspect
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from leakguard._trials import Rerun
from leakguard._trials.cancellation import hooks

ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RETURNS = {dis.opmap[name] for name in ("RETURN_VALUE", "RETURN_CONST") if name in dis.opmap}


class TraceListener:
    """Hears of frames as they run. Any thread may call it."""

    wants_lines = False  # of plain functions too, in product code

    def __init__(self, rerun: Rerun) -> None:
        self.rerun = rerun

    def resumed(self, frame: FrameType, is_product: bool) -> bool:
        """A coroutine or async generator begins or goes on. Only if this returns True do the other events follow."""
        return is_product

    def line(self, frame: FrameType) -> None:
        """A line is about to run, or to go on after a call."""

    def raised(self, frame: FrameType, error: BaseException) -> None:
        """An exception has reached the frame, which may yet catch it."""

    def suspended(self, frame: FrameType, awaited: object) -> None:
        """It waits. `awaited` is the future, or None for `sleep(0)`."""

    def yielded(self, frame: FrameType) -> None:
        """An async generator has passed a value to its consumer."""

    def ended(self, frame: FrameType, returned: bool, value: object) -> None:
        """It has returned `value`, or has raised."""


_listener: TraceListener | None = None


def install() -> None:
    """Threads that start from now on can be heard, such as one that runs a loop for a wider fixture."""
    threading.settrace(_on_call)
    hooks.watch_bare_yields()
    hooks.watch_signals()


@contextlib.contextmanager
def listening(listener: TraceListener) -> Iterator[None]:
    global _listener
    _listener = listener
    sys.settrace(_on_call)
    try:
        yield
    finally:
        stop()


def stop() -> None:
    global _listener
    _listener = None
    if threading.current_thread() is threading.main_thread():
        sys.settrace(None)


def _on_call(frame: FrameType, event: str, argument: None) -> Any:
    if (listener := _listener) is None:
        return None
    code = frame.f_code
    if not (code.co_flags & ASYNC or listener.wants_lines):
        return None
    is_product = listener.rerun.is_product(code.co_filename)
    try:
        is_wanted = listener.resumed(frame, is_product) if code.co_flags & ASYNC else is_product
    except Exception as error:
        return _fail(listener, error)
    if not is_wanted:
        return None
    frame.f_trace_lines = is_product
    return _on_event


def _on_event(frame: FrameType, event: str, argument: Any) -> Any:
    if (listener := _listener) is None:
        return _on_event
    try:
        if event == "line":
            listener.line(frame)
        elif event == "exception":
            listener.raised(frame, argument[1])
        elif event == "return":
            _on_return(listener, frame, argument)
    except Exception as error:
        _fail(listener, error)
    return _on_event


def _on_return(listener: TraceListener, frame: FrameType, value: object) -> None:
    """Python sends one event for a return, a yield, a suspension and an exception that ends the frame."""
    code = frame.f_code
    if code.co_flags & ASYNC:
        if code.co_code[frame.f_lasti] in _RETURNS:
            listener.ended(frame, True, value)
        elif hooks.is_yielded_value(value):
            listener.yielded(frame)
        elif value is not None or hooks.is_in_bare_yield():
            listener.suspended(frame, value)
            return
        else:
            listener.ended(frame, False, None)
    if listener.wants_lines and (caller := frame.f_back) and listener.rerun.is_product(caller.f_code.co_filename):
        listener.line(caller)


def _fail(listener: TraceListener, error: Exception) -> None:
    """An exception from a trace function would surface in the traced code."""
    if not isinstance(error, RecursionError):  # the test's own recursion has left no room for ours
        listener.rerun.session.patches.fault(error)
