"""The Unix socket through which `leakguard ps` reads a monitored process.

The server never reads. It writes one document to whoever connects, and hangs up. On Linux the socket has an abstract
name, so it vanishes with the process however that ends, and the kernel says which user is at the other end. Elsewhere
it is a file in a folder that only the user can enter.
"""

import contextlib
import errno
import os
import re
import selectors
import socket
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from leakguard._cpython.real import Real

IS_SUPPORTED = hasattr(socket, "AF_UNIX")
_ABSTRACT = sys.platform == "linux"
_MOST_CLIENTS, _PATIENCE = 8, 10.0
_BETWEEN_CLIENTS = 0.01  # seconds, so that a flood of them takes no time from the service
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class _Client(NamedTuple):
    unsent: memoryview
    deadline: float


class Endpoint:
    def __init__(self, answer: Callable[[], bytes]) -> None:
        self._answer, self._clients = answer, dict[socket.socket, _Client]()
        name = f"leakguard-{os.getpid()}-{os.urandom(4).hex()}"
        self._folder = None if _ABSTRACT else tempfile.mkdtemp()
        self._address = f"\0{name}" if self._folder is None else os.path.join(self._folder, name)
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(self._address)
            self._listener.listen(_MOST_CLIENTS)
            self._listener.setblocking(False)
            self._stopped, self._stopping = socket.socketpair()
        except OSError:
            self._listener.close()
            raise
        self._own = {each: _identity(each) for each in (self._listener, self._stopped, self._stopping)}

    def serve(self) -> None:
        """Until `stop`, or until the program closes these sockets, as one that makes itself a daemon does."""
        while self._is_intact():
            with selectors.PollSelector() as selector:
                selector.register(self._listener, selectors.EVENT_READ)
                selector.register(self._stopped, selectors.EVENT_READ)
                for client in self._clients:
                    selector.register(client, selectors.EVENT_WRITE)
                ready = [key.fileobj for key, _ in selector.select(_PATIENCE if self._clients else None)]
            if self._stopped in ready or not self._is_intact():
                return
            if self._listener in ready:
                self._accept()
            for client in list(self._clients):
                self._send(client)
            Real.sleep(_BETWEEN_CLIENTS if self._listener in ready else 0)

    def stop(self) -> None:
        if self._is_intact():
            self._stopping.send(b"x", _NO_SIGPIPE)

    def close(self, *, inherited: bool = False) -> None:
        """After `serve` has returned, or in a forked child."""
        for client in list(self._clients):
            self._drop(client)
        for each, identity in self._own.items():
            if _identity(each) == identity:
                each.close()
            else:  # its number is someone else's now
                each.detach()
        if self._folder is not None and not inherited:
            with contextlib.suppress(OSError):
                os.unlink(self._address)
                os.rmdir(self._folder)

    def _is_intact(self) -> bool:
        return all(_identity(each) == identity for each, identity in self._own.items())

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except OSError:  # it has left, or the process has no descriptor to spare
            return
        self._clients[client] = _Client(memoryview(b""), 0)
        client.setblocking(False)
        if _is_same_user(client):
            self._clients[client] = _Client(memoryview(self._answer()), Real.clock() + _PATIENCE)
        if len(self._clients) > _MOST_CLIENTS:
            self._drop(next(iter(self._clients)))

    def _send(self, client: socket.socket) -> None:
        unsent, deadline = self._clients[client]
        try:
            unsent = unsent[client.send(unsent, _NO_SIGPIPE) :]
        except BlockingIOError:
            pass
        except OSError:
            deadline = 0
        self._clients[client] = _Client(unsent, deadline)
        if not unsent or Real.clock() > deadline:
            self._drop(client)

    def _drop(self, client: socket.socket) -> None:
        del self._clients[client]
        client.close()


def _identity(each: socket.socket) -> int | None:
    try:
        return os.fstat(each.fileno()).st_ino
    except OSError:
        return None


def _is_same_user(connection: socket.socket) -> bool:
    if not _ABSTRACT:
        return True  # the folder has seen to it
    layout = struct.Struct("iII")
    _, user, _ = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return bool(user == os.geteuid())


def addresses(process: Any) -> list[str]:
    """The endpoints of a `psutil.Process`, among the sockets that it has open."""
    connections = getattr(process, "net_connections", None) or process.connections  # renamed in psutil 6
    name = re.compile(rf"(@|.*/)leakguard-{process.pid}-[0-9a-f]{{8}}")
    found = {each.laddr for each in connections("unix") if name.fullmatch(each.laddr or "")}
    return sorted(re.sub("^@", "\0", address) for address in found)


def read(address: str, timeout: float) -> bytes:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        deadline = Real.clock() + timeout
        while (error := connection.connect_ex(address)) == errno.EAGAIN and Real.clock() < deadline:
            Real.sleep(_BETWEEN_CLIENTS)  # its queue is full
        if error:
            raise TimeoutError if error == errno.EAGAIN else OSError(error, os.strerror(error))
        if not _is_same_user(connection):
            raise PermissionError
        parts: Iterator[bytes] = iter(lambda: connection.recv(1 << 16), b"")
        return b"".join(parts)
