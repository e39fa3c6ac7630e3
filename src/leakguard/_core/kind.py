"""What a kind provides. The judge knows kinds only through this."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from leakguard._core.ledger import AnyOrigin, Origin, Owner, Owners, Table, Watch
from leakguard._cpython.names import Target
from leakguard._cpython.places import Place

if TYPE_CHECKING:
    from leakguard._core.session import Session


class Details(NamedTuple):
    """What a report says of one thing, apart from its origin. `more` holds further fields of `Leak`."""

    target: Target
    name: str | None = None
    stack: Sequence[Place] = ()
    waiting_on: str | None = None
    likely_fix: str | None = None
    more: dict[str, Any] | None = None
    stands_for: Origin | None = None  # is reported with it, and not again: a job's worker


class Kind(Generic[AnyOrigin]):
    """A kind of event needs only `install`, and calls `findings.report`. What lives goes in `table` as it starts."""

    name: str
    foreseeable = True  # it can end only through code that runs in this interpreter
    on_loops = True  # `loop_of` may name a loop
    collectable = True  # collecting garbage may end it, as when a dropped pool dismisses its workers
    comes_first = False  # it is judged before the other kinds, since one of theirs may be part of it

    def __init__(self, session: "Session") -> None:
        self.session = session
        self.table: Table[AnyOrigin] = Table(session)

    def install(self) -> None:
        """Apply its patches. A missing hook point may simply raise."""

    def uninstall(self) -> None:
        """Undo what the patches did to users' objects. The session undoes the patches."""

    # Looking. None of these changes a verdict, so they can be repeated.

    def since(self, serial: int) -> Iterable[AnyOrigin]:
        return self.table.since(serial) if self.table.origins else ()

    def existing(self) -> Iterable[tuple[Any, AnyOrigin]]:
        """All that exist now, each with an origin that is made up if nobody saw it start. It needs no `install`."""
        return ()

    def identity(self, thing: Any) -> Any:
        """What tells it from others in two snapshots: a number, or an object that can be weakly referenced."""
        return thing

    def is_caller(self, thing: Any) -> bool:
        """Whether it is what is running this call."""
        return False

    def is_live(self, origin: AnyOrigin, thing: Any) -> bool:
        """Whether it would be a leak if it were judged now."""
        raise NotImplementedError

    def is_running(self, origin: AnyOrigin, thing: Any) -> bool:
        """Whether snapshots and monitors list it. They also list some that are never leaks."""
        return self.is_live(origin, thing)

    def target(self, origin: AnyOrigin, thing: Any) -> Target:
        raise NotImplementedError

    def describe(self, origin: AnyOrigin, thing: Any) -> Details | None:
        """None if, on a closer look, it is no leak."""
        return Details(self.target(origin, thing))

    def likeness(self, thing: Any) -> tuple[Hashable, str] | None:
        """A key that is equal where descriptions differ only in name, and its name. None if that is not cheap."""
        return None

    def diagnose(self, things: list[Any]) -> dict[int, dict[str, Any]]:
        """Fields that can only be worked out for all the leaks together, by each thing's id."""
        return {}

    def loop_of(self, origin: AnyOrigin, thing: Any) -> object:
        """The loop whose shutdown would hide it."""
        return None

    def can_straggle(self, origin: AnyOrigin) -> bool:
        """Whether it is worth a word that this outlived its test, though it ended before its verdict."""
        return True

    # Moments in a run.

    def opened(self, watch: Watch) -> None:
        """A watch has begun. Its `options` may concern this kind."""

    def closed(self, watch: Watch) -> None:
        """A watch has ended. The kind stays installed while any other is open, even one that does not want it."""

    after_test: Callable[[Owner], None] | None = None
    """Called with each test once it is torn down, whatever its scope: the last moment to make that test an error."""

    census: Callable[[Owners], None] | None = None
    """For what passes no patch: put the newcomers down to these owners. Called as each test or fixture hands over."""

    def settle(self, is_due: Callable[[Owner], bool], loop: object, when: str) -> None:
        """The grace is over for these owners, on `loop` alone if it is given. Report what needs no grace."""

    def conclude(self, nobody: Owner) -> None:
        """A whole run is about to get its last verdict. Look for what has bypassed the hooks."""

    # The grace.

    def follow(self, origin: AnyOrigin, thing: Any) -> None:
        """It has become a suspect, so `ending` may be asked for."""

    def ending(self, origin: AnyOrigin, thing: Any, *, claim: bool) -> str | None:
        """How a suspect ended: its exception's text, "" if it had none, or None if it was cancelled.

        With `claim`, it would never have raised but for the grace, so nobody else need hear of that.
        """
        return ""

    def was_cancelled(self, thing: Any) -> bool:
        """Whether someone has asked it to end, whatever it then did."""
        return False

    def asleep(self, deadline: float) -> Callable[[], bool] | None:
        """If none of this kind can wake a suspect before `deadline`: a check that this is still so."""
        return lambda: True

    def is_beyond_help(self, origin: AnyOrigin, thing: Any, seconds: float) -> bool:
        """Whether nothing on its loop can end it within `seconds`, though the loop may have sockets to watch."""
        return False

    def can_act_unseen(self) -> bool:
        """Whether one may change this process's memory from outside, so that only real time shows what follows."""
        return False

    def finished_on(self, loop: object, since: int) -> Iterable[Owners]:
        """The owners of those that have finished and that a done callback on `loop` may continue, newest first."""
        return ()

    def delivering(self, since: int) -> Iterable[object]:
        """The loops to which another thread is about to bring the result of one."""
        return ()

    def holds_up(self, loop: object) -> bool:
        """Whether a runner would wait for one after its sweep of `loop`."""
        return False

    def abandon(self, loop: Any) -> None:
        """Keep the runner from waiting for those."""
