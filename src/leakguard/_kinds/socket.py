"""Sockets that were left open."""

import contextlib
import socket
from collections.abc import Hashable
from typing import Any

from leakguard._core.kind import Details, Kind, Living
from leakguard._core.ledger import Origin, Owners
from leakguard._core.session import Session
from leakguard._cpython import loops, names
from leakguard._cpython.real import Real, getframe
from leakguard._kinds._census import Census, Listed

_TARGET = names.Target("socket.socket", True)
_Socket = socket.socket


def kinds(session: Session) -> list[Kind]:
    return [Sockets(session)]


class Sockets(Living[Origin]):
    name = "socket"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._census = Census(self.table, self._outside_python)

    def install(self) -> None:
        self.session.patches.after(_Socket, "__init__", self._opened)

    def _opened(self, result: None, args: tuple[Any, ...], kwargs: object) -> None:
        origin = self.session.origins.trace(Origin, args[0])
        if loops.makes_waker(getframe(2)):
            origin.owners = None
        self.table.add(id(args[0]), origin)

    def _outside_python(self) -> set[Hashable]:
        """The descriptors and addresses of the sockets that uvloop and extension modules open, which have no object."""
        import psutil

        ours = {_Socket.fileno(each) for origin in self.since(0) if isinstance(each := origin(), _Socket)}
        process = psutil.Process(Real.getpid())
        listed = process.net_connections() if hasattr(process, "net_connections") else process.connections()
        return {(each.fd, ":".join(map(str, each.laddr))) for each in listed if each.fd not in ours}

    def switching(self, owners: Owners) -> None:
        self._census.update(owners)

    def is_live(self, origin: Origin, thing: Any) -> bool:
        return self._census.has(thing) if type(thing) is Listed else _Socket.fileno(thing) != -1

    def target(self, origin: Origin, thing: Any) -> names.Target:
        return _TARGET

    def describe(self, origin: Origin, thing: Any) -> Details:
        if type(thing) is Listed:
            return Details(_TARGET, thing.key[1])
        with contextlib.suppress(OSError):
            address = _Socket.getsockname(thing)
            return Details(_TARGET, ":".join(map(str, address[:2])) if type(address) is tuple else str(address) or None)
        return Details(_TARGET)
