"""The frozen facts that pass from one layer to the next. Nothing here refers to a live object."""

import datetime
import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, NamedTuple


class KindInfo(NamedTuple):
    """Which lists a kind is in, and what reports call it."""

    preset: Literal["default", "all"] | None  # the shortest list that holds it
    noun: str
    headline: str = "leaked {}"  # with the noun, after a count
    next_step: str | None = None
    start: str | None = None  # a label for where it began, if that line is the fault
    at: str | None = None  # a label for its stack, if that line is the fault


KINDS: Mapping[str, KindInfo] = {
    "task": KindInfo("default", "task"),
    "thread": KindInfo("default", "thread"),
    "process": KindInfo("default", "process"),
    "timer": KindInfo(None, "timer"),
    "socket": KindInfo(None, "socket"),
    "native-thread": KindInfo(None, "native-thread"),
    "resource": KindInfo("default", "resource", "{} that nobody closed", "close it, or use a with block", "opened at"),
    "exception": KindInfo(
        "default", "exception", "{} raised and nobody looked", "catch it, or await the task", at="raised at"
    ),
    "unawaited": KindInfo("default", "coroutine", "{} never awaited", "add the await, or make it a task", "called at"),
    "lock": KindInfo("default", "lock", "{} that nobody released", "use a with block, or try and finally", "taken at"),
    "blocking": KindInfo("all", "step", "{} held the loop", "use an async call, or asyncio.to_thread", at="held at"),
    "file": KindInfo("all", "file", "{} left behind", "close or remove it, or use a with block", "opened at"),
    "cancellation": KindInfo(
        None, "cancellation", "{} left something behind", "give it back in a finally, or start it in a TaskGroup"
    ),
    "growth": KindInfo(None, "holder", "{} that grew with each round", "remove what each round adds, or bound it"),
}
BASIC_KINDS = ("task", "thread", "process")  # blame passes through them, and snapshots list them
TRIAL_KINDS = ("cancellation", "growth")  # found by running a test again, not by watching it
DEFAULT_KINDS = tuple(name for name, kind in KINDS.items() if kind.preset == "default")
PRESETS = {"default": DEFAULT_KINDS, "all": tuple(name for name, kind in KINDS.items() if kind.preset)}
DEFAULT_GRACE = 0.5

Outcome = Literal["unreached", "skipped", "passed", "failed"]
Collected = Literal["no", "part", "skipped", "whole", "failed"]
Status = Literal["expired", "over", "live", "kept", "unjudged", "stale"]


class InputError(ValueError):
    """A file or value from the user is unusable. The message names it and the cause."""


@dataclass(frozen=True, slots=True)
class Frame:
    """A line of code. Files under the project's root are relative to it."""

    function: str
    file: str
    line: int

    @property
    def _short_file(self) -> str:
        """A library's file without the path to this machine's environment."""
        file = self.file
        return re.sub(r"^.*[/\\](?=(?:site|dist)-packages[/\\])", "", file) if "-packages" in file else file

    @property
    def _in_project(self) -> bool:
        return self._short_file == self.file and not os.path.isabs(self.file) and not self.file.startswith("<")


@dataclass(frozen=True, kw_only=True)
class Leak:
    """One task, thread or process that nobody stopped. The fields are those of the JSON report."""

    kind: str
    name: str | None = None
    function: str
    test: str | None = None
    fixture: str | None = None
    package: str | None = None
    worker: str | None = None
    created_by: Frame | None = None
    stack: tuple[Frame, ...] = ()
    waiting_on: str | None = None
    exempt: bool = False
    exemption: int | None = None
    after_failure: bool = False
    daemon: bool | None = None
    pid: int | None = None
    top_function: str | None = None
    generic: bool = False
    test_file: str | None = None
    shared: str | None = None
    sequence: int = 0
    judged: str | None = None
    allowed: bool = False
    errored: bool = False
    callers: tuple[Frame, ...] = ()
    parent: str | None = None
    cancelled: bool = False
    in_cycle: bool = False
    likely_fix: str | None = None
    origin: Frame | None = None
    test_line: Frame | None = None
    stuck: bool = False
    error: str | None = None
    seconds: float | None = None
    shard: str | None = None
    cancelled_at: Frame | None = None
    left: str | None = None
    held_by: str | None = None
    replay: str | None = None

    def _but(self, changes: dict[str, object]) -> "Leak":
        """Like `dataclasses.replace`, and many times faster."""
        leak = object.__new__(Leak)
        object.__setattr__(leak, "__dict__", self.__dict__ | changes)
        return leak

    @property
    def _info(self) -> KindInfo:
        """A later release's report may hold a kind that this one does not know."""
        return KINDS.get(self.kind) or KindInfo(None, self.kind)

    @property
    def _place(self) -> Frame | None:
        """Where it is, raised or blocked: the innermost frame in the project, or else that of `top_function`."""
        # What lies further in is the standard library's, which may be installed inside the project too.
        top = None
        for frame in reversed(self.stack):
            if top is None and frame.function == self.top_function:
                top = frame
            if top is not None and frame._in_project:
                return frame
        return top

    @property
    def _creator(self) -> str | None:
        return self.created_by.function if self.created_by else None


_LIKENESS = operator.attrgetter("kind", "function", "generic", "created_by", "origin", "exemption", "allowed")


def alike(leaks: Iterable[Leak]) -> Iterator[list[Leak]]:
    """Runs of neighbours that belong in one group and under one entry, so that each run is matched only once."""
    for _, members in itertools.groupby(leaks, _LIKENESS):
        run = list(members)
        yield from ([leak] for leak in run) if run[0]._info.at else [run]


class Passing(NamedTuple):
    """A sort of thing of which some instance outlived its test, and then ended before it was judged."""

    kind: str
    function: str
    created_by: str | None


class Raised(NamedTuple):
    """A suspect that ended by raising during the grace."""

    function: str
    test: str | None
    error: str


class Hang(NamedTuple):
    """A wait report that was made during a run."""

    cause: Literal["deadlock", "slow", "timeout", "signal"]
    test: str | None
    report: str
    at: Frame | None  # the line of own code at which the test waited


class TestFile(NamedTuple):
    """How much of a test file was collected, and how each of its tests went, in collection order."""

    collected: Collected
    tests: Mapping[str, Outcome]


class Record(NamedTuple):
    """All that one process, or several merged, found out."""

    leaks: tuple[Leak, ...] = ()
    kinds: frozenset[str] = frozenset(DEFAULT_KINDS)
    files: Mapping[str, TestFile] = MappingProxyType({})
    suite: frozenset[str] = frozenset()  # the files that a plain `pytest` would select
    searched: frozenset[str] = frozenset()  # the paths under which `files` lacks no test file
    crashed: bool = False
    stragglers: int = 0
    passing: frozenset[Passing] = frozenset()
    raised: frozenset[Raised] = frozenset()
    faults: frozenset[str] = frozenset()  # tracebacks of leakguard's own bugs
    sources: Mapping[str, str] = MappingProxyType({})  # "file:line" to its text
    exemptions_file: str | None = None
    unwatched: frozenset[str] = frozenset()  # what could not be watched, each as a noun phrase
    blind: bool = False  # some of that is for a hook point that is missing or dead
    swept: Mapping[str, int] = MappingProxyType({})  # "file:line" of a user's sweep, to the tasks that only it ended
    incomplete: bool = False  # the run was refused, interrupted or killed
    abandoned: frozenset[str] = frozenset()  # the functions of tasks and jobs that a sweep gave up waiting for
    hangs: tuple[Hang, ...] = ()
    trials: Mapping[str, int] = MappingProxyType({})  # how many ran, by kind
    repeated: bool = False  # cancellation trials cancelled the awaits in cleanup too
    untried: Mapping[str, tuple[str, ...]] = MappingProxyType({})  # a reason, to the tests that it kept from a trial

    @property
    def gaps(self) -> list[str]:
        """Why it may lack leaks that there were, apart from `unwatched`."""
        causes = {
            "a worker crashed": self.crashed,
            "the run did not finish": self.incomplete,
            "leakguard hit a bug of its own": self.faults,
        }
        return [cause for cause, holds in causes.items() if holds]

    @property
    def is_whole(self) -> bool:
        """Only then may anyone say that there were no leaks, or that an entry is stale."""
        return not (self.gaps or self.unwatched)


class Options(NamedTuple):
    """The settings that change what is noted and judged."""

    callers: int = 0
    blocking: float = 0.1
    resources: tuple[str, ...] = ()
    judges_sweeps: bool = False


class Entry(NamedTuple):
    """One exemption. Its `paths` are relative to the project's root."""

    matchers: Mapping[str, str | bool]
    reason: str
    issue: str | None = None
    max: int | None = None
    paths: tuple[str, ...] = ()
    expires: datetime.date | None = None
    keep: bool = False
    per_process: bool = False
    repeated: bool = False  # only a run whose `Record` has the same can judge it

    @property
    def title(self) -> str:
        """Its matchers in a few words."""
        named = ((key, value) for key, value in self.matchers.items() if key not in ("kind", "daemon"))
        return ", ".join(str(value) if key == "function" else f"{key} {value}" for key, value in named)


class Standing(NamedTuple):
    """What a run showed about one entry."""

    number: int  # counted from 1, as people do
    entry: Entry
    matched: int
    status: Status
    doubt: str | None  # why this run cannot vouch for the count
    peak: int = 0  # the most that matched in any one worker or shard

    @property
    def counted(self) -> int:
        """The number that `max` bounds."""
        return self.peak if self.entry.per_process else self.matched


class Rules(NamedTuple):
    """How findings turn into an exit status."""

    strict: bool = False
    warn: bool = False
    probe: bool = False


class Verdict(NamedTuple):
    """A record judged against the exemptions."""

    record: Record
    standings: tuple[Standing, ...]
    rules: Rules
    near_misses: Mapping[str, str]  # a leaked function to some lines on the entry that almost matched it

    @property
    def offending(self) -> list[Leak]:
        return [leak for leak in self.record.leaks if not leak.exempt]

    @property
    def outdated(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.status in ("stale", "expired")]

    @property
    def enforced(self) -> bool:
        return not (self.rules.warn or self.rules.probe)

    @property
    def failed(self) -> bool:
        broken = bool(self.offending or (self.rules.strict and (self.outdated or not self.record.is_whole)))
        return bool(self.record.faults) or (self.enforced and broken)
