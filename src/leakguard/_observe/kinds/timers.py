"""Callbacks that a loop has yet to run, from `call_later` and `call_at`."""

import asyncio
import sys
import weakref
from typing import Any

from leakguard._observe import names
from leakguard._observe.kinds.base import Kind
from leakguard._observe.ledger import Origin, Table
from leakguard._observe.lineage import Lineage
from leakguard._observe.loops import Loop, Loops
from leakguard._observe.patches import Patches
from leakguard._observe.places import USER, role_of


class Timers(Kind):
    name = "timer"

    def __init__(self, patches: Patches, lineage: Lineage, loops: Loops) -> None:
        self.table = Table()
        self._lineage = lineage
        # asyncio's `call_later` calls `call_at`, and uvloop's `call_at` calls `call_later`.
        loops.each_class(
            lambda cls: patches.after(cls, "call_at" if cls is asyncio.BaseEventLoop else "call_later", self._scheduled)
        )

    def is_live(self, origin: Origin, thing: Any) -> bool:
        loop = self.loop_of(origin, thing)
        if loop is None or loop.is_closed() or thing.cancelled():
            return False
        return bool(thing._scheduled if hasattr(thing, "_scheduled") else thing.when() > loop.time())

    def target(self, origin: Origin, thing: Any) -> names.Target:
        target: names.Target = origin.detail[1]
        return target

    def loop_of(self, origin: Origin, thing: Any) -> Loop | None:
        loop: Loop | None = origin.detail[0]()
        return loop

    def _scheduled(self, handle: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        caller = sys._getframe(2)
        if caller.f_code.co_name == "call_later" and caller.f_back is not None:
            caller = caller.f_back
        # The timer inside `asyncio.sleep` or a timeout is part of the task that waits on it.
        if role_of(caller) == USER and type(handle).__name__ == "TimerHandle":
            target = names.of_callable(args[2] if len(args) > 2 else kwargs["callback"], args[3:])
            origin = self._lineage.trace(handle)
            origin.detail = weakref.ref(args[0]), target._replace(bound_to=None)
            self.table.add(id(handle), origin)
