"""What we know of particular clients. Any other is still seen, as the transports that it leaves open."""

import functools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.places import module_of

SESSION = "aiohttp.client.ClientSession"
POOLS = (  # each keeps connections for later calls, and is a leak only while one of them is open
    "aiohttp.connector.BaseConnector",
    "asyncpg.pool.Pool",
    "httpx._client.AsyncClient",
    "redis.asyncio.client.Redis",
    "redis.asyncio.connection.ConnectionPool",
    "redis.asyncio.connection.Connection",
    "redis.asyncio.connection.UnixDomainSocketConnection",
    "sqlalchemy.engine.base.Engine",
)
FINALISERS = {  # the path to the transport that each one's `__del__` closes
    "asyncio.streams.StreamWriter": ("_transport",),
    "asyncpg.connection.Connection": ("_transport",),
    "redis.asyncio.connection.AbstractConnection": ("_writer", "_transport"),
}
_HOUSEKEEPERS = ("aiohttp.", "asyncpg.", "redis.", "uvicorn.protocols.", "websockets.")


def is_housekeeping(frame: FrameType) -> bool:
    """Whether a timer that is set here is a client's own, such as a sweep of idle connections."""
    return module_of(frame).startswith(_HOUSEKEEPERS)


def follow(path: tuple[str, ...], start: object) -> Any:
    return functools.reduce(names.stored, path, start)


def is_session_open(session: Any) -> bool:
    return not session.closed


def own_connector(session: object) -> object:
    """The connector that closes with an aiohttp session."""
    return names.stored(session, "_connector") if names.stored(session, "_connector_owner") else None


def keepalive_task(protocol: object) -> object:
    """The task that a connection of websockets runs for as long as it is open."""
    is_theirs = any(names.class_name(cls).startswith("websockets.") for cls in type(protocol).__mro__)
    return names.stored(protocol, "keepalive_task") if is_theirs else None


def receivers(frames: Iterator[FrameType], is_wanted: Callable[[str], bool]) -> Iterator[object]:
    """`self` in each frame whose class has a wanted qualname. To read a frame's variables keeps them alive longer."""
    for frame in frames:
        code = frame.f_code
        cls = code.co_qualname.rpartition(".")[0]
        if cls == "ASGITransport":  # httpx is calling the app in this process, and what that opens is not the client's
            return
        if code.co_name == "greenlet_spawn":  # SQLAlchemy's own frames are suspended in a greenlet
            yield from receivers(_outwards(getattr(frame.f_locals.get("context"), "gr_frame", None)), is_wanted)
        elif code.co_argcount and is_wanted(cls):
            yield frame.f_locals.get(code.co_varnames[0])


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
