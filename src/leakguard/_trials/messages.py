"""What the run and a trial process say to each other, over a socket pair.

The run sends a `Request` for each trial, and None to retire a worker. It closes its end when it is done.
"""

import signal
from typing import Any, NamedTuple

INTERRUPT = getattr(signal, "SIGURG", signal.SIGINT)  # it is ignored by default, and hardly any program uses it


class Request(NamedTuple):
    test: str
    spec: Any
    seconds: float  # how long the test took in the run
    teardown: float  # its teardown's part of that
    longest_phase: float  # the longest setup, call or teardown in the run


class Ready(NamedTuple):
    """A worker has begun, and has run no test or fixture."""

    pid: int


class Deadline(NamedTuple):
    """Interrupt the worker if it says nothing more for so long."""

    seconds: float


class Done(NamedTuple):
    """The trial is over. Its `Result`, if it has one, was sent before this."""

    timed_out: bool
    spoiled: bool
    faults: frozenset[str]
