"""Where child processes can be seen to start, and what the system and `multiprocessing` know of them."""

import contextlib
import multiprocessing.process
import os
import re
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from leakguard._cpython import names, system, tracers
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.real import Real

BaseProcess = multiprocessing.process.BaseProcess
_Popen = subprocess.Popen
_ANY_PYTHON = re.compile(r"^python[\d.]*t?$")
_EXE = re.compile(r"\.exe$", re.IGNORECASE)
_WORD = re.compile(r'"([^"]*)"(?!\S)|(\S+)')


def hook_popen(patches: Patches, launch: Callable[[Function, object, bool], None]) -> None:
    """`launch(start, command, shell)` must call `start()`, which returns the pid."""

    def make(original: Function) -> Function:
        def execute_child(popen: Any, command: object, *args: object, **kwargs: object) -> None:
            __tracebackhide__ = True

            def start() -> object:
                __tracebackhide__ = True
                original(popen, command, *args, **kwargs)
                return popen.pid

            launch(start, command, len(args) > 8 and bool(args[8]))

        return execute_child

    patches.wrap(_Popen, "_execute_child", make)


def program(command: object, *, shell: bool = False, windows: bool = sys.platform == "win32") -> names.Target:
    """The program's name, the same on every system: without its folder, `.exe` or a Python's version."""
    first = command[0] if isinstance(command, list | tuple) and command else command
    text = os.fsdecode(first) if isinstance(first, str | bytes | os.PathLike) else "<unknown>"
    if shell or (windows and type(command) is str):  # a whole command line
        words = (quoted or word for quoted, word in _WORD.findall(text))
        text = next((word for word in words if "=" not in word and word != "exec"), "sh").strip("'")
    name = (text.replace("\\", "/") if windows else text).rpartition("/")[2]
    return names.Target(_ANY_PYTHON.sub("python", _EXE.sub("", name)), True)


def is_cached_worker(command: object) -> bool:
    """Whether it starts one of anyio's, which anyio kills with its loop."""
    return type(command) is list and command[-2:] == ["-m", "anyio.to_process"]


def is_helper(command: list[str]) -> bool:
    """Whether it is multiprocessing's resource tracker, which ends once its last client has."""
    return any(word.startswith("from multiprocessing.resource_tracker import") for word in command)


class _Targets(weakref.WeakKeyDictionary[Any, names.Target]):
    """`start` deletes a process's target. For as long as this exists, it is noted here first."""

    latest: "weakref.ref[_Targets] | None" = None


def remember_targets() -> object:
    """While the result is kept, `target_of_started` can name processes that start with no watch open."""
    if (targets := _Targets.latest and _Targets.latest()) is None:
        targets, patches = _Targets(), Patches(lambda _: None, lambda _: None)
        known = _Targets.latest = weakref.ref(targets)
        patches.before(BaseProcess, "start", lambda process: known().setdefault(process, target_of(process)))  # type: ignore[union-attr]
        weakref.finalize(targets, patches.undo)
    return targets


def target_of(process: object) -> names.Target:
    return tracers.target_of_runnable(process, BaseProcess, tracers.installed())._replace(bound_to=None)


def target_of_started(process: object) -> names.Target:
    """For one whose start no watch saw."""
    targets = _Targets.latest and _Targets.latest()
    return (targets and targets.get(process)) or target_of(process)


def facts_of(process: Any) -> tuple[object, str, bool]:
    """The pid, name and daemon flag of a started `multiprocessing` process, without running a subclass's code."""
    return process._popen.pid, process._name, bool(process._config.get("daemon"))


def started_by_multiprocessing() -> list[Any]:
    return list(vars(multiprocessing.process)["_children"])


def _helpers() -> Iterator[object]:
    """The pids of the children that multiprocessing keeps until exit."""
    for module, attribute in [("resource_tracker", "_pid"), ("forkserver", "_forkserver_pid")]:
        yield names.stored(names.stored(sys.modules.get(f"multiprocessing.{module}"), f"_{module}"), attribute)


def fork_server() -> int | None:
    """The pid of multiprocessing's fork server, if that is a running child of ours."""
    pid = [*_helpers()][-1]
    return pid if type(pid) is int and is_child_running(pid) else None


def is_child_running(pid: int) -> bool | None:
    """None if it is no child of ours, or the system cannot say. It never reaps: the status is the user's to collect."""
    with contextlib.suppress(ChildProcessError, AttributeError):
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    return None


def has_children() -> bool:
    """In doubt, yes."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError) as error:
        return type(error) is AttributeError
    return True


def is_alive(handle: Any) -> bool:
    import psutil

    def ask() -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            return bool(handle.is_running() and handle.status() != psutil.STATUS_ZOMBIE)
        return False

    return system.ask(ask) is not False


def descendant(pid: int) -> Any:
    """psutil's handle on `pid`, if that is a running descendant of ours."""
    return system.ask(lambda: _find_descendant(pid))


def _find_descendant(pid: int) -> Any:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            # Not `parents`, which goes on past us to processes that we may not be allowed to read.
            while pid and (pid := psutil.Process(pid).ppid()) != Real.getpid():
                pass
            return process if pid else None
    return None


def children() -> list[tuple[int, list[str], bool]] | None:
    """The pid and command of each running child, and whether it is a fork of us. None if we cannot list them now.

    It raises OSError if the process table cannot be read at all.
    """
    return system.ask(_list_children) if has_children() else []  # the usual case spares importing psutil


def _list_children() -> list[tuple[int, list[str], bool]]:
    import psutil

    try:
        ours = psutil.Process(Real.getpid())
        our_command, skipped, found = ours.cmdline(), set(_helpers()), []
        try:
            pids = [child.pid for child in ours.children()]
        except (psutil.Error, OSError):  # it reads every process, and `hidepid` refuses other users'
            pids = psutil.pids()
    except psutil.Error as error:
        raise OSError(str(error)) from None
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid not in skipped and process.ppid() == ours.pid and process.status() != psutil.STATUS_ZOMBIE:
                command = process.cmdline()
                found.append((pid, command or [process.name()], command == our_command))
    return found
