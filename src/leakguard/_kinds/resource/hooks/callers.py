"""Finds the objects whose methods are running, across SQLAlchemy's greenlets and a client's helper tasks."""

import itertools
import sys
from collections.abc import Container, Iterable, Iterator
from types import FrameType

from leakguard._core.ledger import Origin, Table
from leakguard._cpython import names, stacks
from leakguard._cpython.places import LOOP, module_of, role_of
from leakguard._cpython.real import getframe, running_loop
from leakguard._cpython.tasks import current_task

_NEAR = 16  # frames: our wrappers, and the constructors of a few subclasses


def outside_greenlet() -> FrameType | None:
    """The frame that awaits this stack, if async SQLAlchemy is running it in a greenlet."""
    if (
        "sqlalchemy" not in sys.modules
        or (getcurrent := getattr(sys.modules.get("greenlet"), "getcurrent", None)) is None
    ):
        return None
    current = getcurrent()
    frame: FrameType | None = current.parent.gr_frame if type(current).__name__ == "_AsyncIoGreenlet" else None
    return frame


def receivers(tasks: Table[Origin], qualnames: Container[str]) -> Iterator[object]:
    """`self` in each calling method whose class has one of the qualnames, innermost first."""
    return _receivers(itertools.chain(_outwards(getframe(1)), _in_parent_task(tasks, qualnames)), qualnames)


def _receivers(frames: Iterable[FrameType], qualnames: Container[str]) -> Iterator[object]:
    """Other frames' variables are not read, since that keeps them alive for longer."""
    for frame in frames:
        code = frame.f_code
        cls = code.co_qualname.rpartition(".")[0]
        if cls == "ASGITransport":  # httpx is calling the app in this process, and what that opens is not the client's
            return
        if code.co_name == "greenlet_spawn":  # SQLAlchemy's own frames are suspended in a greenlet
            yield from _receivers(_outwards(getattr(frame.f_locals.get("context"), "gr_frame", None)), qualnames)
        elif code.co_argcount and cls in qualnames:
            receiver = frame.f_locals.get(code.co_varnames[0])
            while type(receiver).__name__ == "OptionEngine":  # `execution_options` makes a view of the same pool
                receiver = names.stored(receiver, "_proxied")
            yield receiver


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and role_of(frame) < LOOP:
        yield frame
        frame = frame.f_back


def _in_parent_task(tasks: Table[Origin], qualnames: Container[str]) -> Iterator[FrameType]:
    """The frames that started this task and still wait, if one is a method of those classes."""
    if (loop := running_loop()) is None or (origin := tasks.of(current_task(loop))) is None or not origin.parent:
        return
    codes = [line.code for line in origin.lines]
    if any(code.co_qualname.rpartition(".")[0] in qualnames for code in codes):
        for parent in tasks.since(origin.parent - 1)[:1]:
            if parent.serial == origin.parent and (task := parent()) is not None:
                yield from (each for each in reversed(stacks.of_coroutine(task.get_coro())) if each.f_code in codes)


def is_called_by(module: str) -> bool:
    """Whether code of that module is among the nearest callers."""
    frame: FrameType | None = getframe(1)
    for _ in range(_NEAR):
        if frame is None or module_of(frame) == module:
            return frame is not None
        frame = frame.f_back
    return False
