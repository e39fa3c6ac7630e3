"""Records who holds each lock, and the line that took it."""

import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from leakguard._core.kind import Loan
from leakguard._core.ledger import Origin, Table
from leakguard._core.origins import Origins
from leakguard._cpython import trio
from leakguard._cpython.real import get_ident, running_loop
from leakguard._cpython.tasks import current_task
from leakguard._kinds.lock import hooks

# A semaphore that is never released would otherwise cost memory for as long as it is used.
_MOST_HOLDERS, _MOST_EACH = 10_000, 100


class LockHold(Origin):
    """One `acquire` that has not been released. It refers weakly to the lock."""

    __slots__ = ("account", "holder", "is_over", "noun")

    account: "LockAccount"
    holder: weakref.ref[Any] | int  # the task or thread, or the task's serial; 0 if it is unknown
    noun: str
    is_over: bool  # it is released, or it is known to be no leak


class LockAccount(Origin):
    """The holds on one lock, by holder, oldest first. It lasts as long as the lock."""

    __slots__ = ("holds", "is_exclusive", "is_shared")

    holds: dict[int, list[LockHold]]
    is_exclusive: bool  # a lock, and not a semaphore
    is_shared: bool  # one task or thread has released what another took, so whose permits are left is a guess


class LockHolds:
    """Any thread may call it. It takes no lock itself, and each change is one step of a dict or a list."""

    def __init__(self, origins: Origins, on_taken: Callable[[LockHold, FrameType], None]) -> None:
        self._origins, self._on_taken = origins, on_taken
        self._accounts: Table[LockAccount] = Table()

    def taken(self, lock: object, noun: str, caller: FrameType) -> None:
        hold, loop = LockHold(lock), running_loop()
        key, holder = self._acting(loop)
        hold.holder, hold.noun, hold.is_over = holder, noun, False
        self._origins.sites.note(hold, caller, loop, loop is not None)
        if not hold.lines and isinstance(holder, Origin) and holder.parent:
            # This task runs nothing but `acquire`, as under `wait_for` on Python 3.11. Its creator gets the lock.
            key = hold.holder = holder.parent
            hold.lines = holder.lines
        if (account := self._accounts.of(lock)) is None:
            account = LockAccount.without_site(lock, None)
            account.holds, account.is_exclusive, account.is_shared = {}, noun == "lock", False
            self._accounts.add(id(lock), account)
        elif (holds := account.holds) and account.is_exclusive and key not in holds:
            self._end_all(account)  # it was released where we could not see it
        elif len(holds) > _MOST_HOLDERS:
            account.holds = dict([*holds.copy().items()][_MOST_HOLDERS // 2 :])
        hold.account = account
        stack = account.holds.setdefault(key, [])
        stack.append(hold)
        del stack[:-_MOST_EACH]
        self._on_taken(hold, caller)

    def released(self, lock: object, count: int = 1) -> None:
        if (account := self._accounts.of(lock)) is None or not (holds := account.holds):
            return
        key = None if account.is_exclusive else self._acting(running_loop())[0]
        try:
            while count > 0 and holds:
                if key is None or key not in holds:
                    key = next(iter(holds))
                    account.is_shared = not account.is_exclusive
                (stack := holds[key]).pop().is_over = True
                if not stack:
                    del holds[key]
                count -= 1
        except (LookupError, StopIteration, RuntimeError):
            pass  # another thread has released the same hold

    def keeping(self, lock: object) -> Callable[[], None]:
        """Returns a function to call once the lock has been released and taken again. It restores the present hold."""
        if (account := self._accounts.of(lock)) is None:
            return lambda: None
        kept = {key: stack.copy() for key, stack in account.holds.items()}
        account.holds = {}  # so the release does not end them

        def restore() -> None:
            # A task that is closed while it waits does not take the lock again.
            if self._acting(running_loop())[0] in account.holds or not (account.holds or hooks.is_free(account())):
                self._end_all(account)
                account.holds = kept
            else:
                _end(kept)

        return restore

    def _end_all(self, account: LockAccount) -> None:
        holds, account.holds = account.holds, {}
        _end(holds)

    def _acting(self, loop: object) -> tuple[int, weakref.ref[Any] | int]:
        """A key for the running task or thread, and a reference to it."""
        task = trio.current_task() if loop is None else current_task(loop)
        if (origin := self._origins.tasks.of(task)) is not None:
            return origin.serial, origin
        holder = hooks.thread_of(get_ident()) if task is None else task
        return -id(holder), (0 if holder is None else weakref.ref(holder))

    def holder_of(self, hold: LockHold) -> Any:
        """None if it has been collected."""
        if isinstance(serial := hold.holder, int):
            return next((each() for each in self._origins.tasks.since(serial - 1) if each.serial == serial), None)
        return serial()

    def loans(self) -> Iterator[Loan]:
        by_serial: dict[int, Origin] = {}
        for account in self._accounts.everything():
            if not account.holds or (lock := account()) is None or hooks.is_free(lock):
                continue
            for hold in [hold for stack in account.holds.copy().values() for hold in stack]:
                if isinstance(serial := hold.holder, int):
                    by_serial = by_serial or {each.serial: each for each in self._origins.tasks.everything()}
                    holder = by_serial[serial]() if serial in by_serial else None
                else:
                    holder = serial()
                yield Loan(lock, hold.noun, holder, hold.lines)


def _end(holds: dict[int, list[LockHold]]) -> None:
    for stack in holds.copy().values():
        for hold in stack:
            hold.is_over = True
