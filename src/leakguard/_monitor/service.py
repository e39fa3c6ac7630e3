"""Which processes make up this service: a main process and its workers, but no program that one of them runs."""

import contextlib
import os

import psutil

from leakguard._monitor import hooks


def members() -> list[int]:
    """Their pids, in order. Every member gets the same answer."""
    main = psutil.Process()
    while _is_worker(main) and (parent := main.parent()) is not None:
        main = parent
    found = [main.pid]
    with contextlib.suppress(psutil.Error):
        for process in main.children(recursive=True):  # each comes after its parent
            with contextlib.suppress(psutil.Error):
                found += [process.pid] if process.ppid() in found and _is_worker(process) else []
    return sorted(found)


def _is_worker(process: psutil.Process) -> bool:
    """Whether its parent forked it, or had `multiprocessing` spawn it."""
    try:
        # A daemon has a session of its own, and its parent is then no part of it.
        if (parent := process.parent()) is None or _session(parent.pid) != _session(process.pid):
            return False
        command = process.cmdline()
        is_spawned = any(word.startswith("from multiprocessing.") for word in command)
        return is_spawned or hooks.is_plain_fork(process.pid) or command == parent.cmdline()
    except (psutil.Error, OSError):
        return False


def _session(pid: int) -> int:
    return os.getsid(pid) if hasattr(os, "getsid") else 0
