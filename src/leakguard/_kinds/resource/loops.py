"""Event loops, and the transports and servers that they open."""

import collections
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from leakguard._core.ledger import Origin
from leakguard._core.sites import mentions
from leakguard._cpython import loops, transports
from leakguard._cpython.places import LOOP, PLUMBING, role_of
from leakguard._cpython.real import getframe
from leakguard._kinds.resource import classes
from leakguard._kinds.resource.hooks import clients
from leakguard._kinds.resource.registry import Registry
from leakguard._kinds.resource.resources import Client, Queried, Resource, Transport

_FIXES = {  # by the start of the protocol's name
    "asyncio.streams.": "writer.close()",
    "anyio.": "await stream.aclose()",
    "asyncpg.": "await connection.close()",
    "websockets.": "await websocket.close()",
}


class _ImportedLoop(Queried):
    """A module may keep a loop for the life of the process. It is a leak only if it is dropped."""

    def is_open(self) -> bool:
        return self.lost


def _is_making_loop(frame: FrameType) -> bool:
    return (role := role_of(frame)) == PLUMBING or (role == LOOP and frame.f_code.co_name == "new_event_loop")


class LoopResources:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._session = registry, registry.session

    def install(self) -> None:
        self._session.loops.each_class(self._hook_class)
        transports.hook_closers(self._session.patches, self._closing)
        transports.hook_proactor(self._session.patches)

    def _hook_class(self, cls: type) -> None:
        self._session.patches.after(cls, "__init__", self._loop_made)
        self._registry.watch_collection(cls)
        transports.hook_openers(self._session.patches, cls, self._opened)

    def _loop_made(self, result: None, args: tuple[Any, ...], kwargs: object) -> None:
        loop, frame = args[0], getframe(1)
        # In a running loop, a trace ends at the first frame of `asyncio.events`, where `new_event_loop` is too.
        while frame.f_back is not None and _is_making_loop(frame):
            frame = frame.f_back
        origin = self._session.origins.trace(Origin, loop, frame)
        if not origin.owners or transports.is_implicit_loop(getframe(1)) or self._is_threads_default(origin):
            return
        is_imported = any(line.code.co_name == "<module>" and line.module != "__main__" for line in origin.lines)
        self._registry.note(
            loop, (_ImportedLoop if is_imported else Queried)(loop, "loop.close()", self._is_left), frame
        )

    def _is_threads_default(self, origin: Origin) -> bool:
        """Whether it was made for a thread that has none, and set to be used again, as Tornado and nest_asyncio do.

        Own code must also ask for the thread's loop first. Otherwise it makes a new one at each call.
        """
        if not origin.lines or not mentions(code := origin.lines[0].code, "set_event_loop"):
            return False
        is_own = any(watch.own.holds(code.co_filename) for watch in self._session.watches)
        return not is_own or mentions(code, "get_event_loop")

    def _is_left(self, loop: Any) -> bool:
        """One that is running is part of its thread."""
        return loops.is_idle(loop) and not self._session.loops.never_ran(loop)

    def _opened(self, loop: Any, thing: Any) -> None:
        self._registry.note(thing, resource := self._resource(loop, thing))
        if type(resource) is Transport and type(client := self._registry.of(transports.protocol_of(thing))) is Client:
            client.hold(resource)

    def _resource(self, loop: Any, thing: Any) -> Resource:
        resource: Resource
        if transports.is_server(thing):
            resource = Queried(thing, "server.close()", transports.is_open)
            resource.name = transports.address(thing, "sockname")
        else:
            protocol = transports.protocol_name(thing)
            fix = next((fix for start, fix in _FIXES.items() if protocol.startswith(start)), None)
            resource = Transport(thing, fix, transports.is_open)
            resource.local, resource.peer = transports.address(thing, "sockname"), transports.address(thing, "peername")
            resource.name = resource.peer or resource.local
        resource.own_loop = weakref.ref(loop)
        if not classes.is_compiled(type(thing)):
            self._registry.watch_collection(type(thing))
        else:
            self._registry.watch_death(
                thing, transports.Descriptor(thing).is_open if type(resource) is Transport else bool
            )
        return resource

    def _closing(self, transport: object) -> None:
        if transports.is_in_finaliser(getframe(1)):
            clients.dropping(self._registry, transport)

    def note_accepted(self, resources: Iterable[Resource]) -> None:
        """What a server has accepted counts by itself once the server is closed, with the server's line and blame."""
        registry = self._registry
        servers = {id(thing): each for each in resources if transports.is_server(thing := each.thing())}
        closed = {key: server for key, server in servers.items() if not server.is_open()}
        unseen = [
            (loop, thing, server)
            for loop in {server.own_loop() for server in closed.values()} - {None}
            for thing in transports.on_loop(loop)
            if registry.of(thing) is None and (server := closed.get(id(transports.server_of(thing)))) is not None
            if transports.is_open(thing)
        ]
        if not unseen:
            return
        other_ends: dict[object, list[Resource]] = collections.defaultdict(list)
        for each in registry.everything():
            if type(each) is Transport and each.peer is not None and not any(each.held()):
                other_ends[each.local, each.peer].append(each)
        for loop, thing, server in unseen:
            resource = self._resource(loop, thing)
            resource.origin = origin = Origin.without_site(resource, server.origin.owners)
            origin.lines, origin.heritage = server.origin.lines, server.origin.heritage
            resource.opener = self._session.origins.tasks.of(transports.handler_of(thing))
            # The two ends of one connection are one leak. A Unix client has no address, so any at that path will do.
            if type(resource) is Transport and (ends := other_ends.get((resource.peer, resource.local))):
                ends.pop().hold(resource)
            registry.add(thing, resource)
