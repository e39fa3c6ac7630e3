"""Child processes, however they were started."""

import contextlib
import multiprocessing.process
import os
import re
import subprocess
import sys
import weakref
from _thread import get_ident
from os.path import basename  # bound now, since tests mock it
from typing import Any

from leakguard._observe import names, stacks, system
from leakguard._observe.kinds.base import Kind, Sighting
from leakguard._observe.kinds.pools import Pool, Pools
from leakguard._observe.ledger import Origin, Table, Tag
from leakguard._observe.lineage import Lineage
from leakguard._observe.originals import Real
from leakguard._observe.patches import Function, Patches

_BaseProcess = multiprocessing.process.BaseProcess
_Popen = subprocess.Popen
_ANY_PYTHON = re.compile(r"^python[\d.]*t?(\.exe)?$")


class Child:
    """A child process. Its origin's `detail` keeps this alive until the process has ended."""

    def __init__(self, pid: int, target: names.Target) -> None:
        self.pid, self.target = pid, target
        self.name: str | None = target.function
        self.daemon: bool | None = None
        self.pool: Pool | None = None
        self.process: weakref.ref[Any] | None = None  # multiprocessing's object for it
        self.forked = False  # it is a copy of us, so it holds our output open
        self.job_reported = False


def descendant(pid: int) -> Any:
    """psutil's handle on `pid`, if that is a running descendant of ours."""
    return system.ask(lambda: _find_descendant(pid))


def _find_descendant(pid: int) -> Any:
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE and Real.getpid() in (each.pid for each in process.parents()):
            return process
    return None


def is_running(child: Child) -> bool:
    """Never reaps: the exit status is the user's to collect."""
    if hasattr(os, "waitid"):
        try:
            return os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        except ChildProcessError:
            if child.process is None:  # multiprocessing's may be the fork server's children
                return False
    return descendant(child.pid) is not None


def children() -> list[Child] | None:
    """Our running children, except the helpers that multiprocessing keeps until exit. None if we cannot look now."""
    if hasattr(os, "waitid"):
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return []  # the usual case, and it spares importing psutil
    return system.ask(_list_children)


def _list_children() -> list[Child]:
    import psutil

    helpers = (
        names.stored(names.stored(sys.modules.get(f"multiprocessing.{module}"), instance), attribute)
        for module, instance, attribute in [
            ("resource_tracker", "_resource_tracker", "_pid"),
            ("forkserver", "_forkserver", "_forkserver_pid"),
        ]
    )
    found, ours, skipped = [], psutil.Process(Real.getpid()), set(helpers)
    for process in ours.children():
        with contextlib.suppress(psutil.Error):
            if process.pid not in skipped and process.status() != psutil.STATUS_ZOMBIE:
                command = process.cmdline()
                found.append(Child(process.pid, program(command or [process.name()])))
                found[-1].forked = command == ours.cmdline()
    return found


def program(command: object, *, shell: bool = False) -> names.Target:
    """The program's name, without its folder, and without a Python's version."""
    first = command[0] if isinstance(command, list | tuple) and command else command
    text = os.fsdecode(first) if isinstance(first, str | bytes | os.PathLike) else "<unknown>"
    if shell:
        text = next((word for word in text.split() if "=" not in word and word != "exec"), "sh").strip("\"'")
    return names.Target(_ANY_PYTHON.sub("python", basename(text)), True)


def describe(child: Child) -> Sighting:
    process = child.process() if child.process else None
    fix = None
    if child.pool is not None:
        fix = "concurrent.futures.ProcessPoolExecutor.shutdown"
    elif process is not None and names.stored(type(process), "run") is not names.stored(_BaseProcess, "run"):
        fix = stacks.stop_method_of(type(process))
    if fix is not None and fix.endswith(".close") and names.stored(process, "close") is _BaseProcess.close:
        fix = None  # multiprocessing's own `close` stops nothing
    return Sighting(child.target, child.name, likely_fix=fix, daemon=child.daemon, pid=child.pid)


class Processes(Kind):
    name = "process"
    foreseeable = False

    def __init__(self, patches: Patches, lineage: Lineage, pools: Pools) -> None:
        self.table = Table()
        self._patches, self._lineage, self._pools = patches, lineage, pools
        self._launching: set[int] = set()  # threads inside a launcher that will tell us the pid itself
        self.unplaced: Origin | None = None  # of a fork whose child we could not look for
        patches.wrap(_Popen, "_execute_child", self._watch_popen)
        patches.wrap(_BaseProcess, "start", self._watch_multiprocessing)
        for name in ("posix_spawn", "posix_spawnp"):
            if hasattr(os, name):
                patches.after(os, name, self._spawned)

    def is_live(self, origin: Origin, thing: Any) -> bool:
        if is_running(thing):
            return True
        origin.detail = None
        return False

    def target(self, origin: Origin, thing: Any) -> names.Target:
        target: names.Target = thing.target
        return target

    def describe(self, origin: Origin, thing: Any) -> Sighting:
        return describe(thing)

    def describe_job(self, origin: Origin, item: object, target: names.Target) -> Sighting | None:
        """A process pool does not say which worker has which job, so any of its workers stands in."""
        for worker in self.table.since(0):
            child = worker()
            if child is not None and child.pool is origin.detail and not child.job_reported and is_running(child):
                child.job_reported = True
                return describe(child)._replace(target=target, stands_for=worker)
        return None

    def forked(self) -> None:
        """After `os.fork` or uvloop's spawn, neither of which tells its fork handlers the pid."""
        if get_ident() not in self._launching:
            self.place(self._lineage.trace(self))

    def place(self, fork: Origin) -> None:
        """Put the children that we have not seen down to this fork."""
        unseen = self._unseen()
        self.unplaced = fork if unseen is None else None
        for child in unseen or ():
            origin = Origin.without_site(child, fork.tag)
            origin.parent = fork.parent
            origin.copy_site(fork)
            self._add(child, origin)

    def adopt_unseen(self, tag: Tag | None) -> None:
        """Note children that passed no patch, such as an extension module's."""
        if self.unplaced is not None:
            self.place(self.unplaced)
        for child in self._unseen() or ():
            self._add(child, Origin.without_site(child, tag))

    def running(self) -> list[Child]:
        return [child for origin in self.table.since(0) if (child := origin()) and self.is_live(origin, child)]

    def _unseen(self) -> list[Child] | None:
        known = {pid for pid, origin in self.table.origins.copy().items() if origin() is not None}
        listed = children()
        return listed and [child for child in listed if child.pid not in known]

    def _add(self, child: Child, origin: Origin) -> None:
        origin.detail = child
        if len(self.table.origins) >= self.table.limit:
            self.running()  # lets go of those that have ended, so that the table can drop them
        self.table.add(child.pid, origin)

    def _launch(self, original: Function, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        self._launching.add(get_ident())
        try:
            return original(*args, **kwargs)
        finally:
            self._launching.discard(get_ident())

    def _watch_popen(self, original: Function) -> Function:
        def execute_child(popen: Any, command: object, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            result = self._launch(original, popen, command, *args, **kwargs)
            with self._patches:
                if self._patches.active and type(popen.pid) is int:
                    child = Child(popen.pid, program(command, shell=len(args) > 8 and bool(args[8])))
                    origin = self._lineage.trace(child)
                    if type(command) is list and command[-2:] == ["-m", "anyio.to_process"]:
                        origin.tag = None  # anyio's cached worker, which it kills with its loop
                    self._add(child, origin)
            return result

        return execute_child

    def _watch_multiprocessing(self, original: Function) -> Function:
        def start(process: Any) -> object:
            __tracebackhide__ = True
            target = None
            with self._patches:
                target = names.of_runnable(process, _BaseProcess)._replace(bound_to=None)  # `start` deletes it
            result = self._launch(original, process)
            with self._patches:
                if self._patches.active and target is not None and type(pid := process._popen.pid) is int:
                    child = Child(pid, target)
                    child.name, child.daemon = process._name, bool(process._config.get("daemon"))
                    child.process, child.forked = weakref.ref(process), True
                    origin = self._lineage.trace(child)
                    child.pool = self._pools.enlist(origin)
                    self._add(child, origin)
            return result

        return start

    def _spawned(self, pid: object, args: tuple[object, ...], kwargs: object) -> None:
        if type(pid) is int and get_ident() not in self._launching:
            child = Child(pid, program(args[:1]))
            self._add(child, self._lineage.trace(child))
