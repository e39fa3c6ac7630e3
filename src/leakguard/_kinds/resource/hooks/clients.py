"""The clients that are reported as one leak, with the connections, tasks and threads that they hold."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from leakguard._cpython import names, transports
from leakguard._cpython.real import running_loop
from leakguard._cpython.tasks import current_task
from leakguard._kinds.resource.classes import RAISED, CallEnded, has_method
from leakguard._kinds.resource.registry import Registry
from leakguard._kinds.resource.resources import Client, Queried, Resource, Stream, Transport

# Each is a leak only while it holds an open connection. With the call that closes it.
_CLIENTS = {
    "aiohttp.connector.BaseConnector": "await connector.close()",
    "asyncpg.pool.Pool": "await pool.close()",
    "redis.asyncio.client.Redis": "await client.aclose()",
    "redis.asyncio.connection.ConnectionPool": "await client.aclose(), or await pool.aclose() if you made the pool",
    "redis.asyncio.connection.Connection": "await connection.disconnect()",
    "redis.asyncio.connection.UnixDomainSocketConnection": "await connection.disconnect()",
    "sqlalchemy.engine.base.Engine": "await engine.dispose()",  # only an async one is seen to hold connections
}
_FINALISERS = {  # the path to the transport that each one's `__del__` closes
    "asyncio.streams.StreamWriter": ("_transport",),
    "asyncpg.connection.Connection": ("_transport",),
    "redis.asyncio.connection.AbstractConnection": ("_writer", "_transport"),
}
_BUFFERED = 2**16  # aiohttp reads at least so much of a body unasked


def install(registry: Registry) -> None:
    def when_defined(name: str, hook: Callable[..., None], *args: object) -> None:
        registry.classes.when_defined(name, functools.partial(hook, registry, *args))

    for name, fix in _CLIENTS.items():
        when_defined(name, _watch_client, fix)
    for name, path in _FINALISERS.items():
        when_defined(name, _watch_finaliser, path)
    for package in ("httpx", "httpx2"):
        when_defined(f"{package}.AsyncClient", _watch_httpx_client)
        when_defined(f"{package}.AsyncClient", _watch_httpx_responses, "await response.aclose()")
        when_defined(f"{package}.Client", _watch_httpx_responses, "response.close()")
    when_defined("aiohttp.client.ClientSession", _watch_aiohttp_session)
    when_defined("aiohttp.client_reqrep.ClientResponse", _watch_aiohttp_responses)
    when_defined("aiohttp.client_ws.ClientWebSocketResponse", _watch_aiohttp_websocket)
    when_defined("grpc.aio._channel.Channel", _watch_grpc_channel)
    when_defined("websockets.asyncio.client.ClientConnection", _watch_websocket)


def follow(start: object, *path: str) -> Any:
    return functools.reduce(names.stored, path, start)


def _on_this_loop(resource: Resource) -> Resource:
    resource.on_loop(running_loop())
    return resource


def _watch_client(registry: Registry, fix: str, cls: type) -> None:
    registry.watch(cls, Client, lambda client: Client(client, fix))


def _watch_finaliser(registry: Registry, path: tuple[str, ...], cls: type) -> None:
    if hasattr(cls, "__del__"):
        registry.classes.on_call(cls, "__del__", lambda holder, *_: dropping(registry, follow(holder, *path)))


def dropping(registry: Registry, transport: Any) -> None:
    """A finaliser is about to close the transport, since nobody closed what held it."""
    transport = transports.beneath_tls(transport)
    if type(resource := registry.of(transport)) is Transport and transports.is_open(transport):
        registry.lose(resource)


# httpx.


def _watch_httpx_client(registry: Registry, cls: type) -> None:
    def make(client: object) -> Resource:
        # Over a mock it holds no connection. It would in production, unless it is the test's own.
        def is_used(client: object) -> bool:
            state = getattr(follow(client, "_state"), "name", None)
            return state == "OPENED" and (known := reference()) is not None and registry.is_from_product(known.origin)

        reference = weakref.ref(resource := Client(client, "await client.aclose()", is_used))
        return resource

    registry.watch(cls, Client, make)


def _watch_httpx_responses(registry: Registry, fix: str, cls: type) -> None:
    def received(client: object, response: Any) -> None:
        if response is not RAISED and names.stored(response, "is_closed") is False:
            stream = Stream(response, fix, lambda response: not response.is_closed)
            stream.client = registry.of(client)
            registry.watch_collection(type(response))
            registry.note(response, _on_this_loop(stream) if fix.startswith("await") else stream)

    def sending(client: object, args: object, kwargs: Any) -> CallEnded | None:
        return functools.partial(received, client) if kwargs.get("stream") else None

    registry.classes.on_call(cls, "send", sending)


# aiohttp.


def _watch_aiohttp_session(registry: Registry, cls: type) -> None:
    def is_open(session: object) -> bool:
        return not getattr(session, "closed", True)

    def hold_connector(session: object, result: object) -> None:
        resource, connector = registry.of(session), registry.of(follow(session, "_connector"))
        if resource is not None and connector is not None and follow(session, "_connector_owner"):
            resource.hold(connector)

    registry.classes.on_call(cls, "__init__", lambda session, *_: functools.partial(hold_connector, session))
    registry.watch(cls, Queried, lambda session: _on_this_loop(Queried(session, "await session.close()", is_open)))


def _aiohttp_stream(registry: Registry, thing: object, fix: str, is_open: Callable[[Any], bool]) -> Resource:
    stream = Stream(thing, fix, is_open)
    stream.client = next((each for each in map(registry.of, registry.receivers()) if type(each) is Queried), None)
    return _on_this_loop(stream)


def _watch_aiohttp_responses(registry: Registry, cls: type) -> None:
    def is_open(response: Any) -> bool:
        """A short body releases its connection as it arrives, so it is no fault if its session closed first."""
        if response.closed or response.connection is None:
            return False
        length = response.headers.get("Content-Length", "")
        return not (length.isdecimal() and int(length) <= _BUFFERED and response.connection.closed)

    def started(response: Any, result: object) -> None:
        if result is not RAISED and follow(response, "_closed") is False and response.status != 101:
            fix = "response.release(), or make the request in an async with"
            registry.note(response, _aiohttp_stream(registry, response, fix, is_open))

    registry.classes.on_call(cls, "start", lambda response, *_: functools.partial(started, response))
    registry.watch_collection(cls)


def _watch_aiohttp_websocket(registry: Registry, cls: type) -> None:
    def is_open(websocket: object) -> bool:
        return follow(websocket, "_closed") is False and not follow(websocket, "_closing")

    registry.watch(cls, Stream, lambda each: _aiohttp_stream(registry, each, "await websocket.close()", is_open))


# Others.


def _watch_grpc_channel(registry: Registry, cls: type) -> None:
    """Its networking happens outside the loop, so it has no transport."""

    def is_open(channel: object) -> bool:
        compiled = follow(channel, "_channel")
        return type(compiled).__name__ == "AioChannel" and not compiled.closed()

    registry.watch(cls, Queried, lambda channel: _on_this_loop(Queried(channel, "await channel.close()", is_open)))


def _watch_websocket(registry: Registry, cls: type) -> None:
    """If the server closes first, the transport is gone. The client is still a leak unless its user saw that."""
    seen: weakref.WeakSet[object] = weakref.WeakSet()

    def is_abandoned(connection: object) -> bool:
        protocol = follow(connection, "protocol")
        return bool(follow(protocol, "close_rcvd_then_sent")) and protocol not in seen

    def watch_protocol(protocol: type) -> None:
        original = vars(protocol)["close_exc"]

        def close_exc(protocol: object) -> object:
            """`recv` and `send` raise it, in the user's task. The library's own use of it is in a callback."""
            with registry.session.contain:
                if (loop := running_loop()) is not None and current_task(loop) is not None:
                    seen.add(protocol)
            return original.fget(protocol)

        registry.session.patches.put(protocol, "close_exc", property(close_exc, doc=original.__doc__))

    registry.classes.when_defined("websockets.protocol.Protocol", watch_protocol)
    registry.watch(cls, Client, lambda each: _on_this_loop(Client(each, "await websocket.close()", is_abandoned)))
    for closer in ("close", "wait_closed"):
        registry.classes.on_call(cls, closer, registry.closing)
    if has_method(cls, "start_keepalive"):
        registry.classes.on_call(cls, "start_keepalive", registry.starting_parts)
