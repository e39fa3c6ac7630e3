"""The protocols of kinds. The judge, the monitor and the wait report know kinds only through these."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple

from leakguard._core.ledger import AnyOrigin, Origin, Owner, Owners, Table, Watch
from leakguard._cpython.names import Target
from leakguard._cpython.places import Place


class Details(NamedTuple):
    """What a report says of one thing, apart from its origin."""

    target: Target
    name: str | None = None
    stack: Sequence[Place] = ()
    waiting_on: str | None = None
    likely_fix: str | None = None
    more: dict[str, Any] | None = None  # further fields of `Leak`
    includes: Sequence[Origin] = ()  # parts of this leak, which are not reported by themselves: a job's worker
    likeness: Hashable = None  # if set, equal for things whose details differ only in `name`


class Kind:
    """The lifecycle of every kind. One that reports events needs no more, and calls `findings.report`."""

    name: str

    def install(self) -> None:
        """Apply its patches, which the session undoes. A missing hook point may simply raise."""

    def opened(self, watch: Watch) -> None:
        """A watch has begun. Its `options` may concern this kind."""

    def closed(self, watch: Watch) -> None:
        """A watch has ended. The kind stays installed while any other is open, even one that does not want it."""

    def switching(self, owners: Owners) -> None:
        """The running test or fixture is about to change. `owners` answer for what has appeared without a hook."""

    def after_test(self, test: Owner) -> None:
        """A test is torn down, whatever its scope. This is the last moment to make it an error."""

    def settle(self, is_due: Callable[[Owner], bool], loop: Any, when: str) -> None:
        """The grace is over for these owners, on `loop` alone if it is given. Report what needs no grace."""

    def conclude(self, nobody: Owner) -> None:
        """A whole run is about to get its last verdict. Check for what has bypassed the hooks."""


class Living(Kind, Generic[AnyOrigin]):
    """A kind of thing that starts and ends. Each goes in `table` as it starts. No question changes a verdict."""

    def __init__(self) -> None:
        self.table: Table[AnyOrigin] = Table()

    def since(self, serial: int) -> Iterable[AnyOrigin]:
        """The candidates for a verdict that are newer than `serial`."""
        return self.table.since(serial) if self.table.origins else ()

    def existing(self) -> Iterable[tuple[Any, AnyOrigin]]:
        """All that exist now, each with a blank origin if nobody saw it start. It needs no `install`."""
        return ()

    def is_live(self, origin: AnyOrigin, thing: Any) -> bool:
        raise NotImplementedError

    def loop_of(self, origin: AnyOrigin, thing: Any) -> object:
        """The loop whose shutdown would hide it."""
        return None

    def target(self, origin: AnyOrigin, thing: Any) -> Target:
        raise NotImplementedError

    def describe(self, origin: AnyOrigin, thing: Any) -> Details | None:
        """None if it turns out to be no leak."""
        return Details(self.target(origin, thing))

    def diagnose(self, things: list[Any]) -> dict[int, dict[str, Any]]:
        """Fields that can only be worked out for all the leaks together, by each thing's id."""
        return {}

    def ending(self, origin: AnyOrigin, thing: Any, *, claim: bool) -> str | None:
        """How a suspect ended: its exception's text, "" if it had none, or None if it was cancelled.

        `claim` marks the exception as retrieved.
        """
        return ""


class Waker:
    """What the grace and the sweep ask of a kind whose things can wake or replace a suspect."""

    def asleep(self, deadline: float, since: int) -> Callable[[], bool] | None:
        """If none can wake a suspect newer than `since` before `deadline`: a check that this still holds."""
        return lambda: True

    def finished_on(self, loop: object, since: int) -> Iterable[Owners]:
        """The owners of those that have finished and that a done callback on `loop` may continue, newest first."""
        return ()

    def delivering(self, since: int) -> Iterable[object]:
        """The loops to which another thread is about to pass a result."""
        return ()

    def holds_up(self, loop: object) -> bool:
        """Whether a runner would wait for one after its sweep of `loop`."""
        return False

    def abandon(self, loop: Any) -> list[str]:
        """Keep the runner from waiting for those. Returns their functions."""
        return []


class Loan(NamedTuple):
    """Something that was taken and has not been given back. It holds live objects, so do not keep it."""

    source: object  # what others wait for: the lock, semaphore or pool
    noun: str  # "lock", "permit", "connection"
    holder: object  # the task or thread that took it; None if that has been collected
    lines: tuple[Place, ...]  # where it was taken: the innermost line of a user's or library's code, then its callers


class Lender:
    """A kind that knows who holds what others may be waiting for."""

    def loans(self) -> Iterable[Loan]:
        """May be called from any thread."""
        raise NotImplementedError
