"""What is known of each resource, and which of them holds which."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from leakguard._core.ledger import Origin
from leakguard._cpython import names


def _nothing() -> None:
    return None


class Resource:
    """Stands for something that must be closed, and outlives it while anything that it held is left.

    This class is for an instance that is open until one of its closing methods runs.
    """

    origin: Origin
    name: str | None = None
    holder: "Resource | None" = None
    own_loop: Callable[[], Any] = staticmethod(_nothing)
    closed = False
    lost = False  # it was collected unclosed

    def __init__(self, thing: object) -> None:
        self.target = names.Target(names.class_name(type(thing)), True)
        self.thing: Callable[[], Any] = weakref.ref(thing) if type(thing).__weakrefoffset__ else _nothing
        self._held: weakref.WeakValueDictionary[int, Resource] | None = None

    def hold(self, other: "Resource") -> None:
        if self._held is None:
            self._held = weakref.WeakValueDictionary()
        other.holder, self._held[id(other)] = self, other

    def held(self) -> list["Resource"]:
        return [each for ref in self._held.valuerefs() if (each := ref()) is not None] if self._held else []

    def can_hold(self, other: "Resource") -> bool:
        """Whether `other` becomes part of it by being opened in one of its methods."""
        return True

    def forget(self) -> None:
        """The thing is being collected."""
        self.thing = _nothing

    def is_open(self) -> bool:
        return self.lost or not self.closed

    def holders(self) -> Iterator["Resource"]:
        """Innermost first."""
        holder = self.holder
        while holder is not None:
            yield holder
            holder = holder.holder

    def outermost(self) -> "Resource":
        """What it counts under, given that it is open."""
        return [self, *(holder for holder in self.holders() if holder.is_open())][-1]

    def loop(self) -> Any:
        """Its own, or else that of the newest open thing that it holds."""
        held = (each.loop() for each in reversed(self.held()) if each.is_open())
        return self.own_loop() or next(filter(None, held), None)


class Queried(Resource):
    """One that can be asked whether it is open: a loop, a server or a session."""

    def __init__(self, thing: object, ask: Callable[[Any], bool]) -> None:
        super().__init__(thing)
        self.ask = ask

    def can_hold(self, other: Resource) -> bool:
        return False

    def is_open(self) -> bool:
        return self.lost or (not self.closed and (thing := self.thing()) is not None and self.ask(thing))


class Transport(Queried):
    local: str | None = None  # its own address


class Pool(Resource):
    """A client that is open for as long as it holds an open connection."""

    def can_hold(self, other: Resource) -> bool:
        return isinstance(other, Pool | Transport)

    def is_open(self) -> bool:
        return self.lost or (not self.closed and any(each.is_open() for each in self.held()))


def answers_for_loss(resource: Resource) -> Resource | None:
    """What to report when `resource` is collected unclosed. None if a client that lives on has dropped a connection."""
    pools = [holder for holder in resource.holders() if isinstance(holder, Pool)]
    if pools and pools[-1].thing() is not None:
        return None
    return [resource, *(each for each in resource.holders() if each.thing() is None and not each.closed)][-1]
