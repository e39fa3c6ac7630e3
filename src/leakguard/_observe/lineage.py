"""Works out, as something starts, where that happened and who answers for it."""

import asyncio
import contextlib
import gc
import sys
import weakref
from _thread import get_ident
from collections.abc import Callable
from contextvars import Context, ContextVar, Token
from types import FrameType
from typing import Any

from leakguard._observe.ledger import Origin, Table, Tag
from leakguard._observe.places import PLUMBING, RUNNER, USER, Place, role_of

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
current_task: Callable[[Any], Any] = (
    asyncio.current_task if sys.version_info >= (3, 12) else vars(asyncio.tasks)["_current_tasks"].get
)

# A loop callback has no current task, so only its context says who scheduled it. Tests can see a context
# variable, so BLAME is bound only where a callback could otherwise be blamed on the wrong test.
BLAME: ContextVar[Tag] = ContextVar("leakguard.blame")
BLOCKS: ContextVar[Tag] = ContextVar("leakguard.blocks", default=())
_RECENT = 32


def context_of(task: object) -> Context | None:
    """Task.get_context() is new in Python 3.12."""
    return next((held for held in gc.get_referents(task) if type(held) is Context), None)


def _hold(task: Any, tag: Tag) -> None:
    for blame in tag:
        if (held := blame.held) is not None and not task.done():
            held.add(task)
            task.add_done_callback(held.discard)


class Lineage:
    """Who is acting now, on each thread and task."""

    def __init__(self) -> None:
        self.tasks = Table()
        self.ambient: Tag = ()  # the test or fixture that is running
        self.acting: dict[int, Tag] = {}  # stands in for it, by thread, while the judge turns a loop
        # Who has lately started something from a callback of each loop. What goes on doing so stays on the list.
        self.by_callback: weakref.WeakKeyDictionary[Any, tuple[Tag, ...]] = weakref.WeakKeyDictionary()
        self.main = get_ident()
        self.blocks_open = 0
        self.callers = 0
        self.is_machinery: Callable[[FrameType], bool] | None = None
        self.thread_origin: Callable[[], Origin | None] = lambda: None
        self._hosts: list[weakref.ref[asyncio.Task[Any]]] = []
        self._unbound: Token[Tag] | None = None

    def switch(self, tag: Tag, *, bind: bool) -> None:
        """From now on `tag` answers for what starts, unless a task or thread passes on its own."""
        self.ambient = tag
        if bind:
            token = BLAME.set(tag)
            if token.old_value is Token.MISSING:
                self._unbound = token
            if self._hosts:
                self._bind_hosts(tag)
        elif self._unbound is not None:
            with contextlib.suppress(ValueError):  # it was bound inside a task, whose context ends with it
                BLAME.reset(self._unbound)
            self._unbound = None

    def _bind_hosts(self, tag: Tag) -> None:
        """anyio runs every test inside one task, whose context would go on naming the first fixture."""
        self._hosts = [host for host in self._hosts if (task := host()) is not None and not task.done()]
        for host in self._hosts:
            if (context := context_of(host())) is not None:
                with contextlib.suppress(RuntimeError):  # we are inside it, so it is bound already
                    context.run(BLAME.set, tag)

    def trace(self, thing: object, *, task_caller: FrameType | None = None) -> Origin:
        """The origin of `thing`, which this stack is starting right now. For a task, look from `task_caller` out."""
        is_task = task_caller is not None
        origin = Origin.without_site(thing, None)
        loop = running_loop()
        task = None if loop is None else current_task(loop)
        parent = None if task is None else self.tasks.of(task)
        if parent is not None and parent.tag is not None:
            tag = parent.tag
        elif loop is not None and parent is None and (bound := BLAME.get(None)) is not None:
            # What a reported leak left scheduled is its descendant, and is not reported again.
            tag = tuple(blame for blame in bound if not blame.is_settled)
        else:
            tag, parent = self._of_thread(parent)
        if self.blocks_open:
            tag = self.with_blocks(tag)
            if is_task:
                _hold(thing, tag)
        if in_callback := loop is not None and task is None:
            tag = tuple(blame for blame in tag if not blame.was_swept(loop))  # cancelling a leak can respawn it
        origin.tag = tag
        origin.parent = 0 if parent is None else parent.serial

        frame: FrameType | None = task_caller or sys._getframe(1)
        role = PLUMBING
        while frame is not None:
            role = role_of(frame)
            if role in (USER, RUNNER) or (role != PLUMBING and loop is not None):
                break
            if role != PLUMBING:
                origin.root = True
            frame = frame.f_back
        if frame is not None and role == USER:
            origin.code, origin.offset = frame.f_code, frame.f_lasti
            if self.callers:
                origin.callers = self._callers_of(frame)
            if not is_task and self.is_machinery is not None and loop is None and self.is_machinery(frame):
                origin.tag = None
            if in_callback and tag:
                self._note_callback(loop, tag)
            return origin

        if role == RUNNER and loop is None:
            origin.tag, origin.root = None, True
        elif parent is not None and parent.tag is not None:
            origin.copy_site(parent)
        elif is_task and task is not None and parent is not None:
            origin.tag = None  # a runner's own task made it, with none of the user's code in between
            self._hosts = [host for host in self._hosts if host() is not None] + [weakref.ref(thing)]  # type: ignore[arg-type]
        return origin

    def _note_callback(self, loop: object, tag: Tag) -> None:
        recent = self.by_callback.get(loop, ())
        if tag not in recent:
            self.by_callback[loop] = (*recent[-_RECENT:], tag)

    def _of_thread(self, parent: Origin | None) -> tuple[Tag, Origin | None]:
        ident = get_ident()
        if ident in self.acting:
            return self.acting[ident], parent
        origin = None if ident == self.main else self.thread_origin()
        if origin is None or origin.tag is None:
            return self.ambient, parent
        return origin.tag, origin

    @staticmethod
    def with_blocks(tag: Tag) -> Tag:
        return tag + tuple(blame for blame in BLOCKS.get() if blame.watch.open and blame not in tag)

    def _callers_of(self, creator: FrameType) -> tuple[Place, ...]:
        callers: list[Place] = []
        frame = creator.f_back
        while frame is not None and len(callers) < self.callers:
            role = role_of(frame)
            if role == USER:
                callers.append(Place.of(frame))
            elif role != PLUMBING:
                break
            frame = frame.f_back
        return tuple(callers)
