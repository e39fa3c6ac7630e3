"""Runs one twist's trials, and keeps what they find."""

import collections
import contextlib
import importlib
import posixpath
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from leakguard._model import Leak, Record
from leakguard._patterns import fits
from leakguard._trials import PassedTest, Rerun, Result
from leakguard._trials.messages import Request
from leakguard._trials.process import CannotStart, Launch, TrialProcess

FAILED = "failed when run again"
_TIMED_OUT = "took too long when run again"
_CRASHED = "the process died when run again"
_FLAKY = "flaky, since what a trial found did not show a second time"


@dataclass
class TrialLog:
    """What the trials of all twists have shown so far."""

    leaks: list[Leak] = field(default_factory=list)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    untried: dict[str, dict[str, None]] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    faults: set[str] = field(default_factory=set)

    def skip(self, reason: str, test: str) -> None:
        self.untried.setdefault(reason, {})[test] = None

    def added_to(self, record: Record) -> Record:
        return record._replace(
            leaks=(*record.leaks, *self.leaks),
            trials=dict(self.counts),
            untried={reason: tuple(tests) for reason, tests in self.untried.items()},
            sources={**record.sources, **self.sources},
            faults=record.faults | self.faults,
        )


@dataclass(kw_only=True)
class TrialRunner:
    """What a twist's `conduct` is given."""

    kind: str
    tests: Sequence[PassedTest]  # in the order of collection
    leaks: Sequence[Leak]  # what the run itself found
    level: str | None  # the value of the twist's flag
    replay: str | None  # if set, run only the trial that was reported with this name
    launch: Launch
    log: TrialLog
    longest_phase: float
    progress: Callable[[str], None]
    replay_command: Callable[[PassedTest, str], str]  # takes a test, and the value for the replay flag

    def __post_init__(self) -> None:
        self.reported: set[Hashable] = set()  # the keys of the findings so far
        self._process = TrialProcess(self.launch, self.kind)

    def conduct(self) -> None:
        self.log.counts[self.kind] += 0
        with self._closing_process():
            try:
                twist_of(self.kind).conduct(self)
            except CannotStart as error:
                for test in self.tests:
                    self.skip(test, f"pytest could not be started again: {error}")

    @contextlib.contextmanager
    def _closing_process(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._process.close(interrupted=True)
            raise
        self._process.close()

    def skip(self, test: PassedTest, reason: str) -> None:
        self.log.skip(reason, test.id)

    def count(self, test: PassedTest, result: Result) -> None:
        """Count a trial as run, or its test as not tried."""
        if result.untried is None:
            self.log.counts[self.kind] += 1
        else:
            self.skip(test, result.untried)

    def run(self, test: PassedTest, spec: Any, *, fresh: bool = False) -> Result:
        """Have the twist perform `spec`. If that shows nothing, an earlier trial may be the cause, so retry afresh."""
        if fresh:
            self._process.retire()
        was_fresh = self._process.is_fresh
        reply = self._process.ask(Request(test.id, spec, test.seconds, test.teardown, self.longest_phase))
        self.log.faults |= reply.faults
        result = reply.result or Result(untried=_CRASHED)
        if result.untried is not None and not (was_fresh or result.leaks):
            return self.run(test, spec, fresh=True)
        return result._replace(untried=_TIMED_OUT) if result.untried and reply.timed_out else result

    def report(self, test: PassedTest, spec: Any, result: Result, name: str, key: Callable[[Leak], Hashable]) -> None:
        """Record each leak whose `key` is new, if the trial finds it again in a fresh process.

        `name` tells this trial from the test's others, and comes back as `replay`. It may be empty.
        """
        if not (new := {key(leak) for leak in result.leaks} - self.reported):
            return
        again = self.run(test, spec, fresh=True)
        self.log.sources |= again.sources
        blame = {
            "kind": self.kind,
            "test": test.id,
            "test_file": test.file,
            "package": posixpath.dirname(test.file) or ".",
            "replay": self.replay_command(test, f"{self.kind}:{name}" if name else self.kind),
        }
        for leak in again.leaks:
            if key(leak) in new - self.reported:
                self.reported.add(key(leak))
                allowed = any(fits(pattern, leak.function) for pattern in test.allow)
                self.log.leaks.append(leak._but({**blame, "allowed": allowed, "sequence": len(self.log.leaks)}))
        if new - self.reported:
            self.skip(test, _FLAKY)


class Twist(Protocol):
    KINDS: frozenset[str]  # those that the trial process watches

    def conduct(self, runner: TrialRunner) -> None:
        """Choose the trials, run them, and report what they find."""

    def install(self) -> None:
        """Called once in the trial process, before it imports any of the user's code."""

    def perform(self, rerun: Rerun, spec: Any) -> Result: ...


def twist_of(kind: str) -> Twist:
    twist: Any = importlib.import_module(f"leakguard._trials.{kind}")
    return twist  # type: ignore[no-any-return]
