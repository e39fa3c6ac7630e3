"""Callbacks that a loop has yet to run, from `call_later` and `call_at`."""

import weakref
from asyncio import BaseEventLoop
from typing import Any

from leakguard._core.kind import Kind, Living
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import loops, names
from leakguard._cpython.places import USER, role_of
from leakguard._cpython.real import getframe
from leakguard._kinds.resource import hooks as clients


def kinds(session: Session) -> list[Kind]:
    return [Timers(session)]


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
        caller = getframe(2)
        while caller.f_code.co_name in ("call_later", "timed_call") and caller.f_back is not None:
            caller = caller.f_back
        # The timer inside `asyncio.sleep` or a timeout is part of the task that waits on it.
        if role_of(caller) == USER and type(handle).__name__ == "TimerHandle" and not clients.is_housekeeping(caller):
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
