"""Callbacks that a loop has yet to run, from `call_later` and `call_at`."""

import weakref
from asyncio import BaseEventLoop
from types import FrameType
from typing import Any

from leakguard._core.kind import Kind, Living
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import loops, names
from leakguard._cpython.places import USER, module_of, role_of
from leakguard._cpython.real import getframe

# Their timers are their own housekeeping, such as a sweep of idle connections.
_CLIENTS = ("aiohttp.", "asyncpg.", "redis.", "uvicorn.protocols.", "websockets.")


def kinds(session: Session) -> list[Kind]:
    return [Timers(session)]


def _only_forwards(frame: FrameType) -> bool:
    """Whether it is `call_later`, or a wrapper that this kind or another has put around it."""
    is_ours = role_of(frame) != USER and module_of(frame).startswith("leakguard._")
    return is_ours or frame.f_code.co_name == "call_later"


class _Scheduled(Origin):
    loop: weakref.ref[Any]
    named: names.Target


class Timers(Living[_Scheduled]):
    name = "timer"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def install(self) -> None:
        # asyncio's `call_later` calls `call_at`, and uvloop's `call_at` calls `call_later`.
        after = self.session.patches.after
        self.session.loops.each_class(
            lambda cls: after(cls, "call_at" if cls is BaseEventLoop else "call_later", self._scheduled)
        )

    def _scheduled(self, handle: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        caller = getframe(1)
        while caller.f_back is not None and _only_forwards(caller):
            caller = caller.f_back
        # The timer inside `asyncio.sleep` or a timeout is part of the task that waits on it.
        is_users = role_of(caller) == USER and not module_of(caller).startswith(_CLIENTS)
        if is_users and type(handle).__name__ == "TimerHandle":
            target = loops.callback_behind(args[2] if len(args) > 2 else kwargs["callback"], args[3:])
            origin = self.session.origins.trace(_Scheduled, handle)
            origin.loop, origin.named = weakref.ref(args[0]), target._replace(bound_to=None)
            self.table.add(id(handle), origin)

    def is_live(self, origin: _Scheduled, thing: Any) -> bool:
        loop = origin.loop()
        return not (loop is None or loop.is_closed() or thing.cancelled()) and loops.is_scheduled(thing, loop)

    def target(self, origin: _Scheduled, thing: Any) -> names.Target:
        return origin.named

    def loop_of(self, origin: _Scheduled, thing: Any) -> object:
        return origin.loop()
