"""Knows every open event loop, and tells the judge just before one is swept or closed."""

import asyncio
import sys
import weakref
from _thread import RLock, get_ident
from asyncio import all_tasks
from collections.abc import Callable
from typing import Any, Protocol

from leakguard._observe import stacks
from leakguard._observe.ledger import NEWEST, Blame, Origin, next_serial
from leakguard._observe.lineage import Lineage
from leakguard._observe.patches import Function, Patches

Loop = asyncio.AbstractEventLoop


class Judge(Protocol):
    """What the layer above does at the moments when evidence is about to vanish."""

    def sweep(self, loop: Loop, cancel_all: Callable[[], object]) -> None: ...
    def closing(self, loop: Loop, since: int) -> None: ...
    def collected(self, origin: Origin, task: asyncio.Task[Any]) -> None: ...


class OpenLoop(weakref.ref[Loop]):
    __slots__ = ("has_run", "lead", "lending", "since", "thread")

    has_run: bool
    lead: Blame | None  # who made it
    lending: RLock  # held while the judge has borrowed it
    since: int  # no task on it has an older serial
    thread: int  # the thread that last drove it


class Loops:
    def __init__(self, patches: Patches, lineage: Lineage, judge: Judge) -> None:
        self._open: dict[int, OpenLoop] = {}
        self._patches, self._lineage, self._judge = patches, lineage, judge
        self._classes: list[type] = [asyncio.BaseEventLoop]
        self._class_hooks: list[Callable[[type], None]] = []
        self._aiohttp_patched = False

        self.each_class(lambda cls: patches.before(cls, "__init__", self._made))
        # Not on their base: they close the loop's self-pipe before they call it, and then it cannot be turned.
        patches.before(asyncio.selector_events.BaseSelectorEventLoop, "close", self._closing)
        if sys.platform == "win32":
            patches.before(asyncio.proactor_events.BaseProactorEventLoop, "close", self._closing)
        patches.wrap(asyncio.BaseEventLoop, "_check_running", self._watch_runs)
        patches.each_subclass(Loop, self._class_defined)
        patches.wrap(asyncio.runners, "_cancel_all_tasks", self._guard_runner)

    def each_class(self, hook: Callable[[type], None]) -> None:
        """Call `hook` with asyncio's loop class, and with uvloop's once that is imported."""
        self._class_hooks.append(hook)
        for cls in self._classes:
            hook(cls)

    def since(self, loop: Loop) -> int:
        known = self._open.get(id(loop))
        return known.since if known is not None and known() is loop else 0

    def driven(self, loop: Loop) -> None:
        """This thread runs `loop`, or has put a task on it from outside, as it does before running it."""
        known = self._open.get(id(loop))
        if known is None or known() is not loop:
            known = self._made(loop)
            known.since, known.has_run = 0, True
        known.thread = get_ident()
        if not self._aiohttp_patched and hasattr(web := sys.modules.get("aiohttp.web"), "_cancel_tasks"):
            self._aiohttp_patched = True
            self._patches.wrap(web, "_cancel_tasks", self._guard_aiohttp)

    def was_judged(self, loop: Loop) -> bool:
        return id(loop) not in self._open and loop.is_closed()

    def any_shared(self, blame: Blame) -> bool:
        """Whether a loop that another test or a wider fixture made is open."""
        return any(each.lead is not blame.lead and each() for each in [*self._open.values()]) if self._open else False

    def idle(self, newest_thread: int = 0) -> list[Loop]:
        """The open loops that are not running, and that no other live thread may be about to run.

        One that has never run may be waiting for a thread that began after it, as the serial `newest_thread` did.
        """
        others = stacks.of_other_threads().keys()
        loops = []
        for key, known in self._open.copy().items():
            if (loop := known()) is None:
                self._open.pop(key, None)
            elif known.thread not in others and (known.has_run or known.since > newest_thread) and is_idle(loop):
                loops.append(loop)
        return loops

    def running_elsewhere(self) -> list[tuple[Loop, int]]:
        """The loops that other threads are running, each with its thread's ident."""
        others = [known for known in [*self._open.values()] if known.thread != get_ident() and known.has_run]
        return [(loop, known.thread) for known in others if (loop := known()) is not None and loop.is_running()]

    def borrow(self, loop: Loop, turn: Callable[[Loop], bool]) -> bool:
        """Call `turn` on one of the `idle` loops, unless another thread has taken it since. Else that thread waits."""
        known = self._open.get(id(loop))
        if known is None:
            return False
        with known.lending:
            return (known.thread == get_ident() or known.thread not in stacks.of_other_threads()) and turn(loop)

    def _take(self, loop: Loop) -> None:
        """This thread is about to run or close `loop`, which would raise if the judge were turning it."""
        if (known := self._open.get(id(loop))) is not None:
            with known.lending:
                known.thread, known.has_run = get_ident(), True

    def _watch_runs(self, original: Function) -> Function:
        take = self._take

        def check_running(loop: Loop) -> None:
            __tracebackhide__ = True
            take(loop)
            original(loop)

        return check_running

    def _class_defined(self, cls: type) -> None:
        if cls.__module__ in ("uvloop", "winloop"):
            self._classes.append(cls)
            self._patches.before(cls, "close", self._closing)
            self._patches.before(cls, "run_forever", self._take)
            self._patches.before(cls, "run_until_complete", self._take)
            for hook in self._class_hooks:
                hook(cls)

    def _made(self, loop: Loop) -> OpenLoop:
        known, ambient = OpenLoop(loop), self._lineage.ambient
        known.lead, known.since, known.thread = ambient[0].lead if ambient else None, next_serial(), get_ident()
        known.has_run, known.lending = False, RLock()
        self._open[id(loop)] = known  # last, since other threads read it
        return known

    def _closing(self, loop: Loop) -> None:
        known = self._open.get(id(loop))
        if known is not None and known() is None:
            return  # the collector is closing it, and will tell us of its tasks
        self._take(loop)
        if is_idle(loop):
            since = 0 if known is None else known.since
            if NEWEST[0] > since:
                self._judge.closing(loop, since)
            self._open.pop(id(loop), None)

    def _guard_runner(self, original: Function) -> Function:
        def cancel_all_tasks(loop: Loop) -> None:
            __tracebackhide__ = True
            known = self._open.get(id(loop))
            if known is not None and known.since > NEWEST[0] and not all_tasks(loop):
                return  # which is all that the original would do
            self._take(loop)
            if self._patches.active and is_idle(loop):
                self._judge.sweep(loop, lambda: original(loop))
            else:
                original(loop)

        return cancel_all_tasks

    def _guard_aiohttp(self, original: Function) -> Function:
        """`aiohttp.web.run_app` has a sweep of its own. Older versions stop the app itself with the same function."""

        def cancel_tasks(tasks: set[asyncio.Task[Any]], loop: Loop) -> None:
            sites = (origin.site for origin in map(self._lineage.tasks.of, tasks) if origin)
            if self._patches.active and not any(site and site.module == "aiohttp.web" for site in sites):
                self._judge.sweep(loop, lambda: original(all_tasks(loop), loop))
            else:
                original(tasks, loop)

        return cancel_tasks


def is_idle(loop: Loop) -> bool:
    try:
        return not (loop.is_running() or loop.is_closed())
    except AttributeError:  # its constructor failed
        return False
