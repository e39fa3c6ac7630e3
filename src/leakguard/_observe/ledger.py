"""What is remembered about each thing that starts: where, and who answers for it."""

import itertools
import weakref
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from leakguard._model import DEFAULT_GRACE, Passing, Raised
from leakguard._observe.places import Place, Places, modules

next_serial = itertools.count(1).__next__
NEWEST = [0]
"""The highest serial that anybody answers for. Most tests start nothing, and one comparison with this tells so."""


class Watch:
    """One front end's interest in what starts: a pytest run, a program or a block."""

    def __init__(
        self,
        kinds: frozenset[str],
        root: Path | str,
        *,
        whole_run: bool,
        callers: int = 0,
        is_machinery: Callable[[FrameType], bool] | None = None,
    ) -> None:
        self.kinds = kinds
        self.places = Places(root)
        self.whole_run = whole_run
        self.callers = callers
        self.is_machinery = is_machinery
        self.open = True
        self.interrupted = False  # by Ctrl-C, so the run is ending and no grace is long
        self.findings: list[Finding] = []
        self.stragglers: dict[int, Passing] = {}  # by serial
        self.passing: set[Passing] = set()
        self.raised: set[Raised] = set()
        self.faults: set[str] = set()


class Blame:
    """A test, a fixture, a block or nobody, as one watch sees it.

    A test and its function-scoped fixtures are judged together; `lead` is the one that speaks for them.
    """

    test: str | None = None
    test_file: str | None = None
    fixture: str | None = None
    shared: str | None = None  # names one instance of a wider fixture, the same on every worker
    grace = DEFAULT_GRACE
    allow: tuple[str, ...] = ()
    enabled = True
    failed = False
    ended = False
    reported = False
    on_trial = False  # the judge is still looking for the rest of its leaks
    swept: "weakref.ref[Any] | None" = None  # the loop at whose shutdown a leak was last reported
    held: set[Any] | None = None  # if set, its pending tasks are kept from the collector
    _lead: "Blame | None" = None

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.since = next_serial()

    @property
    def lead(self) -> "Blame":
        return self._lead or self

    @property
    def is_settled(self) -> bool:
        """Its test is over, and a leak of it is reported."""
        lead = self.lead
        return lead.ended and lead.reported and not lead.on_trial

    def was_swept(self, loop: object) -> bool:
        return (swept := self.lead.swept) is not None and swept() is loop

    def for_fixture(self, name: str) -> "Blame":
        blame = Blame(self.watch)
        vars(blame).update(vars(self), fixture=name, _lead=self.lead)
        return blame


Tag = tuple[Blame, ...]
"""Everyone who answers for a thing: at most one blame per watch. Reporting it removes that blame."""


class Origin(weakref.ref[Any]):
    """A weak reference to something that started, with the little that we note at that moment."""

    __slots__ = ("__dict__", "code", "offset", "parent", "serial", "silent", "tag")

    code: CodeType | None
    offset: int
    parent: int  # the serial of the task or thread that started it, or 0
    serial: int
    silent: bool  # set only if asyncio would not have logged its destruction
    tag: Tag | None  # None marks machinery: never a leak, and what it starts is not its own

    # Rarely set, so they cost nothing per task.
    callers: tuple[Place, ...] = ()
    detail: Any = None
    root = False  # the task that a runner was asked to run

    @classmethod
    def without_site(cls, thing: object, tag: Tag | None) -> "Origin":
        origin = cls(thing)
        origin.serial, origin.tag, origin.parent, origin.code, origin.offset = next_serial(), tag, 0, None, 0
        return origin

    @property
    def site(self) -> Place | None:
        return None if self.code is None else Place(self.code, self.offset, modules[self.code.co_filename])

    def copy_site(self, other: "Origin") -> None:
        self.code, self.offset = other.code, other.offset
        if other.callers:
            self.callers = other.callers


class Finding(NamedTuple):
    """A leak whose blamed test may not have finished yet."""

    blame: Blame
    serial: int
    parent: int
    fields: dict[str, Any]


class Table:
    """The origins of one kind, oldest first. Dead ones are dropped in batches, so memory stays flat."""

    def __init__(self) -> None:
        self.origins: dict[Any, Origin] = {}
        self.limit = 256

    def add(self, key: object, origin: Origin) -> None:
        if origin.tag and origin.serial > NEWEST[0]:
            NEWEST[0] = origin.serial
        self.origins.pop(key, None)  # a reused key must move to the end
        self.origins[key] = origin
        if len(self.origins) > self.limit:
            self.shrink()

    def of(self, thing: object) -> Origin | None:
        origin = self.origins.get(id(thing))
        return origin if origin is not None and origin() is thing else None

    def since(self, serial: int) -> list[Origin]:
        """The origins newer than `serial` whose referents exist, at a cost that ignores older ones."""
        while True:
            most = next_serial() - serial
            # The iterator is made and used up in one step. If another thread wrote in between, CPython could crash.
            backwards = itertools.chain.from_iterable(map(reversed, [self.origins.values()]))
            newest: list[Origin] = [*itertools.islice(backwards, most)]
            if len(newest) < most or newest[-1].serial <= serial:  # else other threads' newcomers hid the oldest
                return [origin for origin in newest[::-1] if origin() is not None and origin.serial > serial]

    def shrink(self) -> None:
        origins = self.origins
        for key in [key for key, origin in origins.copy().items() if origin() is None]:
            removed = origins.pop(key, None)
            if removed is not None and removed() is not None:  # another thread has reused the key
                origins[key] = removed
        self.limit = 3 * len(origins) + 256
