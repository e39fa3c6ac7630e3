"""Sockets that were left open."""

import contextlib
import socket
import sys
from collections.abc import Hashable
from typing import Any

from leakguard._observe import names
from leakguard._observe.kinds.base import Kind, Sighting, Token
from leakguard._observe.kinds.census import Census
from leakguard._observe.ledger import Origin, Table, Tag
from leakguard._observe.lineage import Lineage
from leakguard._observe.loops import Loops
from leakguard._observe.originals import Real
from leakguard._observe.patches import Patches
from leakguard._observe.places import module_of

TARGET = names.Target("socket.socket", True)
_Socket = socket.socket
# Who makes a socket pair to wake a loop, and closes it with that loop.
_WAKERS = ("asyncio.selector_events", "asyncio.proactor_events", "trio._core._wakeup_socketpair")


def _connections() -> set[tuple[int, str]]:
    """The descriptors and addresses of this process's internet sockets."""
    import psutil

    process = psutil.Process(Real.getpid())
    listed = process.net_connections() if hasattr(process, "net_connections") else process.connections()
    return {(each.fd, ":".join(map(str, each.laddr))) for each in listed}


class Sockets(Kind):
    name = "socket"

    def __init__(self, patches: Patches, lineage: Lineage, loops: Loops) -> None:
        self.table = Table()
        self._lineage = lineage
        self._census = Census(self.table, self._outside_python)
        patches.after(_Socket, "__init__", self._opened)

    def census(self, tag: Tag) -> None:
        self._census.update(tag)

    def is_live(self, origin: Origin, thing: Any) -> bool:
        return self._census.has(thing) if type(thing) is Token else _Socket.fileno(thing) != -1

    def target(self, origin: Origin, thing: Any) -> names.Target:
        return TARGET

    def describe(self, origin: Origin, thing: Any) -> Sighting:
        if type(thing) is Token:
            return Sighting(TARGET, thing.key[1])
        with contextlib.suppress(OSError):
            address = _Socket.getsockname(thing)
            return Sighting(TARGET, ":".join(map(str, address[:2])) if type(address) is tuple else str(address) or None)
        return Sighting(TARGET)

    def _outside_python(self) -> set[Hashable]:
        """uvloop and extension modules open sockets that have no Python object."""
        ours = {_Socket.fileno(each) for origin in self.table.since(0) if isinstance(each := origin(), _Socket)}
        return {connection for connection in _connections() if connection[0] not in ours}

    def _opened(self, result: None, args: tuple[Any, ...], kwargs: object) -> None:
        origin = self._lineage.trace(args[0])
        caller = sys._getframe(2)
        if "socketpair" in caller.f_code.co_name and (maker := caller.f_back) and module_of(maker) in _WAKERS:
            origin.tag = None
        self.table.add(id(args[0]), origin)
