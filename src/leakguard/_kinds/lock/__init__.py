"""Locks, semaphores and conditions that a coroutine took, would release on another path, and kept.

`holds` records every `acquire`. `source` says which of them their own function is meant to release. Such a hold is a
leak if it is still there when that function has ended and its test is over.
"""

import inspect
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

from leakguard._core import findings
from leakguard._core.kind import Details, Kind, Lender, Loan
from leakguard._core.ledger import Owner, Owners, Watch
from leakguard._core.session import Session
from leakguard._cpython import names, stacks
from leakguard._cpython.real import get_ident, running_loop
from leakguard._kinds.lock import compiled, hooks, source
from leakguard._kinds.lock.holds import LockHold, LockHolds


def kinds(session: Session) -> list[Kind]:
    return [Locks(session)]


class _PairedHold(NamedTuple):
    """A hold that its function is meant to release."""

    hold: LockHold
    name: str  # the lock's expression
    compiled_lock: object  # kept alive, since only its state shows that other code has released it


class Locks(Kind, Lender):
    name = "lock"

    def __init__(self, session: Session) -> None:
        self.session = session
        self._holds = LockHolds(session.origins, self._taken)
        self._profiler = compiled.AcquireProfiler(session, self._holds, self._judging)
        self._paired: dict[int, _PairedHold] = {}  # by serial
        self._limit = 256

    def _judging(self) -> list[Watch]:
        """A monitor only asks who holds what."""
        return [watch for watch in self.session.wanting(self.name) if watch.judges]

    def install(self) -> None:
        hooks.install(self.session.patches, self._holds)
        self._profiler.install()

    def opened(self, watch: Watch) -> None:
        if (loop := running_loop()) is not None:
            self._profiler.start(loop)

    def closed(self, watch: Watch) -> None:
        if not self._judging():
            self._profiler.stop()

    def switching(self, owners: Owners) -> None:
        if running_loop() is None:
            self._profiler.stop()

    def recorded_loans(self) -> Iterable[Loan]:
        """Those whose `acquire` was seen. It is far cheaper than `loans`, which also reads every stack."""
        return self._holds.loans()

    def loans(self) -> Iterable[Loan]:
        recorded = set()
        for loan in self._holds.loans():
            recorded.add(id(loan.source))
            yield loan
        yield from (loan for loan in compiled.loans(self.session) if id(loan.source) not in recorded)

    def _taken(self, hold: LockHold, caller: FrameType) -> None:
        if caller.f_code.co_name == "__aenter__" or not hold.lines or not (taker := hold.lines[0]).alone:
            return  # `async with` releases it, or this is not own code
        if not (watches := self._judging()) or (pairing := source.pairing_at(taker)) is None:
            return
        if not any(watch.own.is_product(taker.code.co_filename) for watch in watches):
            return
        if pairing.only_on_error and hold.noun == "permit":
            return  # a budget, which a failure refunds
        if not inspect.isroutine(names.stored(lock := hold(), "release")):
            return  # the test has mocked it
        lines = hold.lines
        self.session.origins.trace(LockHold, lock, caller, blank=hold)
        hold.lines = lines
        self._paired[hold.serial] = _PairedHold(hold, pairing.lock, hooks.compiled_lock(lock))
        if len(self._paired) > self._limit:
            self._limit = 2 * len(self._unreleased()) + 256

    def _unreleased(self) -> list[_PairedHold]:
        """Forgets the others."""
        for serial, (hold, *_) in self._paired.copy().items():
            if hold.is_over or hold.account.is_shared or not hold.owners or hooks.is_free(hold()):
                self._paired.pop(serial, None)
        return [*self._paired.copy().values()]

    def after_test(self, test: Owner) -> None:
        if self._paired:
            self._judge(lambda owner: owner.lead.ended, "when its test ended")

    def settle(self, is_due: Callable[[Owner], bool], loop: Any, when: str) -> None:
        if loop is None:
            self._judge(is_due, when)
            return
        # The loop's shutdown will interrupt these. Then the leak is the task, which has been reported.
        for hold, *_ in self._unreleased():
            task = self._holds.holder_of(hold)
            if hooks.loop_of(task) is loop and self._is_in_progress(hold):
                hold.is_over = True

    def _judge(self, is_due: Callable[[Owner], bool], when: str) -> None:
        watches, reported = self._judging(), set()
        with self.session.convicting:
            for hold, name, _ in self._unreleased():
                due = [owner for owner in hold.owners or () if owner.watch in watches and is_due(owner)]
                if not due or self._is_in_progress(hold):
                    continue
                taker = hold.lines[0]
                details = Details(names.Target(taker.function, False), name)
                for owner in due:
                    # Many permits that one line took from one semaphore are one leak.
                    if (key := (owner, hold.account.serial, taker.code, taker.offset)) not in reported:
                        reported.add(key)
                        findings.add(
                            owner, hold, findings.fields_of(self.name, hold, details, owner) | {"judged": when}
                        )
                    hold.release(owner.watch)

    def _is_in_progress(self, hold: LockHold) -> bool:
        """Whether the call that took the lock may still be running."""
        if (coroutine := hooks.coroutine_of(self._holds.holder_of(hold))) is None:
            return False
        if getattr(coroutine, "cr_running", False):
            idents = (get_ident(), *stacks.of_other_threads())
            frames = [frame for ident in idents for frame in stacks.of_thread(ident)]
        else:
            frames = stacks.of_coroutine(coroutine)
        return any(frame.f_code is hold.lines[0].code for frame in frames)
