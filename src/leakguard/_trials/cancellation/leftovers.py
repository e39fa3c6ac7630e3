"""What the interrupted calls have left that they should have given back, and how a report says so."""

from asyncio import CancelledError
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leakguard._core.frames import Frames
from leakguard._cpython.places import Place
from leakguard._model import Frame, Leak
from leakguard._trials.cancellation import reach
from leakguard._trials.cancellation.awaits import Await, has_unguarded_yield
from leakguard._trials.cancellation.calls import TracedCall, function_of
from leakguard._trials.cancellation.probes import Duties
from leakguard._trials.cancellation.takings import Duty, Started, StateTaking, Taking

_KEPT_DEPTH = 8
_HANDOVERS = {
    Duty.RETURNS: "give it back in an `except BaseException` that raises again",
    Duty.ENTERS: "give it back in an `except BaseException` that raises again, since __aexit__ will not run",
}


def key_of(leak: Leak) -> Hashable:
    return leak.function, leak.origin


@dataclass
class Unwinding:
    """What one call has done since the cancellation."""

    call: TracedCall
    place: Await
    cancelled_at: Place | None = None  # set once CancelledError has reached it
    error: BaseException | None = None  # the latest that has reached it
    has_run: bool = False
    has_cleaned_up: bool = False  # it has run a line of a `finally` or an `except`
    was_cancelled_in_cleanup: bool = False
    has_moved_on: bool = False  # to an await that is no cleanup
    has_retried: bool = False  # that await is the one at which it was cancelled
    returned: bool = False

    def swallowing(self, frames: Frames) -> Leak | None:
        """A call that raises CancelledError in the end has only put the cancellation off."""
        is_put_off = self.call.is_over and not self.returned and isinstance(self.error, CancelledError)
        if self.cancelled_at is None or not self.has_retried or is_put_off:
            return None
        at = frames.of(self.cancelled_at)
        words = "the call itself, which swallowed the cancellation and waited again"
        return _leak(at, at, words, "let CancelledError through: catch Exception, or raise it again")


class Leftover(NamedTuple):
    taking: Taking
    duty: Duty
    cancelled_at: Place
    was_in_cleanup: bool

    def is_still_out(self) -> bool:
        if isinstance(self.taking, Started) and self.duty is Duty.WAITS_FOR:
            return not self.taking.is_stopped()
        return self.taking.is_out()

    def leak(self, frames: Frames) -> Leak:
        taking = self.taking
        leak = _leak(frames.of(self.cancelled_at), frames.of(taking.place), taking.words(), self._next_step())
        if self._is_context_managers():
            leak = leak._but({"function": taking.place.function, "likely_fix": "put its yield in a try and finally"})
        caller = taking.own_line and frames.of(taking.own_line)
        return leak if caller in (None, leak.origin) else leak._but({"callers": (caller,)})

    def _is_context_managers(self) -> bool:
        """Whether a generator took it before a `yield` that no `try` guards, as under `contextmanager`."""
        code = self.taking.place.code
        return code is not self.cancelled_at.code and has_unguarded_yield(code)

    def _next_step(self) -> str | None:
        """None leaves the kind's own advice, which is for a task."""
        if self.was_in_cleanup:
            return "give it back before the await in the cleanup, or shield that await"
        is_task = isinstance(self.taking, Started) and self.taking.kind.name == "task"
        return _HANDOVERS.get(self.duty) or (None if is_task else "give it back in a finally")


def _leak(cancelled_at: Frame, origin: Frame, words: str, next_step: str | None) -> Leak:
    return Leak(
        kind="cancellation",
        function=cancelled_at.function,
        origin=origin,
        created_by=origin,
        cancelled_at=cancelled_at,
        left=f"{words} at {origin._short_file}:{origin.line}",
        likely_fix=next_step,
    )


def find(unwindings: Sequence[Unwinding], duties: Duties) -> Iterator[Leftover]:
    """The calls have ended, and come innermost first. Each leftover is put down to the first with a duty for it."""
    found = set()
    has_cleaned_up = any(each.has_cleaned_up for each in unwindings)
    for unwinding in unwindings:
        if (cancelled_at := unwinding.cancelled_at) is None:
            continue
        for taking in unwinding.call.held.values():
            duty = duties.get((function_of(unwinding.call.frame), taking.name))
            if duty is not None and isinstance(taking, Started):
                duty = _duty_for_started(taking, duty, unwinding.call, has_cleaned_up)
            if duty is not None and taking.identity not in found and not (duty in _HANDOVERS and unwinding.returned):
                found.add(taking.identity)
                yield Leftover(taking, duty, cancelled_at, unwinding.was_cancelled_in_cleanup)


def _duty_for_started(started: Started, duty: Duty, call: TracedCall, has_cleaned_up: bool) -> Duty | None:
    """What an object keeps is for its later `close`. What cleanup may have asked to stop gets time to end."""
    if started.is_shielded:
        return None
    if duty not in (Duty.RETURNS, Duty.WAITS_FOR):
        return duty
    roots = [*call.reach.roots, *call.reach.module.values()]
    is_kept = not started.is_lent() and started.is_among(reach.held_by(roots, _KEPT_DEPTH))
    if duty is Duty.RETURNS:
        return None if is_kept else duty
    return Duty.GIVES_BACK if is_kept or has_cleaned_up else duty


def leaks_of(leftovers: Sequence[Leftover], frames: Frames) -> list[Leak]:
    """One for each line. What a leftover task has started is part of it."""
    identities = {each.taking.identity for each in leftovers}
    leaks: dict[Hashable, Leak] = {}
    for each in sorted(leftovers, key=_vagueness):
        parent = each.taking.parent if isinstance(each.taking, Started) else None
        if parent is None or parent.identity not in identities:
            leaks.setdefault(key_of(leak := each.leak(frames)), leak)
    return list(leaks.values())


def _vagueness(leftover: Leftover) -> int:
    """A task or a lock says more than state does, and a short path more than a long one."""
    return leftover.taking.label.count(".") if isinstance(leftover.taking, StateTaking) else -1
