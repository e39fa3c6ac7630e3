"""Knows every open event loop, and tells the judge just before one is swept or closed."""

import weakref
from asyncio import BaseEventLoop, all_tasks  # bound now, since tests mock the package's names
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from leakguard._core.ledger import NEWEST, Owner, next_serial
from leakguard._cpython import loops, stacks
from leakguard._cpython.loops import Loop, is_idle
from leakguard._cpython.patches import Function
from leakguard._cpython.real import RLock, get_ident, getframe
from leakguard._cpython.tasks import SHUTDOWN_STEPS, hook_runners_list, unfinished_on

if TYPE_CHECKING:
    from leakguard._core.session import Session


class _Open(weakref.ref[Loop]):
    __slots__ = ("has_run", "lead", "lending", "since", "swept", "thread")

    has_run: bool
    lead: Owner | None  # who made it
    lending: RLock  # held while the judge has borrowed it
    since: int  # nothing on it has an older serial; 0 if it is older than the session
    swept: bool
    thread: int  # the thread that last drove it


class Loops:
    def __init__(self, session: "Session") -> None:
        self.classes: tuple[type, ...] = (BaseEventLoop,)
        self._session, self._patches = session, session.patches
        self._open: dict[int, _Open] = {}
        self._class_hooks: list[Callable[[type], object]] = []

    def install(self) -> None:
        patches = self._patches
        self.each_class(lambda cls: patches.before(cls, "__init__", self._made))
        loops.hook_asyncio(patches, self._take, self._closing, self._guard_runner)
        hook_runners_list(patches, self._look_for_unseen)
        loops.hook_aiohttp(patches, self._guard_aiohttp)
        loops.hook_tornado(patches, self._sweep)
        for name in loops.COMPILED:
            patches.when_imported(name, f"{name}'s loops", lambda module: self._add_class(module.Loop))

    def each_class(self, hook: Callable[[type], object]) -> None:
        """Call `hook` with asyncio's loop class, and with each other one once it is known."""
        self._class_hooks.append(hook)
        for cls in self.classes:
            hook(cls)

    def _add_class(self, cls: type) -> None:
        self.classes += (cls,)
        loops.hook_other(self._patches, cls, self._take, self._closing)
        for hook in self._class_hooks:
            hook(cls)

    def _known(self, loop: object) -> _Open | None:
        known = self._open.get(id(loop))
        return known if known is not None and known() is loop else None

    def since(self, loop: Loop) -> int:
        return known.since if (known := self._known(loop)) else 0

    def driven(self, loop: Loop) -> None:
        """This thread runs `loop`, or has put a task on it from outside, as it does before running it."""
        if (known := self._known(loop)) is None:
            if not issubclass(cls := type(loop), self.classes):
                if not issubclass(cls, Loop):
                    return  # a mock
                with self._patches.hooking(f"tasks on {cls.__qualname__}"):
                    self._add_class(cls)
            known = self._made(loop)
            known.since, known.has_run = 0, True
        known.thread = get_ident()

    def was_judged(self, loop: Loop) -> bool:
        return id(loop) not in self._open and loop.is_closed()

    def any_shared(self, owner: Owner) -> bool:
        """Whether a loop that another test or a wider fixture made is open."""
        return any(each.lead is not owner.lead and each() for each in self._all()) if self._open else False

    def _all(self) -> list[_Open]:
        return [*self._open.copy().values()]

    def idle(self, newest_thread: int = 0) -> list[Loop]:
        """The open loops that are not running, and that no other live thread may be about to run.

        One that has never run may be waiting for a thread that began after it, as the serial `newest_thread` did.
        """
        others, found = stacks.of_other_threads().keys(), []
        for key, known in self._open.copy().items():
            if (loop := known()) is None:
                self._open.pop(key, None)
            elif known.thread not in others and (known.has_run or known.since > newest_thread) and is_idle(loop):
                found.append(loop)
        return found

    def running_elsewhere(self) -> list[tuple[Loop, int]]:
        """The loops that other threads are running, each with its thread's ident."""
        others = [known for known in self._all() if known.thread != get_ident() and known.has_run]
        return [(loop, known.thread) for known in others if (loop := known()) is not None and loop.is_running()]

    def borrow(self, loop: Loop) -> bool:
        """Turn one of the `idle` loops once, unless another thread has taken it since. Else that thread waits."""
        if (known := self._known(loop)) is None:
            return False
        with known.lending:
            return (known.thread == get_ident() or known.thread not in stacks.of_other_threads()) and loops.turn(loop)

    def _take(self, loop: Loop) -> None:
        """This thread is about to run or close `loop`, which would raise if the judge were turning it."""
        if (known := self._open.get(id(loop))) is not None:
            with known.lending:
                known.thread, known.has_run = get_ident(), True

    def _made(self, loop: Loop) -> _Open:
        # From Python 3.15, only a reference with a callback is cleared before the collector closes the loop.
        known, ambient = _Open(loop, id), self._session.origins.ambient
        known.lead, known.since, known.thread = ambient[0].lead if ambient else None, next_serial(), get_ident()
        known.has_run, known.swept, known.lending = False, False, RLock()
        self._open[id(loop)] = known  # last, since other threads read it
        return known

    def _closing(self, loop: Loop) -> None:
        known = self._open.get(id(loop))
        if known is not None and known() is None:
            return  # the collector is closing it, and will tell us of its tasks
        self._take(loop)
        if is_idle(loop):
            if known is not None and not known.swept and loops.is_runners_close(getframe(1)):
                self._patches.blind(f"tasks that asyncio.Runner cancels, since {loops.RUNNER_SWEEP} was bypassed")
            since = 0 if known is None else known.since
            if NEWEST.serial > since:
                self._session.judge.closing(loop, since)
            self._open.pop(id(loop), None)

    def _guard_runner(self, original: Function) -> Function:
        def cancel_all_tasks(loop: Loop) -> None:
            __tracebackhide__ = True
            if (known := self._open.get(id(loop))) is not None:
                known.swept = True
                if known.since > NEWEST.serial and not unfinished_on(loop):
                    return  # which is all that the original would do
            self._sweep(loop, lambda: original(loop))

        return cancel_all_tasks

    def _sweep(self, loop: Loop, cancel_all: Callable[[], object]) -> None:
        __tracebackhide__ = True
        self._take(loop)
        if self._session.is_judging and is_idle(loop):
            self._session.judge.sweep(loop, cancel_all)
        else:
            cancel_all()

    def _look_for_unseen(self, tasks: set[Any], args: object, kwargs: object) -> None:
        """Among those that a runner is about to cancel."""
        for task in tasks:
            if self._session.origins.tasks.of(task) is None:
                known, code = self._known(task.get_loop()), getattr(task.get_coro(), "cr_code", None)
                if known is not None and known.swept and known.since and id(code) not in SHUTDOWN_STEPS:
                    self._patches.blind("tasks, since one was made without passing the hook on their start")

    def _guard_aiohttp(self, original: Function) -> Function:
        """`aiohttp.web.run_app` has a sweep of its own. Older versions stop the app itself with the same function."""

        def cancel_tasks(tasks: set[Any], loop: Loop) -> None:
            origins = filter(None, map(self._session.origins.tasks.of, tasks))
            stops_app = any(origin.lines and origin.lines[0].module == "aiohttp.web" for origin in origins)
            if self._session.is_judging and not stops_app:
                self._session.judge.sweep(loop, lambda: original(all_tasks(loop), loop))
            else:
                original(tasks, loop)

        return cancel_tasks
