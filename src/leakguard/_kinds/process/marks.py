"""Marks a child so that its descendants can be found after their parents have exited.

The mark is the soft limit on file locks. Linux passes it on through `fork` and `exec`, shows it to the same user, and
has not enforced it since 2.4.25. So it changes nothing for the child, unlike a variable in its environment.
"""

import contextlib
import sys
from typing import Any

from leakguard._cpython import system
from leakguard._cpython.real import Real

_LOCKS = 10  # RLIMIT_LOCKS, which the resource module does not name
_PER_PROCESS = 1 << 36

if sys.platform == "linux":
    from resource import getrlimit, prlimit, setrlimit
else:
    getrlimit = prlimit = setrlimit = None


class Marks:
    def __init__(self) -> None:
        self._usual = getrlimit(_LOCKS) if sys.platform == "linux" else None
        self.is_refused = False  # by a hard limit, or by a sandbox such as gVisor
        # With the time in it, the orphans of an earlier process that had our pid are not taken for ours.
        self._base = Real.getpid() * _PER_PROCESS
        self._salt = int(Real.clock() * 1000)

    def make(self, serial: int) -> int:
        return self._base + (self._salt * 1_000_003 + serial) % _PER_PROCESS

    def wear(self, mark: int | None, fork_server: int | None) -> bool:
        """The children that start from now on inherit `mark`, whoever forks them. False if they cannot."""
        if self._usual is None or self.is_refused:
            return False
        limits = self._usual if mark is None else (mark, self._usual[1])
        try:
            setrlimit(_LOCKS, limits)
        except (ValueError, OSError):
            self.is_refused = True
            return False
        if fork_server is not None:
            with contextlib.suppress(OSError):  # it has ended
                prlimit(fork_server, _LOCKS, limits)
        return True

    def bearers(self) -> dict[int, int] | None:
        """The mark of each other process that has one of ours, by its pid. None if they cannot be listed now."""
        if (pids := system.ask(_pids)) is None:
            return None
        found = {}
        for pid in pids:
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                if 0 <= (mark := prlimit(pid, _LOCKS)[0]) - self._base < _PER_PROCESS and pid != Real.getpid():
                    found[pid] = mark
        return found


def _pids() -> list[int]:
    import psutil

    return psutil.pids()


def facts_of(pid: int) -> tuple[Any, int, list[str]] | None:
    """psutil's handle on a running process, its parent's pid and its command."""

    def ask() -> tuple[Any, int, list[str]] | None:
        import psutil

        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                return process, process.ppid(), process.cmdline() or [process.name()]
        return None

    return system.ask(ask)
