"""Trials: a test that has passed is run once more, with a twist, in a process of our own.

    the run                     a fresh pytest process
    twist.conduct(runner)
      runner.run(test, spec) -> twist.perform(rerun, spec)
                                  rerun.run()
                             <-   Result
      runner.report(...)        reproduces it in another process, and records it

This knows no twist. A twist is the module `leakguard._trials.<kind>`, a `runner.Twist`. Its `conduct` runs in
the user's pytest process, once the tests are over. Its other functions run in the trial process, so a spec and a
`Result` must be picklable, and what the twist keeps between trials lasts only as long as that process.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from leakguard._model import Leak

if TYPE_CHECKING:
    from leakguard._core.ledger import Watch
    from leakguard._core.session import Session

Phase = Literal["shared", "setup", "call", "teardown"]  # "shared" is the setup or teardown of a wider fixture
Body = Callable[[Callable[[], bool], Mapping[str, object]], None]


class PassedTest(NamedTuple):
    """What the run saw of a test."""

    id: str
    file: str
    seconds: float  # with its setup and teardown
    teardown: float
    used_asyncio: bool
    used_trio: bool
    allow: tuple[str, ...] = ()  # its marker's patterns


class Result(NamedTuple):
    """What one trial showed."""

    leaks: tuple[Leak, ...] = ()  # the runner fills in the kind, the blame and `replay`
    untried: str | None = None  # why it showed nothing, to follow "2 tests not tried: "
    spoiled: bool = False  # it has left something that could disturb the next trial, so the process is replaced
    notes: Any = None  # for the twist's `conduct`
    sources: Mapping[str, str] = MappingProxyType({})  # the trial process fills these in


class Rerun(Protocol):
    """One test in the trial process."""

    session: "Session"
    watch: "Watch"  # for the twist's `KINDS`. `watch.frames` makes the frames of a `Leak`.
    item: Any  # the front end's own object for the test
    phase: Phase
    since: int  # a serial from before the latest run, and after the setup of its wider fixtures

    @property
    def timed_out(self) -> bool:
        """Whether a time limit has interrupted the test."""

    def is_product(self, file: str) -> bool: ...

    def run(self, body: Body | None = None) -> bool:
        """Set the test up, call it and tear it down. True if it passed. Wider fixtures stay up between runs.

        `body(call, fixtures)` replaces the call, and may repeat it: `call()` is True if the test's body passed.
        `fixtures` has their values by name, with `self` for a method.

        Each phase and each `call()` has a time limit. After that it is interrupted, and counts as failed.
        """

    def extend(self) -> None:
        """Restart the time limit, since the test has made progress. Any thread may call it."""

    def deliver(self, result: Result) -> None:
        """Pass on a result now. It stands if the test later hangs or crashes. Any thread may call it."""

    def hurry(self) -> None:
        """The rest of this run does not matter, so shorten its time limits. Any thread may call it."""
