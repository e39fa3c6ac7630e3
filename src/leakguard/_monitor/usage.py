"""What the system says of this process: its memory, descriptors and inbound connections."""

import collections
import contextlib
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import psutil

from leakguard._cpython.system import ask

T = TypeVar("T")


def memory_and_descriptors() -> tuple[int, int] | None:
    def read(process: Any) -> tuple[int, int]:
        return process.memory_info().rss, process.num_handles() if psutil.WINDOWS else process.num_fds()

    return _about_us(read)


def connections_of(process: Any, kind: str) -> list[Any]:
    found: list[Any] = (getattr(process, "net_connections", None) or process.connections)(kind)  # renamed in psutil 6
    return found


class Inbound:
    """The connections that clients have open to this process, by the sample that first saw each."""

    def __init__(self) -> None:
        self._cohort: dict[object, int] = {}
        self.all: collections.Counter[int] = collections.Counter()
        self.from_outside: collections.Counter[int] = collections.Counter()  # less those from this very process

    def update(self, number: int) -> None:
        if (sockets := _about_us(lambda process: connections_of(process, "all"))) is None:
            return
        streams = [each for each in sockets if each.type == socket.SOCK_STREAM and each.laddr]
        ports = {each.laddr.port for each in streams if each.status == psutil.CONN_LISTEN}
        own_ends = {each.laddr for each in streams}
        earlier, self._cohort = self._cohort, {}
        self.all, self.from_outside = collections.Counter(), collections.Counter()
        for each in streams:
            if isinstance(each.laddr, str):  # of Unix sockets, only a server's ends have a name
                is_inbound = not each.laddr.startswith("@leakguard-")
            else:  # one that the client has closed is in another state
                is_inbound = each.status == psutil.CONN_ESTABLISHED and each.laddr.port in ports
            if is_inbound:
                key = each.fd, each.laddr, each.raddr
                cohort = self._cohort[key] = earlier.get(key, number)
                self.all[cohort] += 1
                self.from_outside[cohort] += each.raddr not in own_ends


def _about_us(read: Callable[[Any], T]) -> T | None:
    """None if the system will not say, as when the process has run out of descriptors."""
    with contextlib.suppress(psutil.Error, OSError):
        return ask(lambda: read(psutil.Process()))
    return None
