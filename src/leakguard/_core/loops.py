"""Knows every open event loop, and which thread may run it."""

import contextlib
import weakref
from asyncio import BaseEventLoop  # bound now, since tests mock the package's names
from collections.abc import Callable, Iterator

from leakguard._core.ledger import Owner, next_serial
from leakguard._core.origins import Origins
from leakguard._cpython import loops, stacks
from leakguard._cpython.loops import Loop, is_idle
from leakguard._cpython.patches import Patches
from leakguard._cpython.real import RLock, get_ident


class OpenLoop(weakref.ref[Loop]):
    __slots__ = ("has_run", "lead", "lending", "since", "swept", "thread")

    has_run: bool
    lead: Owner | None  # who made it
    lending: RLock  # held while the judge has borrowed it
    since: int  # nothing on it has an older serial; 0 if it is older than the session
    swept: bool
    thread: int  # the thread that last ran it


class Loops:
    def __init__(self, patches: Patches, origins: Origins) -> None:
        self.classes: tuple[type, ...] = (BaseEventLoop,)
        self.before_close: Callable[[Loop], None] = lambda loop: None  # the judge sets it
        self.last_driven = 0  # a serial from when a loop was last run, or was given a task from outside
        self._patches, self._origins = patches, origins
        self._open: dict[int, OpenLoop] = {}
        self._class_hooks: list[Callable[[type], object]] = []

    def install(self) -> None:
        patches = self._patches
        self.each_class(lambda cls: patches.before(cls, "__init__", self._made))
        loops.hook_asyncio(patches, self._running, self._closing)
        for name in loops.COMPILED:
            patches.when_imported(name, f"{name}'s loops", lambda module: self._add_class(module.Loop))

    def each_class(self, hook: Callable[[type], object]) -> None:
        """Call `hook` with asyncio's loop class, and with each other one once it is known."""
        self._class_hooks.append(hook)
        for cls in self.classes:
            hook(cls)

    def _add_class(self, cls: type) -> None:
        self.classes += (cls,)
        loops.hook_other(self._patches, cls, self._running, self._closing)
        for hook in self._class_hooks:
            hook(cls)

    def known(self, loop: object) -> OpenLoop | None:
        known = self._open.get(id(loop))
        return known if known is not None and known() is loop else None

    def since(self, loop: Loop) -> int:
        return known.since if (known := self.known(loop)) else 0

    def maker_of(self, loop: Loop) -> Owner | None:
        return known.lead if (known := self.known(loop)) else None

    def never_ran(self, loop: Loop) -> bool:
        """It may be asked from the loop's finaliser, when weak references to it are already cleared."""
        return (known := self._open.get(id(loop))) is not None and not (known.has_run or loops.runs_unseen(loop))

    def driven(self, loop: Loop) -> None:
        """This thread runs `loop`, or has put a task on it from outside, as it does before running it."""
        self.last_driven = next_serial()
        if (known := self.known(loop)) is None:
            if not issubclass(cls := type(loop), self.classes):
                if not issubclass(cls, Loop):
                    return  # a mock
                with self._patches.hooking(f"tasks on {cls.__qualname__}"):
                    self._add_class(cls)
            known = self._made(loop)
            known.since, known.has_run, known.lead = 0, True, None
        known.thread = get_ident()

    def was_judged(self, loop: Loop) -> bool:
        return id(loop) not in self._open and loop.is_closed()

    def any_shared(self, owner: Owner) -> bool:
        """Whether a loop that another test or a wider fixture made is open."""
        return any(each.lead is not owner.lead and each() for each in self._all()) if self._open else False

    def _all(self) -> list[OpenLoop]:
        return [*self._open.copy().values()]

    def idle(self) -> list[Loop]:
        """The open loops that have run and are not running, and that no other live thread may be about to run."""
        others, found = stacks.of_other_threads().keys(), []
        for key, known in self._open.copy().items():
            if (loop := known()) is None:
                self._open.pop(key, None)
            elif known.thread not in others and not self.never_ran(loop) and is_idle(loop):
                found.append(loop)
        return found

    def running_elsewhere(self) -> list[tuple[Loop, int]]:
        """The loops that other threads are running, each with its thread's ident."""
        others = [known for known in self._all() if known.thread != get_ident() and known.has_run]
        return [(loop, known.thread) for known in others if (loop := known()) is not None and loop.is_running()]

    @contextlib.contextmanager
    def borrowed(self, loop: Loop, *, is_ours: bool) -> Iterator[bool]:
        """Gives False if another thread has taken the loop. Otherwise a thread that wants it waits meanwhile."""
        if is_ours or (known := self.known(loop)) is None:
            yield is_ours
        else:
            with known.lending:
                yield known.thread == get_ident() or known.thread not in stacks.of_other_threads()

    def take(self, loop: Loop) -> None:
        """This thread is about to run or close `loop`, which would raise if the judge were running it."""
        if (known := self._open.get(id(loop))) is not None:
            with known.lending:
                known.thread = get_ident()

    def _running(self, loop: Loop) -> None:
        self.last_driven = next_serial()
        if (known := self._open.get(id(loop))) is not None:
            with known.lending:
                known.thread, known.has_run = get_ident(), True

    def _made(self, loop: Loop) -> OpenLoop:
        # From Python 3.15, only a reference with a callback is cleared before the collector closes the loop.
        known, ambient = OpenLoop(loop, id), self._origins.ambient
        known.lead, known.since, known.thread = ambient[0].lead if ambient else None, next_serial(), get_ident()
        known.has_run, known.swept, known.lending = False, False, RLock()
        self._open[id(loop)] = known  # last, since other threads read it
        return known

    def _closing(self, loop: Loop) -> None:
        known = self._open.get(id(loop))
        if known is not None and known() is None:
            return  # the collector is closing it, and will tell us of its tasks
        self.take(loop)
        if is_idle(loop):
            self.before_close(loop)
            self._open.pop(id(loop), None)
