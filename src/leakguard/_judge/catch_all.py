"""A fixture or `tearDown` that cancels `asyncio.all_tasks()` hides leaks, as a runner's sweep does."""

import inspect
from types import FrameType
from typing import Any, NamedTuple

from leakguard._core import findings
from leakguard._core.ledger import Owner
from leakguard._core.session import Session
from leakguard._core.sites import mentions, sweep_site
from leakguard._cpython.tasks import current_task, is_task
from leakguard._judge import waiting
from leakguard._judge.suspects import Docket, Suspect

_WHEN = "when a fixture or tearDown cancelled all tasks"


class _Swept(NamedTuple):
    suspect: Suspect
    site: str
    fields: dict[str, Any] | None  # as it was then, if sweeps are judged


class CatchAll:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.pending: list[_Swept] = []

    def listed(self, loop: Any, caller: FrameType) -> None:
        """Someone has asked for all of a loop's tasks. Whether that was to cancel them shows only later."""
        for acting in self._session.origins.ambient:
            if (place := sweep_site(caller, acting.function if acting.fixture else None)) is None:
                continue
            watch, frame = acting.watch, acting.watch.frames.of(place)
            docket = Docket(
                self._session, _WHEN, self._session.loops.since(loop), lambda each: each.watch.whole_run, loop
            )
            for suspect in docket.suspects():
                kind, origin, thing, owner = suspect
                if is_task(thing) and not (_was_cancelled(thing) or thing is current_task(loop) or origin.root):
                    details = kind.describe(origin, thing) if watch.options.judges_sweeps else None
                    fields = details and findings.fields_of(kind.name, origin, details, owner) | {"judged": _WHEN}
                    self.pending.append(_Swept(suspect, f"{frame.file}:{frame.line}", fields))

    def conclude(self) -> None:
        listed, self.pending = self.pending, []
        for suspect, site, fields in reversed(listed):  # the last listing before the cancellation is the sweep
            if _was_cancelled(suspect.thing) and not suspect.is_released:
                if fields is None:
                    suspect.owner.watch.swept[site] += 1
                else:
                    findings.add(suspect.owner, suspect.origin, fields)
                    suspect.owner.lead.reported = True
                suspect.release()


def _was_cancelled(task: Any) -> bool:
    return bool(task.cancelling() or task.cancelled())


def give_grace(session: Session, test: Owner, fixture: Any) -> None:
    """Before the teardown of a fixture that sweeps. Inside it, the grace could not run the loop."""
    code = getattr(inspect.unwrap(fixture), "__code__", None)
    if code is not None and mentions(code, "all_tasks") and mentions(code, "cancel"):
        waiting.wait_only(Docket(session, _WHEN, test.since, lambda owner: owner.lead is test))
