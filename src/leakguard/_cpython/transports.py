"""The transports and servers of asyncio and uvloop: where they are opened, and whether they still are."""

import asyncio
import asyncio.sslproto
import gc
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from leakguard._cpython import loops, names
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import module_of
from leakguard._cpython.real import getframe

_TCP = ("create_connection", "create_server", "create_datagram_endpoint", "connect_accepted_socket")
_PIPES = ("connect_read_pipe", "connect_write_pipe")
_UNIX = ("create_unix_connection", "create_unix_server")
_PACKAGES = ("asyncio", *loops.COMPILED)
_NEAR = 12  # frames between a finaliser and the `close` that it leads to
_PROACTORS: weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[int, Any]] = weakref.WeakKeyDictionary()


def hook_openers(patches: Patches, cls: type, opened: Callable[[Any, Any], None]) -> None:
    """Call `opened(loop, thing)` with each transport or server that a loop of this class returns."""

    def make(original: Function) -> Function:
        async def opening(loop: object, /, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            result = await original(loop, *args, **kwargs)
            if patches.active:
                with patches:
                    thing = beneath_tls(result[0] if type(result) is tuple and result else result)
                    # A subprocess's pipes are part of a leak of kind `process`.
                    if _is_real(thing) and module_of(getframe(1)) != "asyncio.base_subprocess":
                        opened(loop, thing)
            return result

        return opening

    for name in (*_TCP, *_PIPES):
        patches.wrap(cls, name, make)
    if sys.platform != "win32":
        for name in _UNIX:
            patches.wrap(asyncio.SelectorEventLoop if cls is asyncio.BaseEventLoop else cls, name, make)


def hook_closers(patches: Patches, closing: Callable[[Any], None]) -> None:
    """Call `closing` before a connection of asyncio's is closed. uvloop's are compiled, and cannot be patched."""

    def hook(cls: type) -> None:
        for name in ("close", "abort"):
            if hasattr(cls, name):  # the proactor's `abort` is on a subclass
                patches.before(cls, name, closing)

    for cls in (vars(asyncio.selector_events)["_SelectorTransport"], asyncio.sslproto._SSLProtocolTransport):
        hook(cls)
    patches.when_imported(
        "asyncio.proactor_events", "the proactor loop's connections", lambda it: hook(it._ProactorBasePipeTransport)
    )


def hook_proactor(patches: Patches) -> None:
    """Windows' proactor loop keeps no list of its transports, so `on_loop` needs one of ours."""

    def made(result: None, args: tuple[Any, ...], kwargs: object) -> None:
        _PROACTORS.setdefault(args[0]._loop, weakref.WeakValueDictionary())[id(args[0])] = args[0]

    def imported(module: Any) -> None:
        patches.after(module._ProactorBasePipeTransport, "__init__", made)

    patches.when_imported("asyncio.proactor_events", "the proactor loop's connections", imported)


def is_in_finaliser(frame: FrameType | None) -> bool:
    for _ in range(_NEAR):
        if frame is None or frame.f_code.co_name == "__del__":
            return frame is not None
        frame = frame.f_back
    return False


def is_implicit_loop(frame: FrameType | None) -> bool:
    """Whether `asyncio.get_event_loop` is making the main thread's loop, which asyncio keeps until exit."""
    for _ in range(_NEAR):
        if frame is None or (frame.f_code.co_name == "get_event_loop" and _package(module_of(frame)) in _PACKAGES):
            return frame is not None
        frame = frame.f_back
    return False


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_real(thing: object) -> bool:
    return _package(names.class_name(type(thing))) in _PACKAGES


def is_server(thing: object) -> bool:
    return type(thing).__name__ == "Server"


def _part(thing: object, attribute: str, is_it: Callable[[str], bool]) -> Any:
    """asyncio's objects have the attribute. uvloop's show it only to the collector, so it is told by its class."""
    if hasattr(thing, "__dict__"):
        return vars(thing).get(attribute)
    return next((each for each in gc.get_referents(thing) if is_it(type(each).__name__)), None)


def beneath_tls(thing: Any) -> Any:
    """The transport that holds the socket, or None if that is gone."""
    if type(thing).__name__ != "_SSLProtocolTransport":
        return thing
    protocol = _part(thing, "_ssl_protocol", "SSLProtocol".__eq__)
    return protocol and _part(protocol, "_transport", ("TCPTransport", "UnixTransport").__contains__)


def _above_tls(transport: Any) -> Any:
    """The transport that the user's protocol was given."""
    if type(protocol := transport.get_protocol()).__name__ == "SSLProtocol":
        return _part(protocol, "_app_transport", "_SSLProtocolTransport".__eq__) or transport
    return transport


def is_open(thing: Any) -> bool:
    """One that has been told to close is not, though it may still be waiting for its peer."""
    if is_server(thing):
        return bool(thing.sockets)
    return not (thing.is_closing() or _above_tls(thing).is_closing())


def protocol_of(transport: Any) -> object:
    return _above_tls(transport).get_protocol()


def protocol_name(transport: Any) -> str:
    return names.class_name(type(protocol_of(transport)))


def address(thing: Any, end: str) -> str | None:
    """`end` is "sockname" or "peername"."""
    try:
        found = thing.sockets[0].getsockname() if is_server(thing) else thing.get_extra_info(end)
    except (OSError, IndexError):
        return None
    return ":".join(map(str, found[:2])) if type(found) is tuple else str(found) if found else None


def on_loop(loop: Any) -> list[Any]:
    """The transports that it knows of, accepted ones included."""
    held = gc.get_referents(loop) if loops.is_compiled(loop) else [getattr(loop, "_transports", None)]
    registry = next((each for each in held if type(each) is weakref.WeakValueDictionary), _PROACTORS.get(loop))
    return [each for ref in registry.valuerefs() if (each := ref()) is not None] if registry else []


def server_of(transport: Any) -> object:
    """The server that accepted it, if any."""
    return _part(transport, "_server", "Server".__eq__)


def handler_of(transport: Any) -> object:
    """The task that serves an accepted connection, for `start_server`, aiohttp and websockets."""
    tasks = (names.stored(protocol_of(transport), name) for name in ("_task", "_task_handler", "handler_task"))
    return next((task for task in tasks if task is not None), None)


def are_passive(loop: Any) -> bool:
    """Whether the loop's protocols only keep what arrives for a task, so that no message makes them close anything."""
    passive = ("asyncio.protocols.", "asyncio.streams.", "anyio.", "aiohttp.client_proto.", "asyncpg.")
    return all(
        not each.is_closing() and protocol_name(each).startswith(passive)
        for each in on_loop(loop)
        if each.get_protocol() is not None
    )


class Descriptor:
    """Tells whether a compiled transport was open when it died: its weak references go before its socket does."""

    _fstat = sys.modules[os.name].fstat  # in a class, where pyfakefs does not reach

    def __init__(self, transport: Any) -> None:
        socket = transport.get_extra_info("socket")
        self._number = -1 if socket is None else socket.fileno()
        self._inode = self._read_inode()

    def _read_inode(self) -> int | None:
        try:
            return int(self._fstat(self._number).st_ino)
        except OSError:
            return None

    def is_open(self) -> bool:
        return bool(self._inode) and self._read_inode() == self._inode
