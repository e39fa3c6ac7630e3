"""A `socketserver` that the monitored program does not notice."""

import contextlib
import functools
import os
import select
import socket
import socketserver
import sys
from collections.abc import Callable
from typing import Any

from leakguard._cpython.own_threads import OwnThread

_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_SEND_WITHIN = 1.0  # seconds for each part of a reply
_BETWEEN_CLIENTS = 0.005  # seconds, so that a flood of them takes no time from the service


class BackgroundServer(socketserver.TCPServer):
    """Answers one client at a time on a thread of ours. A subclass gives the `reply`."""

    request_queue_size = 64
    timeout = 0

    def __init__(self, address: Any, fault: Callable[[Exception], None]) -> None:
        super().__init__(address, socketserver.BaseRequestHandler)
        self._fault = fault
        self._woken, self._waker = socket.socketpair()
        self._inodes = {each: _inode(each) for each in (self.socket, self._woken, self._waker)}
        for each in self._inodes:
            each.setblocking(False)
        self.thread = OwnThread(self._serve, fault, self._wake)

    def reply(self, client: socket.socket) -> bytes:
        raise NotImplementedError

    def close(self, *, inherited: bool = False) -> None:
        """`inherited` is for a forked child, which has the sockets but not the thread."""
        if not inherited:
            self.thread.stop()
        for each, inode in self._inodes.items():
            if _inode(each) == inode:
                each.close()
            else:
                each.detach()

    def finish_request(self, request: Any, client_address: object) -> None:
        with contextlib.suppress(OSError):  # the client has left or stalled
            unsent = memoryview(self.reply(request))
            request.settimeout(_SEND_WITHIN)
            while unsent:
                unsent = unsent[self.thread.wait(functools.partial(request.send, unsent, _NO_SIGPIPE)) :]

    def handle_error(self, request: object, client_address: object) -> None:
        if isinstance(error := sys.exception(), Exception):
            self._fault(error)

    def _serve(self, thread: OwnThread) -> None:
        """Unlike `serve_forever`, it stops at once, as it must before each fork."""
        wait = _waiter([self.socket, self._woken])
        while thread.sleep(_BETWEEN_CLIENTS) and self._is_intact():
            thread.wait(wait)
            if self._is_intact():
                with contextlib.suppress(BlockingIOError):
                    self._woken.recv(4096)
                if not thread.stopping:
                    self.handle_request()

    def _wake(self) -> None:
        if self._is_intact():
            self._waker.send(b"x", _NO_SIGPIPE)

    def _is_intact(self) -> bool:
        """A program that makes itself a daemon closes every descriptor, and may then reuse the numbers."""
        return all(_inode(each) == inode for each, inode in self._inodes.items())


def _waiter(sockets: list[socket.socket]) -> Callable[[], object]:
    """A compiled call that returns once one of them is readable. `select` fails on high descriptors."""
    if not hasattr(select, "poll"):
        return functools.partial(select.select, sockets, [], [])
    poll = select.poll()
    for each in sockets:
        poll.register(each, select.POLLIN)
    return poll.poll


def _inode(each: socket.socket) -> int | None:
    try:
        return os.fstat(each.fileno()).st_ino
    except OSError:
        return None
