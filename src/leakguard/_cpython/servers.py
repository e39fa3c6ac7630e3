"""Sees a handler given to `asyncio.start_server` or `start_unix_server`, and each task that then runs it."""

import asyncio
from collections.abc import Callable
from types import FunctionType
from typing import Any

from leakguard._cpython.loops import COMPILED
from leakguard._cpython.patches import Patches

Registered = Callable[[object, object], None]  # takes the handler, and an object that lives as long as the server


def hook_asyncio(patches: Patches, registered: Registered, started: Callable[[object, object], None]) -> None:
    """`started` is given the handler and its new task."""

    def connected(result: None, args: tuple[Any, ...], kwargs: object) -> None:
        if (task := getattr(args[0], "_task", None)) is not None:
            started(args[0]._client_connected_cb, task)

    patches.after(asyncio.StreamReaderProtocol, "connection_made", connected)
    # Not `create_server`: mocks tell by its code that it is a coroutine function.
    patches.after(asyncio.Server, "__init__", lambda result, args, kwargs: _note(args[3:4], registered))


def hook_loop(patches: Patches, cls: type, registered: Registered) -> None:
    for name in ("create_server", "create_unix_server") if cls.__module__ in COMPILED else ():
        patches.after(cls, name, lambda result, args, kwargs: _note(args[1:2], registered))


def _note(factories: tuple[object, ...], registered: Registered) -> None:
    for factory in factories:
        if type(factory) is FunctionType and factory.__module__ == "asyncio.streams":
            cells = dict(zip(factory.__code__.co_freevars, factory.__closure__ or (), strict=True))
            registered(cells["client_connected_cb"].cell_contents, factory)
