"""Transports, servers, loops, clients, pooled connections and instances of named classes that nobody closed."""

from collections.abc import Iterable, Iterator
from typing import Any

from leakguard._core.kind import Details, Kind, Lender, Living, Loan
from leakguard._core.ledger import Origin, Owner, Owners, Watch
from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._kinds.resource.hooks import clients, pools
from leakguard._kinds.resource.loops import LoopResources
from leakguard._kinds.resource.named import NamedClasses
from leakguard._kinds.resource.registry import Registry
from leakguard._kinds.resource.resources import Checkout, OrmSession, Resource


def kinds(session: Session) -> list[Kind]:
    return [Resources(session)]


def _next_step(resource: Resource) -> str | None:
    """An ORM session is reported where it was made, so its next step also names the query that took its connection."""
    if type(resource) is OrmSession and (owners := resource.origin.owners):
        watch = owners[0].watch
        checkouts = (each for each in resource.held() if type(each) is Checkout and not each.is_returned())
        for line in (line for checkout in checkouts for line in checkout.origin.lines):
            if watch.own.holds(line.code.co_filename):
                frame = watch.frames.of(line)
                return f"{resource.fix}, to give back the connection taken at {frame.file}:{frame.line}"
    return resource.fix


class Resources(Living[Origin], Lender):
    """The things in its table are `Resource`s. One that an open holder covers is not live itself."""

    name = "resource"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._registry = Registry(session, self)
        self._loops, self._named = LoopResources(self._registry), NamedClasses(self._registry)

    def install(self) -> None:
        self._loops.install()
        clients.install(self._registry)
        pools.install(self._registry)

    def opened(self, watch: Watch) -> None:
        for name in self._named_by(watch):
            self._named.add(name)

    def switching(self, owners: Owners) -> None:
        self._named.revisit()

    def conclude(self, nobody: Owner) -> None:
        for name in self._named_by(nobody.watch):
            self._named.check(name, nobody.watch)

    def _named_by(self, watch: Watch) -> tuple[str, ...]:
        return watch.options.resources if self.name in watch.kinds else ()

    def since(self, serial: int) -> Iterable[Origin]:
        """What is newer and open, each under its outermost holder, which may be older."""
        if not self.table.origins:
            return ()
        self._loops.note_accepted(self._newer(serial))
        heads = dict.fromkeys(each.outermost() for each in self._newer(serial) if each.is_open())
        return [head.origin for head in heads]

    def _newer(self, serial: int) -> list[Resource]:
        return [each for origin in self.table.since(serial) if origin.owners is not None and (each := origin())]

    def is_live(self, origin: Origin, thing: Resource) -> bool:
        return thing.lost or (thing.is_open() and thing.outermost() is thing)

    def loop_of(self, origin: Origin, thing: Resource) -> object:
        return thing.loop()

    def target(self, origin: Origin, thing: Resource) -> names.Target:
        return thing.target

    def diagnose(self, things: list[Resource]) -> dict[int, dict[str, Any]]:
        """Add to each one's parts the tasks that those have started in library code, as `wait_for` does on 3.11."""
        heads = {part.serial: each for each in things for part in each.all_parts()}
        for origin in self._session.origins.tasks.since(min(heads)) if heads else ():
            if origin.parent in heads and not any(line.alone for line in origin.lines):
                head = heads[origin.serial] = heads[origin.parent]
                head.parts += (origin,)
        return {}

    def describe(self, origin: Origin, thing: Resource) -> Details:
        includes = thing.all_parts()
        if self._is_part_of_opener(thing):
            includes.append(origin)
        # In `more`, since the call is right also where a library did the opening.
        more = {"likely_fix": (fix := _next_step(thing))}
        return Details(thing.target, thing.name, more=more, includes=includes, likeness=(thing.target.function, fix))

    def _is_part_of_opener(self, resource: Resource) -> bool:
        """Whether a leaked task or thread opened it. That is the bug, and stopping it may well close this."""
        if (opener := resource.opener) is None or not (owners := resource.origin.owners):
            return False
        if not set(owners) <= set(opener.blamed):
            return False
        if set(owners).isdisjoint(opener.owners or ()):
            return True  # it has been reported
        thing = None if resource.lost else opener()
        return thing is not None and any(
            kind.is_live(opener, thing) and all(kind.name in owner.watch.kinds for owner in owners)
            for kind in self._session.living
            if kind.table.of(thing) is opener
        )

    def loans(self) -> Iterator[Loan]:
        for each in self._registry.everything():
            if type(each) is Checkout and each.is_open() and (pool := each.pool()) is not None:
                yield Loan(pool, "connection", each.borrower(), each.origin.lines)
