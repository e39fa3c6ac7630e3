"""What is remembered about each thing that starts: where, and who answers for it."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Generic, Self, TypeVar

from leakguard._core.frames import Frames, OwnCode
from leakguard._cpython.places import Place
from leakguard._cpython.real import FREE_THREADED
from leakguard._model import DEFAULT_GRACE, Options, Passing, Raised

next_serial = itertools.count(1).__next__


class _Newest:
    serial = 0


NEWEST = _Newest()  # the highest serial that has an owner, so one comparison shows that a test started nothing


class Watch:
    """One front end's interest in what starts: a pytest run, a program, a block or a monitor."""

    def __init__(
        self,
        kinds: frozenset[str],
        root: Path | str,
        *,
        whole_run: bool,
        options: Options | None = None,
        is_machinery: Callable[[FrameType], bool] | None = None,
        own: OwnCode | None = None,
        judges: bool = True,
    ) -> None:
        self.kinds, self.whole_run, self.is_machinery = kinds, whole_run, is_machinery
        self.judges = judges and bool(kinds)  # a monitor only counts its kinds
        self.options = options or Options()
        self.frames = Frames(root)
        self.own = own or OwnCode(str(root))
        self.open = True
        self.interrupted = False  # by Ctrl-C, so the run is ending and no grace is long
        self.findings: list[Finding] = []
        self.described: dict[object, dict[str, Any]] = {}  # the fields of leaks that differ only in name, by their key
        self.stragglers: dict[int, Passing] = {}  # by serial
        self.passing: set[Passing] = set()
        self.raised: set[Raised] = set()
        self.faults: set[str] = set()
        self.swept: collections.Counter[str] = collections.Counter()  # see `Record`
        self.abandoned: set[str] = set()  # the same
        self.has_forked = False  # into a worker process
        self.unwatched: set[str] = set()
        self.blind: set[str] = set()  # like `unwatched`, where the cause is a hook point that is missing or dead


class Owner:
    """Who is blamed, as one watch sees it: a test, a fixture, a block or nobody.

    A test and its function-scoped fixtures are judged together; `lead` is the one that speaks for them.
    """

    test: str | None = None
    test_file: str | None = None
    fixture: str | None = None
    function: str | None = None  # the name of the test's or fixture's function
    shared: str | None = None  # names one instance of a wider fixture, the same on every worker
    grace = DEFAULT_GRACE
    wakes_sleepers = False  # the user gave that grace, so timers fire in it
    allow: tuple[str, ...] = ()
    enabled = True
    failed = False
    ended = False
    reported = False
    is_being_judged = False  # the judge is still searching for the rest of its leaks
    swept: "weakref.ref[Any] | None" = None  # the loop at whose shutdown a leak was last reported
    held: set[Any] | None = None  # if set, its tasks are kept from the collector
    _lead: "Owner | None" = None

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.since = next_serial()

    @property
    def lead(self) -> "Owner":
        return self._lead or self

    @property
    def is_settled(self) -> bool:
        """Its test is over, and a leak of it is reported."""
        lead = self.lead
        return lead.ended and lead.reported and not lead.is_being_judged

    def give_grace(self, seconds: float | None) -> None:
        """Set the grace that the user gave, if they gave one."""
        if seconds is not None:
            self.grace, self.wakes_sleepers = seconds, True

    def was_swept(self, loop: object) -> bool:
        return (swept := self.lead.swept) is not None and swept() is loop

    def for_fixture(self, name: str) -> "Owner":
        owner = Owner(self.watch)
        vars(owner).update(vars(self), fixture=name, _lead=self.lead)
        return owner


Owners = tuple[Owner, ...]  # at most one for each watch


class Origin(weakref.ref[Any]):
    """A weak reference to something that started, with what is noted at that moment. A kind may add to it."""

    __slots__ = ("__dict__", "lines", "owners", "parent", "serial", "tally", "time")

    serial: int
    parent: int  # the serial of the task or thread that started it, or 0
    lines: tuple[Place, ...]  # users' and libraries' code on the way to its start: the creator, then its callers
    # Who has yet to judge it, and whom its descendants inherit. None for machinery, such as a runner's own task,
    # which is never a leak and passes no blame on.
    owners: Owners | None
    tally: Any  # these two are a monitor's, and unset without one
    time: float

    # Rarely set, so they cost nothing for each task.
    heritage: tuple[Place, ...] = ()  # if none of its lines is own code: those of the nearest ancestor that has one
    wrappers: tuple[Place, ...] = ()  # tracers' code, which ran between the creator and the start
    judged_by: Owners = ()  # its owners before the first release
    stand_in: object = None  # for what is no Python object: the referent, kept until the real thing has ended
    root = False  # the task that a runner was asked to run
    is_cleanup = False  # a task that a cancelled one started as it unwound, or a descendant of that
    is_worker = False  # of a pool: it waits between jobs by design
    running_since: float | None = None  # set for a thread, which keeps running while it is judged

    @classmethod
    def without_site(cls, thing: object, owners: Owners | None) -> Self:
        origin = cls(thing)
        origin.serial, origin.owners, origin.parent, origin.lines = next_serial(), owners, 0, ()
        return origin

    def inherit(self, parent: "Origin") -> None:
        """Set `heritage`, if it is needed and there is own code to pass on."""
        for line in self.lines:
            if line.alone:
                return
        for line in (heritage := parent.heritage or parent.lines):
            if line.alone:
                self.heritage = heritage
                return

    @property
    def blamed(self) -> Owners:
        """Its owners, also once it has been reported."""
        return self.judged_by or self.owners or ()

    def release(self, watch: Watch) -> None:
        """The watch is done with it: neither it nor its later descendants are reported there again."""
        if owners := self.owners:
            self.judged_by = self.judged_by or owners
            is_only = len(owners) == 1 and owners[0].watch is watch
            self.owners = () if is_only else tuple([owner for owner in owners if owner.watch is not watch])


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Finding:
    """A leak whose blamed test may not have finished yet. Those that differ only in `name` may share `fields`."""

    owner: Owner
    serial: int
    parent: int
    fields: dict[str, Any]
    name: str | None
    errored: bool = False


AnyOrigin = TypeVar("AnyOrigin", bound=Origin)


class Table(Generic[AnyOrigin]):
    """The origins of one kind, oldest first. Dead ones are dropped in batches, so memory stays flat."""

    def __init__(self) -> None:
        self.origins: dict[Any, AnyOrigin] = {}
        self.limit = 256
        self.on_start: Callable[..., None] | None = None  # a monitor's. It is given the origin and the thing.

    def add(self, key: object, origin: AnyOrigin) -> None:
        if origin.owners and origin.serial > NEWEST.serial:
            NEWEST.serial = origin.serial
        if (on_start := self.on_start) is not None:
            on_start(origin, origin())
        self.origins.pop(key, None)  # a reused key must move to the end
        self.origins[key] = origin
        if len(self.origins) > self.limit:
            self.shrink()

    def of(self, thing: object) -> AnyOrigin | None:
        origin = self.origins.get(id(thing))
        return origin if origin is not None and origin() is thing else None

    def everything(self) -> list[AnyOrigin]:
        """Dead ones too. With the GIL, listing them is one step, and cheaper than a copy."""
        return list((self.origins.copy() if FREE_THREADED else self.origins).values())

    def since(self, serial: int) -> list[AnyOrigin]:
        """The origins newer than `serial` whose referents exist. With the GIL, older ones cost nothing."""
        while True:
            most = next_serial() - serial
            # A write between making this iterator and using it up could crash CPython. The GIL makes that one step.
            origins = self.origins.copy() if FREE_THREADED else self.origins
            backwards = itertools.chain.from_iterable(map(reversed, [origins.values()]))
            newest: list[AnyOrigin] = [*itertools.islice(backwards, most)]
            # Retry if concurrent inserts pushed wanted entries out of the slice.
            if len(newest) < most or newest[-1].serial <= serial:
                return [origin for origin in newest[::-1] if origin() is not None and origin.serial > serial]

    def shrink(self) -> None:
        origins = self.origins
        for key in [key for key, origin in origins.copy().items() if origin() is None]:
            removed = origins.pop(key, None)
            if removed is not None and removed() is not None:  # another thread has reused the key
                origins[key] = removed
        self.limit = 3 * len(origins) + 256
