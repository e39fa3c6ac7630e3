"""Reads off the stack where something is being started."""

from types import CodeType, FrameType
from typing import Any

from leakguard._core.frames import OwnCode
from leakguard._core.ledger import Origin
from leakguard._cpython import tracers
from leakguard._cpython.places import ENTRY, LOOP, PLUMBING, USER, Place, module_of, role_of

_TEARDOWNS = ("tearDown", "asyncTearDown", "tearDownClass", "teardown_method", "teardown_function", "teardown_class")
_DEPTH = range(200)
_MOST_PLACES = 20_000  # a program may compile code for ever


def mentions(code: CodeType, name: str) -> bool:
    return name in code.co_names or any(type(each) is CodeType and mentions(each, name) for each in code.co_consts)


def sweep_site(caller: FrameType, fixture: str | None) -> Place | None:
    """The place of a call to `asyncio.all_tasks`, if the suite's own teardown makes it in order to cancel them.

    That is the running `fixture`, a `tearDown`, or a helper in their file or in a conftest. A service's shutdown code
    that they call is none of these.
    """
    if role_of(caller) != USER or not mentions(caller.f_code, "cancel"):
        return None
    is_helper = "." not in caller.f_code.co_qualname.rpartition("<locals>.")[2]  # no method
    frame: FrameType | None = caller
    while frame is not None and role_of(frame) == USER:
        if frame.f_code.co_name in (fixture, *_TEARDOWNS):
            in_suite = frame.f_globals is caller.f_globals or module_of(caller).endswith("conftest")
            return Place.of(caller) if frame is caller or (is_helper and in_suite) else None
        frame = frame.f_back
    return None


class Sites:
    def __init__(self) -> None:
        # By the address of the instruction, which is unique since the place holds its code.
        self.places: dict[int, Place] = {}
        # A tree of the stacks that have been read, by those addresses from the innermost out. Its leaves are lines.
        # An address is expensive to compute, so a branch also has the latest code at each offset, with where it leads.
        self.routes: dict[int, Any] = {}
        self._route_steps = 0
        self._own: list[OwnCode] = []

    def add_own(self, own: OwnCode) -> None:
        if own not in self._own:
            self._own = [*self._own[-7:], own]
            self._forget()

    def _forget(self) -> None:
        self.routes.clear()
        self.places.clear()
        self._route_steps = 0

    def learn_route(self, frame: FrameType, loop: object) -> tuple[Place, ...]:
        """The lines of a start in a running loop, now in `routes`. Empty if there is more to note than lines."""
        origin = Origin(self)
        self.note(origin, frame, loop, True)
        lines = () if origin.wrappers else origin.lines
        if route := self._route(frame):
            branch = self.routes
            for place in route:
                onward = branch.setdefault(id(place.code) + place.offset, lines if place.role >= LOOP else {})
                branch[place.offset] = place.code, onward
                branch = onward
            self._route_steps += len(route)
            if self._route_steps > _MOST_PLACES:
                self._forget()
        return lines

    def _route(self, frame: FrameType | None) -> list[Place]:
        """The places from `frame` out to the loop. Empty unless each is known."""
        route = []
        for _ in _DEPTH:
            if frame is None or (place := self.places.get(id(frame.f_code) + frame.f_lasti)) is None:
                break
            route.append(place)
            if place.role >= LOOP:
                return route
            frame = frame.f_back
        return []

    def note(self, origin: Origin, frame: FrameType | None, loop: object, in_loop: bool) -> int:
        """Set the origin's lines, from `frame` outward. Returns the role of the outermost frame that was read.

        In a running loop, what lies beyond the current callback has nothing to do with this start.
        """
        places, role = self.places, PLUMBING
        lines: tuple[Place, ...] = ()
        for _ in _DEPTH:
            if frame is None:
                break
            place = places.get(id(frame.f_code) + frame.f_lasti) or self._learn(frame, loop)
            if (role := place.role) == USER:
                lines += (place,)
            elif role >= LOOP:
                if in_loop or role != LOOP:
                    break
                if not lines:
                    origin.root = True
            elif role == ENTRY and (lines or place.is_tracer) and not any(line.is_async for line in lines):
                origin.wrappers += (*lines, place) if place.is_tracer else lines  # async ones are an eager task's
                lines = ()
            frame = frame.f_back
        origin.lines = lines
        return role

    def _learn(self, frame: FrameType, loop: object) -> Place:
        place = Place.of(frame)
        file = place.code.co_filename
        is_generated = file.startswith("<") and place.role == USER  # not cached: `exec` may run it in several modules
        if (
            place.role <= PLUMBING
            and not is_generated
            and any(entry.__code__ is place.code for entry in tracers.entries(loop))
        ):
            place.role, place.is_tracer = ENTRY, place.role == USER
        elif place.role == USER and any(own.holds(file) for own in self._own):
            place.alone = (place,)
        if len(self.places) > _MOST_PLACES:
            self._forget()
        if not is_generated:
            self.places[id(place.code) + place.offset] = place
        return place
