"""What is known of each resource, and which of them holds which."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from leakguard._core.ledger import Origin
from leakguard._cpython import names


def _nothing() -> None:
    return None


def _never(thing: object) -> bool:
    return False


class Resource:
    """Stands for something that must be closed, and outlives it while anything that it held is left.

    The base class is for an instance that is open until one of its closing methods runs.
    """

    origin: Origin
    opener: Origin | None = None  # of the task or thread that opened it
    parts: tuple[Origin, ...] = ()  # the tasks, threads and so on that it started for itself
    name: str | None = None
    holder: "Resource | None" = None
    own_loop: Callable[[], Any] = staticmethod(_nothing)
    closed = False
    collected = False
    lost = False  # it was collected unclosed

    def __init__(self, thing: object, fix: str | None, function: str | None = None) -> None:
        """`fix` is the call that closes it. `function` replaces the name of its class in reports."""
        self.target, self.fix = names.Target(function or names.class_name(type(thing)), True), fix
        self._reference = weakref.ref(thing) if type(thing).__weakrefoffset__ else None
        self._held: weakref.WeakValueDictionary[int, Resource] | None = None

    def thing(self) -> Any:
        """None once it is collected, or if its class has no weak references."""
        return None if self._reference is None or self.collected else self._reference()

    def is_gone(self) -> bool:
        """The collector clears the weak references to a whole cycle before it runs the first finaliser."""
        return self.collected or (self._reference is not None and self._reference() is None)

    def on_loop(self, loop: object) -> None:
        """It can be closed only on this loop, if there is one, so it is judged before that closes."""
        if loop is not None:
            self.own_loop = weakref.ref(loop)

    @classmethod
    def can_hold(cls, other: "Resource") -> bool:
        """Whether `other` becomes part of it by being opened in one of its methods."""
        return True

    def hold(self, other: "Resource") -> None:
        other.holder = self
        self._add_held(other)

    def _add_held(self, other: "Resource") -> None:
        if self._held is None:
            self._held = weakref.WeakValueDictionary()
        self._held[id(other)] = other

    def held(self) -> Iterator["Resource"]:
        """Newest first."""
        references = reversed(self._held.valuerefs()) if self._held else ()
        return (each for reference in references if (each := reference()) is not None and each.parent() is self)

    def parent(self) -> "Resource | None":
        return self.holder

    def holders(self) -> Iterator["Resource"]:
        """Innermost first."""
        holder = self.parent()
        while holder is not None:
            yield holder
            holder = holder.parent()

    def is_unclosed(self, thing: Any) -> bool:
        """Whether it is open on its own account, whatever it holds."""
        return not self.closed

    def is_open(self) -> bool:
        return self.lost or self.is_unclosed(self.thing())

    def covers_held(self) -> bool:
        """Whether it is open, given that something which it holds is."""
        return self.is_open()

    def outermost(self) -> "Resource":
        """What it counts under, given that it is open."""
        return [self, *(holder for holder in self.holders() if holder.covers_held())][-1]

    def blamed_for_loss(self) -> "Resource | None":
        """What to report if it is collected unclosed. None if a client that lives on has dropped a connection."""
        clients = [holder for holder in self.holders() if isinstance(holder, Client)]
        if clients and not clients[-1].is_gone():
            return None
        # The other end of a connection may have been closed. If it was not, its own finaliser reports it.
        gone = (each for each in self.holders() if each.is_gone() and not each.closed and type(each) is not Transport)
        return [self, *gone][-1]

    def loop(self) -> Any:
        """Its own, or else that of the newest open thing that it holds."""
        return self.own_loop() or next(filter(None, (each.loop() for each in self.held() if each.is_open())), None)

    def all_parts(self) -> list[Origin]:
        return [*self.parts, *(part for each in self.held() for part in each.all_parts())]


class Queried(Resource):
    """One that can be asked whether it is open, such as a loop, a server or an aiohttp session."""

    def __init__(
        self, thing: object, fix: str | None, ask: Callable[[Any], object] = _never, function: str | None = None
    ) -> None:
        super().__init__(thing, fix, function)
        self.ask = ask

    @classmethod
    def can_hold(cls, other: Resource) -> bool:
        return False

    def is_unclosed(self, thing: Any) -> bool:
        return not self.closed and thing is not None and bool(self.ask(thing))


class Transport(Queried):
    local: str | None = None  # the addresses of its two ends
    peer: str | None = None


class Client(Queried):
    """Keeps connections for later calls. It is also open for as long as one of them is."""

    @classmethod
    def can_hold(cls, other: Resource) -> bool:
        return type(other) in (Client, PoolSlot, Transport)

    def is_open(self) -> bool:
        return super().is_open() or (not self.closed and any(each.is_open() for each in self.held()))

    def covers_held(self) -> bool:
        return self.lost or not self.closed


class PoolSlot(Client):
    """A pool's place for one connection. It counts under the borrower while that is lent, and else under the pool."""

    checkout: "Checkout | None" = None

    def parent(self) -> Resource | None:
        return self.holder if self.checkout is None or self.checkout.is_returned() else self.checkout

    def is_unclosed(self, thing: Any) -> bool:
        return self.holder is not None and super().is_unclosed(thing)


class Checkout(Queried):
    """A connection that was taken from a pool. It is open until it is given back."""

    pool: Callable[[], object] = staticmethod(_nothing)
    borrower: Callable[[], object] = staticmethod(_nothing)  # the task or thread
    stranded = False  # its pool was terminated meanwhile, so the connection no longer shows that it is lent

    def take(self, slot: PoolSlot) -> None:
        slot.checkout = self
        self._add_held(slot)

    def is_unclosed(self, thing: Any) -> bool:
        return not self.closed if self.stranded else super().is_unclosed(thing)

    def is_returned(self) -> bool:
        return not self.is_open() and (self.closed or not self.is_gone())

    def blamed_for_loss(self) -> Resource | None:
        return super().blamed_for_loss() or self


class OrmSession(Client):
    """Takes a connection from a pool at its first query, and keeps it until it commits, rolls back or closes."""

    @classmethod
    def can_hold(cls, other: Resource) -> bool:
        return type(other) is Checkout


class Stream(Queried):
    """A response or websocket. It counts under its client only if that is a leak of the same test or fixture."""

    client: Resource | None = None

    def parent(self) -> Resource | None:
        client = self.client
        is_same_leak = client and self.origin.owners and client.origin.blamed == self.origin.blamed and client.is_open()
        return client if is_same_leak else self.holder

    def blamed_for_loss(self) -> Resource | None:
        return self
