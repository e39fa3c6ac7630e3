"""Judges a loop's tasks before its shutdown hides them."""

import weakref
from asyncio import all_tasks  # bound now, since tests mock the package's names
from collections.abc import Callable
from types import FrameType
from typing import Any

from leakguard._core.kind import Living
from leakguard._core.ledger import NEWEST, Origin
from leakguard._core.session import Session
from leakguard._cpython import loops, tasks
from leakguard._cpython.loops import Loop
from leakguard._cpython.patches import Function
from leakguard._cpython.real import getframe
from leakguard._judge import shutdown, waiting
from leakguard._judge.catch_all import CatchAll
from leakguard._judge.sleepers import pending_on
from leakguard._judge.suspects import Docket, Suspect

_CLOSED = "when its event loop closed"


class Sweeps:
    """The session's `Judge`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._catch_all = CatchAll(session)

    def install(self) -> None:
        patches = self._session.patches
        self._session.loops.before_close = self._before_close
        loops.hook_runner(patches, self._guard_runner)
        loops.hook_aiohttp(patches, self._guard_aiohttp)
        loops.hook_tornado(patches, self._sweep)
        tasks.hook_runners_list(patches, self._check_all_were_seen)

    async def ending(self, scheduler: object, since: int) -> None:
        with self._session.contain:
            await waiting.judge_async(Docket(self._session, _CLOSED, since, lambda owner: True, scheduler))

    def collected(self, kind: Living[Any], origin: Origin, thing: object, when: str) -> None:
        owners = [owner for owner in origin.owners or () if owner.watch.open and kind.name in owner.watch.kinds]
        suspects = [Suspect(kind, origin, thing, owner) for owner in owners]
        Docket(self._session, when, 0, lambda owner: True).convict(suspects)

    def catch_all(self, loop: Loop, caller: FrameType) -> None:
        self._catch_all.listed(loop, caller)

    def handing_over(self) -> None:
        if self._catch_all.pending:
            self._catch_all.conclude()

    def _before_close(self, loop: Loop) -> None:
        known = self._session.loops.known(loop)
        if known is not None and not known.swept and loops.is_runners_close(getframe(2)):
            self._session.patches.blind(f"tasks that asyncio.Runner cancels, since {loops.RUNNER_SWEEP} was bypassed")
        if NEWEST.serial > self._session.loops.since(loop):
            self._judge(loop)

    def _judge(self, loop: Loop) -> None:
        self.handing_over()
        waiting.judge(Docket(self._session, _CLOSED, self._session.loops.since(loop), lambda owner: True, loop))

    def _guard_runner(self, original: Function) -> Function:
        def cancel_all_tasks(loop: Loop) -> None:
            __tracebackhide__ = True
            if (known := self._session.loops.known(loop)) is not None:
                known.swept = True
            self._sweep(loop, lambda: original(loop))

        return cancel_all_tasks

    def _guard_aiohttp(self, original: Function) -> Function:
        """`aiohttp.web.run_app` has a sweep of its own. Older versions stop the app itself with the same function."""

        def cancel_tasks(listed: set[Any], loop: Loop) -> None:
            origins = filter(None, map(self._session.origins.tasks.of, listed))
            stops_app = any(origin.lines and origin.lines[0].module == "aiohttp.web" for origin in origins)
            if self._session.is_judging and not stops_app:
                self._sweep(loop, lambda: original(all_tasks(loop), loop))
            else:
                original(listed, loop)

        return cancel_tasks

    def _check_all_were_seen(self, listed: set[Any], args: object, kwargs: object) -> None:
        """Among the tasks that a runner is about to cancel."""
        for task in listed:
            if self._session.origins.tasks.of(task) is None:
                known, code = self._session.loops.known(task.get_loop()), getattr(task.get_coro(), "cr_code", None)
                if known is not None and known.swept and known.since and id(code) not in tasks.SHUTDOWN_STEPS:
                    self._session.patches.blind("tasks, since one was made without passing the hook on their start")

    def _sweep(self, loop: Loop, cancel_all: Callable[[], object]) -> None:
        __tracebackhide__ = True
        session, is_bounded = self._session, False
        try:
            with session.contain:
                session.loops.take(loop)
                is_bounded = session.is_judging and loops.is_idle(loop) and self._judge_before_sweep(loop)
        finally:
            if is_bounded:
                shutdown.run_bounded(session, loop, cancel_all)
            else:
                cancel_all()
        if is_bounded:
            with session.contain:
                shutdown.free_runner(session, loop)

    def _judge_before_sweep(self, loop: Loop) -> bool:
        """Whether the sweep is to be bounded. A block has no say in one that holds no leak of its own."""
        session = self._session
        self.handing_over()
        if not ((pending := pending_on(session, loop)) or any(kind.holds_up(loop) for kind in session.wakers)):
            return False
        found = {watch: len(watch.findings) for watch in session.watches}
        shutdown.unwind_roots(session, loop, [task for task, origin in pending if origin.root])
        self._judge(loop)
        owners = {finding.owner for watch, count in found.items() for finding in watch.findings[count:]}
        for owner in owners:
            owner.lead.swept = weakref.ref(loop)
        return bool(owners) or any(watch.whole_run for watch in session.watches)
