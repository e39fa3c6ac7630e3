"""The Unix socket through which `leakguard ps` and the metrics read a monitored process.

On Linux the socket has an abstract name, so it vanishes with the process however that ends, and the kernel says who
is at the other end. The name follows from the pid, since nobody but root may list the sockets of a process that has
dropped its privileges. Elsewhere it is a file in a folder that only the user can enter.
"""

import contextlib
import errno
import functools
import os
import re
import socket
import struct
import sys
import tempfile
from collections.abc import Callable

import psutil

from leakguard._cpython.own_threads import OwnThread
from leakguard._cpython.real import Real
from leakguard._monitor import service, usage
from leakguard._monitor.server import BackgroundServer

IS_SUPPORTED = hasattr(socket, "AF_UNIX")
FRESH, LATEST = b"f", b"l"  # a client asks for counts as of now, with histories, or for the latest sample
_ABSTRACT = sys.platform == "linux"
_SLOTS = range(8)  # one for each monitor in the process
_REFUSAL = b"refused\n"
_REQUEST_WITHIN = 0.05  # seconds. A client that is slower gets the fresh answer, which has all that the other has.
_LONGEST_ANSWER = 256 * 2**20


class Endpoint(BackgroundServer):
    address_family = getattr(socket, "AF_UNIX", socket.AF_INET)

    def __init__(self, answer: Callable[[bytes, OwnThread], bytes], fault: Callable[[Exception], None]) -> None:
        """`answer` is given the request. It returns one line."""
        self._answer = answer
        self._folder = None if _ABSTRACT else tempfile.mkdtemp()
        super().__init__(None, fault)

    def server_bind(self) -> None:
        if self._folder is not None:
            self.socket.bind(os.path.join(self._folder, f"leakguard-{os.getpid()}"))
            return
        *others, last = _abstract_names(os.getpid())
        for name in others:
            with contextlib.suppress(OSError):
                self.socket.bind(name)
                return
        self.socket.bind(last)

    def reply(self, client: socket.socket) -> bytes:
        if _ABSTRACT:  # elsewhere the folder keeps others out
            pid, user = _peer(client)
            # The workers of a service may read its main process, though that is still root.
            if user not in (0, os.geteuid()) and pid not in service.members():
                return _REFUSAL
        client.settimeout(_REQUEST_WITHIN)
        try:
            request = self.thread.wait(functools.partial(client.recv, 1))
        except TimeoutError:
            request = FRESH
        return self._answer(request, self.thread) if request else b""

    def close(self, *, inherited: bool = False) -> None:
        super().close(inherited=inherited)
        if self._folder is not None and not inherited:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._folder, f"leakguard-{os.getpid()}"))
                os.rmdir(self._folder)


def addresses(pid: int) -> list[str]:
    """Where the process's monitors may be listening."""
    if _ABSTRACT:
        return _abstract_names(pid)
    paths = {each.laddr for each in usage.connections_of(psutil.Process(pid), "unix")}
    return sorted(path for path in paths if re.fullmatch(rf".*/leakguard-{pid}", path or ""))


def read(pid: int, request: bytes, timeout: float) -> list[bytes]:
    """The answer of each monitor in the process."""
    answers = (_read(address, pid, request, timeout) for address in addresses(pid))
    return [answer for answer in answers if answer is not None]


def _read(address: str, pid: int, request: bytes, timeout: float) -> bytes | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        deadline = Real.clock() + timeout
        while (error := connection.connect_ex(address)) == errno.EAGAIN and Real.clock() < deadline:
            Real.sleep(0.01)  # its queue is full
        if error in (errno.ECONNREFUSED, errno.ENOENT):
            return None
        if error:
            raise TimeoutError if error == errno.EAGAIN else OSError(error, os.strerror(error))
        if _ABSTRACT and _peer(connection)[0] not in (pid, os.getpid()):  # gVisor gives the asker's own pid
            return None  # anyone may take an abstract name
        with contextlib.suppress(BrokenPipeError):  # it has answered already
            connection.send(request, getattr(socket, "MSG_NOSIGNAL", 0))
        with connection.makefile("rb") as stream:
            answer = stream.readline(_LONGEST_ANSWER)
    if answer == _REFUSAL:
        raise PermissionError
    return answer


def _abstract_names(pid: int) -> list[str]:
    """Containers may share these names while each has its own pids."""
    try:
        namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        namespace = 0
    return [f"\0leakguard-{pid}-{namespace}-{slot}" for slot in _SLOTS]


def _peer(connection: socket.socket) -> tuple[int, int]:
    """The pid and the user at the other end."""
    layout = struct.Struct("iII")
    pid, user, _ = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return pid, user
