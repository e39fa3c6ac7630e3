"""Tasks that ended by raising, which may be why something that they were to deliver never came."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._cpython import tasks as asyncio_tasks
from leakguard._cpython.places import Place, module_of
from leakguard._waits.hooks import tasks


class EarlierCrash(NamedTuple):
    """It keeps nothing of the user's alive."""

    error: str
    stack: tuple[Place, ...]  # outermost first
    serial: int  # of the task's origin, or 0


def crash_of(error: BaseException, serial: int) -> EarlierCrash:
    stack, link = [], vars(BaseException)["__traceback__"].__get__(error)
    while link is not None:
        stack.append(Place(link.tb_frame.f_code, link.tb_lasti, module_of(link.tb_frame)))
        link = link.tb_next
    return EarlierCrash(names.error_text(error), tuple(stack), serial)


def crashes(session: Session | None, since: int | None) -> Iterator[EarlierCrash]:
    """Of the tasks that still exist: those whose exception nobody retrieved, and any that began after `since`."""
    known: list[tuple[Any, int]]
    if session is None:
        known = [(task, 0) for task in asyncio_tasks.everywhere()]
    else:
        known = [(origin(), origin.serial) for origin in session.origins.tasks.everything()]
    yield from [
        crash_of(error, serial)
        for task, serial in known
        if task is not None and task.done() and isinstance(error := asyncio_tasks.peek_error(task), Exception)
        if (since is not None and serial > since) or (tasks.is_unretrieved(task) and not task.get_loop().is_closed())
    ]
