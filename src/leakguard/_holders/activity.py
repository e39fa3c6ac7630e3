"""Tells tasks, threads, processes, resources and callbacks from plain data."""

import asyncio
import functools
import io
import socket
import subprocess
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

from leakguard._core.frames import OwnCode
from leakguard._core.session import current
from leakguard._cpython.names import class_name, is_a
from leakguard._cpython.places import Place
from leakguard._holders import hooks
from leakguard._holders.roots import Root

_LOOP_NAME = "asyncio.get_running_loop()"
_WORKERS = (asyncio.Task, threading.Thread, subprocess.Popen)
_OTHER_WORKERS = ("multiprocessing.process.BaseProcess", "trio.lowlevel.Task")
_RESOURCES = (socket.socket, io.FileIO, asyncio.BaseTransport, asyncio.AbstractServer)
_OTHER_RESOURCES = ("sqlite3.Connection", "uvloop.loop.UVBaseTransport")
_CALLBACKS = (types.FunctionType, types.MethodType, functools.partial)


def is_worker(thing: object) -> bool:
    """A task, thread or process, alive or finished."""
    return hooks.inherits(type(thing), *_WORKERS) or _is_named(thing, _OTHER_WORKERS)


def is_resource(thing: object) -> bool:
    return hooks.inherits(type(thing), *_RESOURCES) or _is_named(thing, _OTHER_RESOURCES)


def is_callback(thing: object) -> bool:
    return hooks.inherits(type(thing), *_CALLBACKS) or is_timer(thing)


def is_timer(thing: Any) -> bool:
    """One that has not been cancelled."""
    if is_a(thing, asyncio.Handle):
        return not asyncio.Handle.cancelled(thing)
    return class_name(type(thing)) == "uvloop.loop.TimerHandle" and not thing.cancelled()


def may_end(thing: Any) -> bool:
    """Whether it may go away with no further round."""
    return not asyncio.Future.done(thing) if is_a(thing, asyncio.Future) else is_worker(thing) or is_timer(thing)


def _is_named(thing: object, classes: tuple[str, ...]) -> bool:
    return any(class_name(base) in classes for base in hooks.bases_of(type(thing)))


def started_at(things: Iterable[object], own: OwnCode) -> Place | None:
    """The line of own code that started the first of these that a watch saw start."""
    session = current()
    origins = (kind.table.of(thing) for thing in things for kind in (session.living if session else ()))
    places = (place for origin in origins if origin is not None for place in (*origin.lines, *origin.heritage))
    return next((place for place in places if own.holds(place.code.co_filename)), None)


def scheduler_roots(loops: Iterable[Any]) -> Iterator[Root]:
    """What keeps a task, timer, thread or process alive when none of the user's objects does."""
    yield from (Root(_LOOP_NAME, loop) for loop in loops)
    yield from (Root(*registry) for registry in hooks.registries())
