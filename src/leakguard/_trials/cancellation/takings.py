"""What a call can take and must give back: state, a task, a process, a resource or a loan."""

import enum
from typing import Any

from leakguard._core.kind import Lender, Living, Loan
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._cpython.places import Place
from leakguard._kinds.lock import Locks
from leakguard._trials.cancellation import hooks
from leakguard._trials.cancellation.state import ReachedState, Slot


class Duty(enum.Enum):
    """Why a call must give something back when it is cancelled. An uninterrupted run shows which applies."""

    GIVES_BACK = enum.auto()
    WAITS_FOR = enum.auto()  # a task or process that it also stops or waits for, so it must not even run on
    RETURNS = enum.auto()
    ENTERS = enum.auto()  # `__aenter__` takes it, and `__aexit__` gives it back


class Taking:
    """One thing that one call has taken."""

    identity: object  # the same for each call that has a share in it
    name: tuple[object, ...]  # the same in every run
    place: Place  # the line that took it
    own_line: Place | None = None  # the call's own line at the time, which may have called that one
    subject: object = None  # the object that the user's code sees

    def is_out(self) -> bool:
        """Whether it has not been given back by anyone."""
        raise NotImplementedError

    def words(self) -> str:
        """A phrase that ends in a verb, to which the line can be added."""
        raise NotImplementedError

    def is_among(self, objects: dict[int, object]) -> bool:
        return self.subject is not None and id(self.subject) in objects


class StateTaking(Taking):
    def __init__(self, state: ReachedState, slot: Slot, before: float, after: float, place: Place) -> None:
        self.identity, self.place = slot, place
        self.label, self.attribute = state.label(slot), slot.attribute
        self.is_added_entry = slot.sort == "entry" and after > before
        self.name = "state", self.label, slot.sort
        self._state, self._slot, self._before, self._after = state, slot, before, after

    def is_out(self) -> bool:
        """A flag that has gone on to a third value was changed on purpose."""
        now = self._state.number(self._slot)
        return now == self._after if self._slot.sort == "flag" else now != self._before

    def is_among(self, objects: dict[int, object]) -> bool:
        """Whether it is an element or a value that the call took out of its container."""
        is_gone = self._after < self._before and bool(self._slot.entry)
        return is_gone and (self._slot.entry[-1] in objects or self._before in objects)

    def words(self) -> str:
        is_more = self._after > self._before
        match self._slot.sort:
            case "counter":
                return f"the counter {self.label}, {'raised' if is_more else 'lowered'}"
            case "flag":
                return f"the flag {self.label}, {'set' if self._after else 'cleared'}"
            case "lock":
                return f"the lock {self.label}, taken"
        return f"an entry in {self.label}, added" if self._after else f"an entry of {self.label}, taken out"


class Started(Taking):
    """A task, a child process or a resource."""

    def __init__(self, kind: Living[Any], origin: Origin, place: Place, parent: "Started | None") -> None:
        self.kind, self.origin, self.place, self.parent = kind, origin, place, parent
        thing: Any = origin()
        self.thing = thing  # held, since collecting it would hide it
        self.identity, self._function = origin.serial, kind.target(origin, self.thing).function
        self.name = kind.name, self._function, place.code.co_filename, place.offset
        self.subject = thing.thing() if kind.name == "resource" else self.thing
        self.is_shielded: bool = parent is not None and parent.is_shielded
        self.is_waited_for = kind.name == "process"

    def is_stopped(self) -> bool:
        """Whether someone has cancelled or killed it, whatever it then did."""
        if self.kind.name == "task":
            return bool(self.thing.cancelling() or self.thing.cancelled())
        return self.kind.name == "process" and self.thing.pid in hooks.SIGNALLED

    def is_out(self) -> bool:
        return not self.is_stopped() and self.kind.is_live(self.origin, self.thing)

    def is_lent(self) -> bool:
        """Whether it is a pool's. The pool then refers to it, but will never take it back unasked."""
        return isinstance(self.kind, Lender) and any(loan.lines == self.origin.lines for loan in self.kind.loans())

    def is_among(self, objects: dict[int, object]) -> bool:
        if self.kind.name == "process":
            return any(type(each) is int and each == self.thing.pid for each in objects.values())
        return super().is_among(objects)

    def words(self) -> str:
        if self.kind.name == "resource":
            return f"the resource {self._function}, opened"
        return f"the {self.kind.name} {self._function}, started"


class Borrowed(Taking):
    """A lock or a permit. A pooled connection is a resource."""

    def __init__(self, session: Session, loan: Loan, place: Place, label: str | None, before: int) -> None:
        self.identity, self.place = key_of(loan), place
        self.is_direct = place is loan.lines[0]  # no library took it for its own ends
        self.name = "loan", loan.noun, place.code.co_filename, place.offset
        self._session, self._loan, self._label, self._before = session, loan, label, before

    def is_out(self) -> bool:
        return sum(key_of(loan) == self.identity for loan in loans(self._session)) > self._before

    def words(self) -> str:
        source = names.class_name(type(self._loan.source))
        if self._loan.noun == "lock":
            return f"the lock {self._label}, taken" if self._label else f"a lock ({source}), taken"
        return f"a permit of {self._label}, taken" if self._label else f"a permit ({source}), taken"


def loans(session: Session) -> list[Loan]:
    """Those of locks and semaphores. A `threading.Lock` is read as state."""
    return list(session.kind(Locks).recorded_loans())


def key_of(loan: Loan) -> tuple[object, ...]:
    return id(loan.source), id(loan.holder), *((id(line.code), line.offset) for line in loan.lines[:3])
