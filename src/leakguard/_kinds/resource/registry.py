"""Notes each resource as it is opened, finds what holds it, and reports one that is collected unclosed."""

import functools
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from leakguard._core.kind import Living
from leakguard._core.ledger import Origin, Owners, next_serial
from leakguard._core.session import Session
from leakguard._cpython.real import running_loop
from leakguard._cpython.tasks import current_task
from leakguard._kinds.resource import classes
from leakguard._kinds.resource.classes import RAISED, CallEnded
from leakguard._kinds.resource.hooks import callers
from leakguard._kinds.resource.resources import Client, PoolSlot, Resource

MakeResource = Callable[[Any], Resource]


class Registry:
    """Holds each `Resource` by the id of its real thing, until that is collected."""

    def __init__(self, session: Session, kind: Living[Origin]) -> None:
        self.session, self._kind = session, kind
        self.classes = classes.ClassPatches(session.patches)
        self._known: dict[int, Resource] = {}
        self._deaths: dict[int, weakref.ref[Any]] = {}  # for compiled things, which can be given no finaliser
        self._watched: dict[type, tuple[type[Resource], MakeResource]] = {}
        self._sorts: tuple[type[Resource], ...] = ()  # each of those once
        self._qualnames: set[str] = set()  # of the watched classes, their bases and their subclasses

    def of(self, thing: object) -> Resource | None:
        return self._known.get(id(thing))

    def everything(self) -> list[Resource]:
        return list(self._known.copy().values())

    # Classes.

    def watch(self, cls: type, sort: type[Resource], make: MakeResource) -> None:
        """Note each instance of `cls` or a subclass as it is constructed. `make` returns a `sort`."""
        if cls not in self._watched or self._watched[cls][0] is not Resource:  # a class that the user names is stricter
            self._watched[cls] = sort, make
            self._sorts = tuple({*self._sorts, sort})
        self.classes.with_subclasses(cls, self.watch_member)

    def watch_member(self, cls: type) -> None:
        self._qualnames.update(base.__qualname__ for base in cls.__mro__)
        self.classes.on_call(cls, "__init__", self._constructing)
        self.watch_collection(cls)

    def watch_collection(self, cls: type) -> None:
        self.classes.on_call(cls, "__del__", self._collecting)

    def _how_watched(self, instance: object) -> tuple[type[Resource], MakeResource] | None:
        found = [self._watched[cls] for cls in type(instance).__mro__ if cls in self._watched]
        return next((each for each in found if each[0] is Resource), found[0]) if found else None

    # Starts.

    def _constructing(self, instance: object, *_: object) -> CallEnded | None:
        if id(instance) in self._known or (watched := self._how_watched(instance)) is None:
            return None  # a subclass's constructor has noted it
        self.note(instance, resource := watched[1](instance))

        def ended(result: object) -> None:
            if result is RAISED:
                resource.closed = True
            else:
                self._adopt_parts(resource, resource.origin)

        return ended

    def starting_parts(self, instance: object, *_: object) -> CallEnded | None:
        """A hook for a method in which a resource starts tasks or threads for itself."""
        if (resource := self.of(instance)) is None:
            return None
        start = self.session.origins.trace(Origin, resource)
        return lambda result: self._adopt_parts(resource, start)

    def _adopt_parts(self, resource: Resource, start: Origin) -> None:
        """Make parts of what the same task or thread has started since `start`."""
        if next_serial() == start.serial + 1:
            return
        others = (kind for kind in self.session.living if kind is not self._kind)
        parts = [each for kind in others for each in kind.table.since(start.serial) if each.parent == start.parent]
        resource.parts = (*(part for part in resource.parts if part() is not None), *parts)
        if type(resource) is PoolSlot:  # a connection's thread belongs to whoever made the pool, not to its first user
            for part in parts:
                part.owners = part.owners and self._handed_over(part.owners, (resource.holder or resource).origin)

    def _handed_over(self, owners: Owners, to: Origin) -> Owners:
        """`owners`, replaced by those of `to` in each watch that reports resources."""
        kept = [owner for owner in owners if self._kind.name not in owner.watch.kinds]
        return (*kept, *(owner for owner in to.owners or () if self._kind.name in owner.watch.kinds))

    def note(self, thing: object, resource: Resource, frame: FrameType | None = None) -> None:
        """This stack is opening `thing`, from `frame` outward."""
        origins = self.session.origins
        resource.origin = origin = origins.trace(Origin, resource, frame)
        if (frame := callers.outside_greenlet()) is not None:
            outside = origins.trace(Origin, resource, frame)
            origin.lines, origin.heritage = origin.lines + outside.lines, outside.heritage
        task = None if (loop := running_loop()) is None else current_task(loop)
        resource.opener = origins.of_this_thread() if task is None else origins.tasks.of(task)
        if origin.owners is not None and any(sort.can_hold(resource) for sort in self._sorts):
            self._find_holder(resource)
        self.add(thing, resource)

    def add(self, thing: object, resource: Resource) -> None:
        self._known[id(thing)] = resource
        self._kind.table.add(id(resource), resource.origin)

    def remove(self, thing: object) -> None:
        """From now on it is no loss if `thing` is collected."""
        self._known.pop(id(thing), None)

    def receivers(self) -> Iterator[object]:
        """The instances whose methods are running, innermost first. All those of watched classes are among them."""
        return callers.receivers(self.session.origins.tasks, self._qualnames)

    def _find_holder(self, resource: Resource) -> None:
        for receiver in self.receivers():
            if (holder := self.of(receiver)) is not None:
                if holder.can_hold(resource):
                    holder.hold(resource)
                    return
            elif (how := self._how_watched(receiver)) and issubclass(how[0], Client) and how[0].can_hold(resource):
                resource.origin.owners = None  # it belongs to a client that is older than the first watch
                return

    def is_from_product(self, origin: Origin | None = None) -> bool:
        """Whether its innermost line of own code, or that of this stack, is product code."""
        origin = origin or self.session.origins.trace(Origin, self)
        files = [line.code.co_filename for line in (*origin.lines, *origin.heritage)]
        owns = {watch.own for watch in self.session.watches}
        return any(own.is_product(next(filter(own.holds, files), "")) for own in owns)

    # Ends.

    def closing(self, instance: object, *_: object) -> None:
        """A hook for a method that closes its instance."""
        if (resource := self.of(instance)) is not None:
            resource.closed = True

    def _collecting(self, thing: object, *_: object) -> None:
        if (resource := self._known.pop(id(thing), None)) is not None:
            self._collected(resource, was_open=resource.is_unclosed(thing))

    def watch_death(self, thing: object, is_open: Callable[[], bool]) -> None:
        """In place of a finaliser, for a compiled thing. `is_open` is asked after it has died."""
        self._deaths[id(thing)] = weakref.ref(thing, functools.partial(self._died, id(thing), is_open))

    def _died(self, key: int, is_open: Callable[[], bool], reference: object) -> None:
        self._deaths.pop(key, None)
        if (resource := self._known.pop(key, None)) is not None and self.session.patches.active:
            with self.session.contain:
                self._collected(resource, was_open=is_open())

    def _collected(self, resource: Resource, *, was_open: bool) -> None:
        resource.collected = True
        if was_open:
            self.lose(resource)
        if not isinstance(resource, Client):  # a client's connections may outlive it, and still count under it
            resource.closed = True

    def lose(self, resource: Resource) -> None:
        """Report it now, since it is about to vanish unclosed."""
        if resource.origin.owners is None or any(holder.origin.judged_by for holder in resource.holders()):
            return
        if (lost := resource.blamed_for_loss()) is not None:
            lost.lost = True
            self.session.judge.collected(self._kind, lost.origin, lost, "when it was garbage-collected unclosed")
