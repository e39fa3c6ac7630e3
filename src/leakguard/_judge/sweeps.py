"""Judges a loop's tasks before its shutdown hides them."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from leakguard._core.kind import Living
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._judge import shutdown, waiting
from leakguard._judge.catch_all import CatchAll
from leakguard._judge.suspects import Docket, Suspect

_CLOSED = "when its event loop closed"


class Judge:
    """See `session.Judge`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._catch_all = CatchAll(session)

    def closing(self, loop: Any, since: int) -> None:
        self.handing_over()
        waiting.judge(Docket(self._session, _CLOSED, since, lambda owner: True, loop))

    async def ending(self, scheduler: object, since: int) -> None:
        with self._session.contain:
            await waiting.judge_async(Docket(self._session, _CLOSED, since, lambda owner: True, scheduler))

    def collected(self, kind: Living[Any], origin: Origin, thing: object, when: str) -> None:
        owners = [owner for owner in origin.owners or () if owner.watch.open and kind.name in owner.watch.kinds]
        suspects = [Suspect(kind, origin, thing, owner) for owner in owners]
        Docket(self._session, when, 0, lambda owner: True).convict(suspects)

    def catch_all(self, loop: Any, caller: FrameType) -> None:
        self._catch_all.listed(loop, caller)

    def handing_over(self) -> None:
        if self._catch_all.pending:
            self._catch_all.conclude()

    def sweep(self, loop: Any, cancel_all: Callable[[], object]) -> None:
        __tracebackhide__ = True
        session, bounded = self._session, False
        try:
            self.handing_over()
            since = session.loops.since(loop)
            pending = shutdown.pending_on(session, loop)
            if pending or any(kind.holds_up(loop) for kind in session.wakers):
                found = {watch: len(watch.findings) for watch in session.watches}
                # A block has no say in a shutdown that is none of its business.
                bounded = any(watch.whole_run for watch in session.watches)
                shutdown.unwind_roots(loop, pending)
                self.closing(loop, since)
                for owner in {finding.owner for watch, count in found.items() for finding in watch.findings[count:]}:
                    bounded, owner.lead.swept = True, weakref.ref(loop)
        except Exception as error:
            session.patches.fault(error)
        finally:
            if not bounded:
                cancel_all()
            elif not shutdown.run_bounded(loop, cancel_all):
                with session.contain:
                    shutdown.abandon_tasks(loop)
        if bounded:
            with session.contain:
                shutdown.free_runner(session, loop)
