"""Names a task, callback or job from its traceback or a sampled stack, which still serves once it has ended."""

import itertools
from collections.abc import Sequence
from typing import Any

from leakguard._core.ledger import Origin
from leakguard._cpython import loops, names, tasks, tracers
from leakguard._cpython.places import RUNNER, USER, Place

Named = tuple[names.Target, Sequence[Place]]
_CALLBACK, _JOB = names.Target("<callback>", True), names.Target("<job>", True)


def of_task(task: Any, origin: Origin | None, stack: Sequence[Place]) -> Named:
    """Its function, and the stack from there inwards. A runner's own task is named after the test that it runs."""
    if tasks.coroutine_of(task) is None or (origin is not None and origin.owners is None):
        return of_callback(None, (), stack)
    present = [*(place.code for place in (origin.wrappers if origin else ())), *tracers.installed(task.get_loop())]

    def only_wraps(place: Place) -> bool:
        return place.role == RUNNER or names.is_wrapper(place.function) or tracers.is_made_by(place.code, present)

    inner = [*itertools.dropwhile(only_wraps, stack)]
    if 0 < len(inner) < len(stack):
        return names.Target(inner[0].function, inner[0].role != USER), inner
    return names.of_coroutine(task.get_coro()), stack


def of_callback(callback: Any, args: tuple[Any, ...], stack: Sequence[Place]) -> Named:
    """The same for a callback, which is None if the loop does not say. A transport's is named after its protocol's."""
    return _first_users(_CALLBACK if callback is None else loops.callback_behind(callback, args), stack)


def of_job(stack: Sequence[Place]) -> Named:
    """The same for an executor's job. A built-in, or a job in another process, leaves no frame to name it by."""
    return _first_users(_JOB, stack)


def _first_users(target: names.Target, stack: Sequence[Place]) -> Named:
    inner = [*itertools.dropwhile(lambda place: place.role != USER, stack)]
    return names.Target(inner[0].function, False) if inner and target.generic else target, inner or stack
