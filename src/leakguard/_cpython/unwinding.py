"""Tells a task that is on its way out from one that is at work, by where its code can lead."""

import dis
import functools
import gc
import weakref
from asyncio import CancelledError  # bound now, since tests mock the package's names
from types import CodeType, CoroutineType
from typing import Any

from leakguard._cpython import names, tasks
from leakguard._cpython.places import PLUMBING, role_of

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NO_NEXT = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_JOINS = ("TaskGroup.__aexit__", "TaskGroup._aexit", "_wait", "wait_for", "_cancel_and_wait")


def awaits_of(task: Any) -> list[tuple[CodeType, int]]:
    """The code and offset of each await that a suspended task is in, outermost first."""
    awaits, coroutine = [], task.get_coro()
    while type(coroutine) is CoroutineType and (frame := coroutine.cr_frame) is not None:
        awaits.append((frame.f_code, frame.f_lasti))
        coroutine = coroutine.cr_await
    return awaits


class Cancelled:
    """Notes where a task waits, just before it is cancelled."""

    def __init__(self, task: Any) -> None:
        self._task = weakref.ref(task)
        self._awaits = awaits_of(task)

    def is_cleaning_up(self) -> bool:
        """Whether it is handling its cancellation, or has moved on to code that cannot lead back to where it was.

        A task that only waits for other tasks is not: that depends on them.
        """
        if (task := self._task()) is None:
            return False
        chain = list(names.await_chain(task.get_coro()))
        frames = [frame for frame in map(names.frame_of, chain) if frame is not None]
        if not frames or tasks.awaited_tasks(task):
            return False
        if any(role_of(frame) == PLUMBING and frame.f_code.co_qualname in _JOINS for frame in frames[-2:]):
            return False
        if any(map(_handles_cancellation, chain)):
            return True
        for frame, (code, offset) in zip(frames, self._awaits, strict=False):
            if frame.f_code is not code:
                break
            if frame.f_lasti != offset:
                return not _leads_to(code, frame.f_lasti, offset)
        return False


def _handles_cancellation(coroutine: object) -> bool:
    """The exception that a suspended coroutine is handling is the last thing that it shows to the collector."""
    error: Any = gc.get_referents(coroutine)[-1]
    for _ in range(10):  # cleanup may be handling an error of its own
        if not names.is_a(error, BaseException):
            break
        if names.is_a(error, CancelledError):
            return True
        error = vars(BaseException)["__context__"].__get__(error)
    return False


def is_repeating(task: Any) -> bool:
    """Whether it waits inside a loop of its code, as a poller does."""
    frames = filter(None, map(names.frame_of, names.await_chain(task.get_coro())))
    return any(_leads_to(frame.f_code, frame.f_lasti, frame.f_lasti) for frame in frames)


@functools.lru_cache(maxsize=256)
def _leads_to(code: CodeType, start: int, goal: int) -> bool:
    """Whether, once the await at the offset `start` has returned, that at `goal` can be reached."""
    bytecode: Any = dis.Bytecode(code)
    steps, successors = list(bytecode), {}
    for step, following in zip(steps, [*steps[1:], steps[0]], strict=True):
        handlers = [entry.target for entry in bytecode.exception_entries if entry.start <= step.offset < entry.end]
        onward = [] if step.opname.startswith(_NO_NEXT) else [following.offset]
        successors[step.offset] = handlers + onward + ([step.argval] if step.opcode in _JUMPS else [])
    # An await is itself a small loop, which begins with SEND and is left by that instruction's jump.
    sends = [step for step in steps if step.opname == "SEND"]
    reached = [step.argval for step in sends if step.offset <= start][-1:]
    for offset in reached:
        reached += successors.pop(offset, ())
    return any(offset in reached for offset in [step.offset for step in sends if step.offset <= goal][-1:])
