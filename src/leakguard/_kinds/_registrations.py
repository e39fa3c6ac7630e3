"""Remembers the lines that registered each pending callback, for the kinds that report what a callback did."""

from contextvars import Context
from types import FrameType

from leakguard._core.ledger import Origin, Table
from leakguard._core.session import Session
from leakguard._cpython import callbacks
from leakguard._cpython.real import running_loop
from leakguard._cpython.tasks import current_task


class Registrations:
    def __init__(self, session: Session) -> None:
        self._origins = session.origins
        self._table: Table[Origin] = Table()
        callbacks.hook_asyncio(session.patches, self._registered)
        session.loops.each_class(lambda cls: callbacks.hook_loop(session.patches, cls, self._registered))

    @classmethod
    def shared(cls, session: Session) -> "Registrations":
        registrations: Registrations = session.shared.get(cls) or session.shared.setdefault(cls, cls(session))
        return registrations

    def _registered(self, key: object, frame: FrameType) -> None:
        origin, loop = Origin.without_site(key, ()), running_loop()
        self._origins.sites.note(origin, frame, loop, loop is not None)
        if loop is not None and (parent := self._origins.tasks.of(current_task(loop))) is not None:
            origin.inherit(parent)
        self._table.add(id(key), origin)

    def of(self, key: object) -> Origin | None:
        """`key` is a callback's context, or the future from `run_coroutine_threadsafe`."""
        return self._table.of(key)

    def running(self, frame: FrameType | None) -> Origin | None:
        """That of the callback that the loop is running, or has just run from `frame`. On uvloop it takes a search."""
        if (known := callbacks.context_run_by(frame)) is not None:
            return self.of(known)
        for origin in self._table.everything():
            if type(context := origin()) is Context and callbacks.is_entered(context):
                return origin
        return None
