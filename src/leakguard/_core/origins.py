"""Works out, as something starts, who answers for it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from types import FrameType
from typing import Any

from leakguard._core.ledger import AnyOrigin, Origin, Owners, Table, next_serial
from leakguard._core.sites import Sites
from leakguard._cpython.places import RUNNER, Place
from leakguard._cpython.real import get_ident, getframe, running_loop
from leakguard._cpython.tasks import context_of, current_task

# A loop callback has no current task, so only its context says who scheduled it. Tests can see a context
# variable, so OWNERS is bound only where a callback could otherwise be blamed on the wrong test.
OWNERS: ContextVar[Owners] = ContextVar("leakguard.blame")
BLOCKS: ContextVar[Owners] = ContextVar("leakguard.blocks", default=())
_RECENT = 32


def with_blocks(owners: Owners) -> Owners:
    return owners + tuple(owner for owner in BLOCKS.get() if owner.watch.open and owner not in owners)


class Origins:
    """Knows who is acting on each thread and in each task, and makes the origin of what they start."""

    def __init__(self, tasks: Table[Origin]) -> None:
        self.tasks = tasks
        self.sites = Sites()
        self.ambient: Owners = ()  # the test or fixture that is running
        self.acting: dict[int, Owners] = {}  # replaces `ambient`, by thread, while the judge runs a loop
        # For each loop, the latest owners whose callbacks started something, to detect respawning.
        self.by_callback: weakref.WeakKeyDictionary[Any, tuple[Owners, ...]] = weakref.WeakKeyDictionary()
        self.main = get_ident()
        self.blocks_open = 0
        self.is_machinery: Callable[[FrameType], bool] | None = None
        self.of_this_thread: Callable[[], Origin | None] = lambda: None  # the thread kind sets it
        self._hosts: list[weakref.ref[Any]] = []
        self._unbound: Token[Owners] | None = None

    def switch(self, owners: Owners, *, bind: bool) -> None:
        """From now on `owners` answer for what starts, unless a task or thread passes on its own."""
        self.ambient = owners
        if bind:
            token = OWNERS.set(owners)
            if token.old_value is Token.MISSING:
                self._unbound = token
            if self._hosts:
                self._bind_hosts(owners)
        elif self._unbound is not None:
            with contextlib.suppress(ValueError):  # it was bound inside a task, whose context ends with it
                OWNERS.reset(self._unbound)
            self._unbound = None

    @contextlib.contextmanager
    def acting_as(self, owners: Owners) -> Iterator[None]:
        outer, self.acting[get_ident()] = self.acting.get(get_ident()), owners
        try:
            yield
        finally:
            del self.acting[get_ident()]
            if outer is not None:
                self.acting[get_ident()] = outer

    def _bind_hosts(self, owners: Owners) -> None:
        """anyio runs every test inside one task, whose context would go on naming the first fixture."""
        self._hosts = [host for host in self._hosts if (task := host()) is not None and not task.done()]
        for host in self._hosts:
            if (context := context_of(host())) is not None:
                with contextlib.suppress(RuntimeError):  # we are inside it, so it is bound already
                    context.run(OWNERS.set, owners)

    def trace(
        self,
        cls: type[AnyOrigin],
        thing: object,
        frame: FrameType | None = None,
        task_loop: object = None,
        parent: Origin | None = None,
        blank: AnyOrigin | None = None,
    ) -> AnyOrigin:
        """The origin of `thing`, which this stack is starting from `frame` outward.

        A task gives its loop. `parent` is for a starter that is neither an asyncio task nor a thread.
        `blank` is filled in, if the caller has made one already.
        """
        loop = running_loop()
        task = None if loop is None else current_task(loop)
        owners, starter = self._who(loop, task)
        parent = starter or parent
        origin = cls(thing) if blank is None else blank
        origin.serial, origin.owners = next_serial(), owners
        origin.parent = 0 if parent is None else parent.serial
        role = self.sites.note(origin, frame or getframe(1), task_loop or loop, loop is not None)
        if origin.lines:
            if task_loop is None and loop is None and self._is_plugins_own(origin.lines[0]):
                origin.owners = None
            if loop is not None and task is None and owners:
                recent = self.by_callback.get(loop, ())
                self.by_callback[loop] = recent if owners in recent else (*recent[-_RECENT:], owners)
        elif role == RUNNER and loop is None:
            origin.owners, origin.root = None, True
        elif parent is not None and parent.owners is not None:
            origin.lines = parent.lines
        elif task_loop is not None and task is not None and parent is not None:
            origin.owners = None  # a runner's own task made it, with none of the user's code in between
            self._hosts = [host for host in self._hosts if host() is not None] + [weakref.ref(thing)]
        if parent is not None:
            origin.inherit(parent)
            if parent.is_cleanup or (task is not None and task.cancelling()):
                origin.is_cleanup = True
        return origin

    def answering(self, task: object = None) -> Owners:
        """Who answers for what happens in this context: in `task` if it is given, or else in what is running."""
        loop = running_loop()
        return self._who(loop, task or (None if loop is None else current_task(loop)))[0]

    def _who(self, loop: object, task: object) -> tuple[Owners, Origin | None]:
        """Who answers for what starts here, and the origin of the task or thread that passes that on."""
        parent = None if task is None else self.tasks.of(task)
        if parent is not None and parent.owners is not None:
            owners = parent.owners
        elif loop is not None and parent is None and (bound := OWNERS.get(None)) is not None:
            # What a reported leak left scheduled is its descendant, and is not reported again.
            owners = tuple(owner for owner in bound if not owner.is_settled)
        elif (ident := get_ident()) in self.acting:
            owners = self.acting[ident]
        elif ident != self.main and (thread := self.of_this_thread()) is not None and thread.owners is not None:
            owners, parent = thread.owners, thread
        else:
            owners = self.ambient
        if self.blocks_open:
            owners = with_blocks(owners)
        if loop is not None and task is None:  # cancelling a leak can respawn it
            owners = tuple(owner for owner in owners if not owner.was_swept(loop))
        return owners, parent

    def _is_plugins_own(self, creator: Place) -> bool:
        frame: FrameType | None = getframe(1) if self.is_machinery else None
        while frame is not None and (frame.f_code is not creator.code or frame.f_lasti != creator.offset):
            frame = frame.f_back
        return frame is not None and self.is_machinery is not None and self.is_machinery(frame)
