"""Sees a user's or library's code register a callback with a loop or a future.

A callback runs in a context of its own, copied as it is registered, so that context identifies the registration.
"""

import asyncio
import contextvars
import os
from collections.abc import Callable
from contextvars import Context, copy_context
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

from leakguard._cpython import futures
from leakguard._cpython.loops import COMPILED
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import USER, module_of, role_of, variables
from leakguard._cpython.real import getframe
from leakguard._cpython.tasks import CALLBACK, context_of

Registered = Callable[[object, FrameType], None]  # takes what identifies the registration, and the registering frame
_LOOP_MODULES = frozenset(f"asyncio.{name}" for name in ("events", "base_events", "selector_events", "unix_events"))
_OWN_CALLERS = frozenset(id(vars(module)) for module in (asyncio.tasks, asyncio.base_events, asyncio.taskgroups))
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_")  # how our private files' paths begin


def hook_asyncio(patches: Patches, registered: Registered) -> None:
    """A task passes its own context with each step, so steps never reach these hooks' slow paths.

    For `run_coroutine_threadsafe`, `registered` is given the future that it returns.
    """

    def copy_for_handle() -> Context:
        return _noted_context(patches, registered, getframe(1))

    # `Handle.__init__` is the one place that `call_soon`, `call_later`, `add_reader` and the rest all pass.
    module = ModuleType(contextvars.__name__)
    vars(module).update(vars(contextvars), copy_context=copy_for_handle)
    patches.put(asyncio.events, "contextvars", module)

    def make(original: Function) -> Function:
        def add_done_callback(future: Any, fn: Any, /, *, context: Context | None = None) -> object:
            __tracebackhide__ = True
            if context is None:
                # asyncio's own callbacks, and such as `set.discard`, are too many to note and do not raise.
                caller = getframe().f_back
                if caller is None or id(caller.f_globals) in _OWN_CALLERS or type(fn) is BuiltinFunctionType:
                    return original(future, fn)
                context = _noted_context(patches, registered, caller)
            return original(future, fn, context=context)

        return add_done_callback

    futures.wrap_compiled(patches, "add_done_callback", make)


def hook_loop(patches: Patches, cls: type, registered: Registered) -> None:
    """uvloop has handles of its own. Its `call_at` calls `call_later`."""

    def make_soon(original: Function) -> Function:
        def call_soon(loop: object, callback: object, *args: object, context: Context | None = None) -> object:
            __tracebackhide__ = True
            if context is None:
                context = _noted_context(patches, registered, getframe())
            if args:
                handle = original(loop, callback, *args, context=context)
            else:  # each step of each task, so spare it the slower call
                handle = original(loop, callback, context=context)
            return handle if handle._source_traceback is None else _without_our_frame(handle)

        return call_soon

    def make_later(original: Function) -> Function:
        def call_later(*args: object, context: Context | None = None, **kwargs: object) -> object:
            __tracebackhide__ = True
            if context is None:
                context = _noted_context(patches, registered, getframe())
            return _without_our_frame(original(*args, context=context, **kwargs))

        return call_later

    if cls.__module__ in COMPILED:
        patches.wrap(cls, "call_soon", make_soon)
        patches.wrap(cls, "call_soon_threadsafe", make_soon)
        patches.wrap(cls, "call_later", make_later)


def _without_our_frame(handle: Any) -> object:
    """Debug mode says where a handle was made, and that is not here."""
    made = handle._source_traceback
    while made and made[-1].filename.startswith(_PACKAGE):
        del made[-1]
    return handle


def _noted_context(patches: Patches, registered: Registered, frame: FrameType) -> Context:
    context = copy_context()
    try:
        while ((module := module_of(frame)) in _LOOP_MODULES or module.startswith("leakguard._")) and frame.f_back:
            if frame.f_code.co_name in ("_run", "run_forever"):
                return context  # the loop is registering a callback of its own
            frame = frame.f_back
        if patches.active and role_of(frame) == USER:
            registered(context, frame)
        elif patches.active and (module, frame.f_code.co_name) == ("asyncio.tasks", "run_coroutine_threadsafe"):
            registered(variables(frame)["future"], frame)
    except Exception as error:
        patches.fault(error)
    return context


def context_run_by(frame: FrameType | None) -> Context | None:
    """If it is the frame of one of asyncio's handles."""
    return context_of(variables(frame).get("self")) if frame is not None and frame.f_code is CALLBACK else None


def is_entered(context: Context) -> bool:
    """Whether its callback is running. Python has no call that returns the current context itself."""
    try:
        context.run(bool)
    except RuntimeError:
        return True
    return False
