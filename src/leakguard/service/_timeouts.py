"""A stop's deadline, and the error that says what missed it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterable


class StopTimeout(TimeoutError):
    """A stop did not end in time. The text names each worker, hook and child that was still running, and its line."""


class StopDeadline:
    """A time on the clock of the caller's loop. With a timeout of None it never comes."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = math.inf if timeout is None else timeout
        self._clock = asyncio.get_running_loop().time
        self._when = self._clock() + self._timeout

    @property
    def left(self) -> float:
        return max(0.0, self._when - self._clock())

    def missed(self, service: str, running: Iterable[str]) -> StopTimeout:
        lines = indent(running)
        heading = f"{service} did not stop within {self._timeout:g} s" + (". Still running:" if lines else "")
        return StopTimeout("\n".join([heading, *lines]))


def check_seconds(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not value >= 0:  # also rejects NaN
        raise ValueError(f"{name} must be 0 seconds or more, not {value!r}")


def stack(awaitable: object) -> list[str]:
    """The lines that ``awaitable`` is at, outermost first and indented, without asyncio's and this package's."""
    lines = []
    while frame := getattr(awaitable, "cr_frame", None):
        if not f"{frame.f_globals.get('__name__')}.".startswith(("asyncio.", f"{__package__}.")):
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}")
        awaitable = getattr(awaitable, "cr_await", None)
    return indent(lines)


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
