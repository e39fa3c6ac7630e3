"""Transports, servers, loops, clients and instances of the user's named classes that nobody closed."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from leakguard._core.kind import Details, Kind, Living
from leakguard._core.ledger import Origin, Owner, Owners, Watch
from leakguard._core.session import Session
from leakguard._cpython import loops, names, stacks, transports
from leakguard._cpython.places import LOOP, role_of
from leakguard._cpython.real import getframe, running_loop
from leakguard._cpython.tasks import current_task
from leakguard._kinds.resource import classes, hooks
from leakguard._kinds.resource.resources import Pool, Queried, Resource, Transport, answers_for_loss

_COLLECTED = "when it was garbage-collected unclosed"


def kinds(session: Session) -> list[Kind]:
    return [Resources(session)]


class Resources(Living[Origin]):
    """The things in its table are `Resource`s."""

    name = "resource"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._classes = classes.Classes(session.patches)
        self._known: dict[int, Resource] = {}  # by the id of the real thing, until that is collected
        self._deaths: dict[int, weakref.ref[Any]] = {}  # for compiled things, which can be given no finaliser
        self._named: dict[str, type | None] = {}  # None until its module is imported
        self._sorts: dict[type, Callable[[Any], Resource]] = {}  # the classes whose instances are watched
        self._qualnames: set[str] = set()  # of those, their bases and their subclasses

    def install(self) -> None:
        self.session.loops.each_class(self._hook_loops)
        transports.hook_closers(self.session.patches, self._closing)
        for name, path in hooks.FINALISERS.items():
            self._when_defined(name, functools.partial(self._hook_finaliser, path))
        for name in hooks.POOLS:
            self._when_defined(name, functools.partial(self._watch_class, Pool))
        self._when_defined(hooks.SESSION, functools.partial(self._watch_class, _session))

    def opened(self, watch: Watch) -> None:
        for name in watch.options.resources if self.name in watch.kinds else ():
            if name not in self._named:
                self._named[name] = None
                self._when_defined(name, functools.partial(self._watch_named, name))

    def switching(self, owners: Owners) -> None:
        if self._named:
            self._classes.revisit()

    def conclude(self, nobody: Owner) -> None:
        for name in nobody.watch.options.resources if self.name in nobody.watch.kinds else ():
            if self._named[name] is None and not classes.may_be_imported_later(name, nobody.watch.own.root):
                nobody.watch.blind.add(f"the resource {name}, since no module that can be imported has such a class")

    # Hooks.

    def _when_defined(self, name: str, hook: Callable[[type], None]) -> None:
        seen = None

        def imported(module: ModuleType) -> None:
            nonlocal seen
            if (cls := classes.find(name, module)) is not None and cls is not seen:
                hook(seen := cls)

        for module in classes.modules_in(name):
            self.session.patches.when_imported(module, f"the resource {name}", imported)

    def _hook_loops(self, cls: type) -> None:
        patches = self.session.patches
        patches.after(cls, "__init__", self._loop_made)
        self._classes.on_collection(cls, self._collecting)
        transports.hook_openers(patches, cls, self._loop_opened)

    def _hook_finaliser(self, path: tuple[str, ...], cls: type) -> None:
        if hasattr(cls, "__del__"):
            self._classes.on_collection(cls, lambda holder: self._dropped(hooks.follow(path, holder)))

    def _watch_named(self, name: str, cls: type) -> None:
        self._named[name] = cls
        if classes.is_compiled(cls):
            self.session.patches.blind(f"the resource {name}, since it is compiled; name a class that wraps it")
        elif not classes.closers_of(cls):
            self.session.patches.blind(f"the resource {name}, since it has none of {', '.join(classes.CLOSERS)}")
        else:
            self._watch_class(_instance, cls)

    def _watch_class(self, sort: Callable[[Any], Resource], cls: type) -> None:
        def hook(member: type) -> None:
            self._qualnames.update(base.__qualname__ for base in member.__mro__)
            self._classes.on_init(member, self._constructing, self._constructed)
            self._classes.on_collection(member, self._collecting)
            if sort is _instance:
                self._classes.on_close(member, self._closed)

        if self._sorts.get(cls) is not _instance:  # naming a known client makes it stricter
            self._sorts[cls] = sort
        self._classes.each(cls, hook)

    # Starts.

    def _loop_made(self, result: None, args: tuple[Any, ...], kwargs: object) -> None:
        loop = args[0]
        # A runner makes one for every test, so its loops are left out at once.
        if self.session.origins.trace(Origin, loop).owners and not transports.is_implicit_loop(getframe(1)):
            self._note(loop, Queried(loop, loops.is_idle))  # one that is running is part of its thread

    def _loop_opened(self, loop: Any, thing: Any) -> None:
        self._note(thing, self._on_loop(loop, thing))

    def _on_loop(self, loop: Any, thing: Any) -> Resource:
        resource: Resource
        if transports.is_server(thing):
            resource = Queried(thing, transports.is_open)
            resource.name = transports.address(thing, "sockname")
        else:
            resource = Transport(thing, transports.is_open)
            resource.local = transports.address(thing, "sockname")
            resource.name = transports.address(thing, "peername") or resource.local
        resource.own_loop = weakref.ref(loop)
        if classes.is_compiled(type(thing)):
            descriptor = transports.Descriptor(thing) if type(resource) is Transport else None
            self._deaths[id(thing)] = weakref.ref(thing, functools.partial(self._died, id(thing), descriptor))
        else:
            self._classes.on_collection(type(thing), self._collecting)
        return resource

    def _constructing(self, instance: object) -> bool:
        if id(instance) in self._known or (sort := self._sort_of(instance)) is None:
            return False  # a subclass's constructor has been here
        self._note(instance, sort(instance))
        return True

    def _constructed(self, instance: object, succeeded: bool) -> None:
        if (resource := self._known.get(id(instance))) is None:
            return
        if not succeeded:
            resource.closed = True
        elif type(resource) is Queried:
            resource.closed = False
            if (connector := self._known.get(id(hooks.own_connector(instance)))) is not None:
                resource.hold(connector)

    def _sort_of(self, instance: object) -> Callable[[Any], Resource] | None:
        sorts = [self._sorts[cls] for cls in type(instance).__mro__ if cls in self._sorts]
        return _instance if _instance in sorts else next(iter(sorts), None)

    def _note(self, thing: object, resource: Resource) -> None:
        resource.origin = origin = self.session.origins.trace(Origin, resource)
        callers = self._callers() if self._sorts and origin.owners is not None else iter(())
        for receiver in hooks.receivers(callers, self._qualnames.__contains__):
            if (holder := self._known.get(id(receiver))) is not None:
                if holder.can_hold(resource):
                    holder.hold(resource)
                    break
            elif self._sort_of(receiver) is Pool and isinstance(resource, Pool | Transport):
                origin.owners = None  # it is part of a client that is older than the first watch
                break
        self._known[id(thing)] = resource
        self.table.add(id(resource), origin)

    def _callers(self) -> Iterator[FrameType]:
        """This task's frames, innermost first, and then its parent's if a watched class's method has started it."""
        frame: FrameType | None = getframe(1)
        while frame is not None and role_of(frame) < LOOP:
            yield frame
            frame = frame.f_back
        tasks = self.session.origins.tasks
        if (loop := running_loop()) is None or (origin := tasks.of(current_task(loop))) is None or not origin.parent:
            return
        codes = [line.code for line in origin.lines]
        if any(code.co_qualname.rpartition(".")[0] in self._qualnames for code in codes):
            for parent in tasks.since(origin.parent - 1)[:1]:
                if parent.serial == origin.parent and (task := parent()) is not None:
                    yield from (each for each in reversed(stacks.of_coroutine(task.get_coro())) if each.f_code in codes)

    def _note_accepted(self, server: Resource) -> None:
        """What a server has accepted counts by itself once the server is closed, with the server's line and blame."""
        loop = server.own_loop()
        accepted = transports.accepted_by(server.thing(), loop) if loop is not None else ()
        if not (unseen := [each for each in accepted if id(each) not in self._known and transports.is_open(each)]):
            return
        ours = {each.local: each for each in self._known.copy().values() if type(each) is Transport and each.local}
        for thing in unseen:
            self._known[id(thing)] = resource = self._on_loop(loop, thing)
            resource.origin = origin = Origin.without_site(resource, server.origin.owners)
            origin.lines, origin.heritage = server.origin.lines, server.origin.heritage
            if resource.name in ours:
                ours[resource.name].hold(resource)  # the two ends of one connection are one leak
            self.table.add(id(resource), origin)

    # Ends.

    def _closed(self, instance: object) -> None:
        if (resource := self._known.get(id(instance))) is not None:
            resource.closed = True

    def _closing(self, transport: object) -> None:
        if transports.is_in_finaliser(getframe(1)):
            self._dropped(transport)

    def _dropped(self, transport: Any) -> None:
        """A finaliser is about to close it, since nobody closed what held it."""
        transport = transports.beneath_tls(transport)
        if type(resource := self._known.get(id(transport))) is Transport and transports.is_open(transport):
            self._lose(resource)

    def _collecting(self, thing: object) -> None:
        if (resource := self._known.pop(id(thing), None)) is not None:
            resource.forget()
            if type(resource) is not Pool:  # another client may go on using its connections
                self._ended(
                    resource, not resource.closed and (not isinstance(resource, Queried) or resource.ask(thing))
                )

    def _died(self, key: int, descriptor: transports.Descriptor | None, reference: object) -> None:
        self._deaths.pop(key, None)
        if (resource := self._known.pop(key, None)) is not None and self.session.patches.active:
            with self.session.contain:
                self._ended(resource, descriptor is not None and descriptor.is_open())

    def _ended(self, resource: Resource, was_open: bool) -> None:
        if was_open:
            self._lose(resource)
        resource.closed = True

    def _lose(self, resource: Resource) -> None:
        reported = any(holder.origin.judged_by for holder in resource.holders())
        if not reported and resource.origin.owners is not None and (lost := answers_for_loss(resource)) is not None:
            lost.lost = True
            self.session.judge.collected(self, lost.origin, lost, _COLLECTED)

    # Looking.

    def since(self, serial: int) -> Iterable[Origin]:
        """What is newer and open, each under its outermost holder, which may be older."""
        if not self.table.origins:
            return ()
        for resource in self._newer(serial):
            if transports.is_server(resource.thing()) and not resource.is_open():
                self._note_accepted(resource)
        heads = dict.fromkeys(each.outermost() for each in self._newer(serial) if each.is_open())
        return [head.origin for head in heads]

    def _newer(self, serial: int) -> list[Resource]:
        return [each for origin in self.table.since(serial) if origin.owners is not None and (each := origin())]

    def is_live(self, origin: Origin, thing: Resource) -> bool:
        return thing.is_open()

    def loop_of(self, origin: Origin, thing: Resource) -> object:
        return thing.loop()

    def target(self, origin: Origin, thing: Resource) -> names.Target:
        return thing.target

    def describe(self, origin: Origin, thing: Resource) -> Details:
        real, keepalive = thing.thing(), None
        if type(thing) is Transport and real is not None:
            keepalive = self.session.origins.tasks.of(hooks.keepalive_task(transports.protocol_of(real)))
        return Details(thing.target, thing.name, includes=[keepalive] if keepalive else [])


def _session(session: object) -> Resource:
    resource = Queried(session, hooks.is_session_open)
    resource.closed = True  # it cannot be asked until its constructor has returned
    return _on_running_loop(resource)


def _instance(instance: object) -> Resource:
    """One that can be closed with no loop may outlive the loop that it was made on."""
    resource = Resource(instance)
    return _on_running_loop(resource) if classes.closes_on_a_loop(type(instance)) else resource


def _on_running_loop(resource: Resource) -> Resource:
    if (loop := running_loop()) is not None:
        resource.own_loop = weakref.ref(loop)
    return resource
