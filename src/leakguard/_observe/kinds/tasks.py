"""asyncio tasks: which count, and how to describe one. `task_hooks` sees them start."""

import asyncio
import gc
import sys
import types
from asyncio import Future, Task  # bound now, since tests mock the package's names
from collections.abc import Hashable
from typing import Any

from leakguard._observe import names, stacks
from leakguard._observe.kinds.base import Kind, Sighting
from leakguard._observe.ledger import Origin, Table
from leakguard._observe.loops import Loop
from leakguard._observe.places import USER, Place, roles

INTERNALS: dict[str, Any] = vars(asyncio.tasks)
REGISTRY = INTERNALS["_scheduled_tasks" if sys.version_info >= (3, 12) else "_all_tasks"]


def everywhere() -> list[Task[Any]]:
    """The tasks of every loop, watched or not."""
    if sys.version_info >= (3, 14):  # its registry can only be read one loop at a time
        return [each for each in gc.get_objects() if names.is_a(each, Task) and each.get_coro() is not None]
    return [task for ref in REGISTRY.data.copy() if (task := ref())] + list(INTERNALS.get("_eager_tasks", ()))


def is_pending(task: Task[Any]) -> bool:
    """Pending, and none of the tasks that asyncio and anyio leave to the runner's sweep by design."""
    if task.done():
        return False
    coroutine = task.get_coro()
    if type(coroutine) is types.CoroutineType:
        return coroutine.cr_code.co_name != "_shutdown_process_pool_on_exit"  # anyio.to_process
    return type(coroutine).__name__ != "async_generator_athrow"  # an async generator's finaliser


def describe(task: Task[Any]) -> Sighting:
    coroutine = task.get_coro()
    target = names.of_coroutine(coroutine)
    frames = stacks.of_coroutine(coroutine)
    frames = stacks.from_entry(frames, target.function) or frames
    stack = [Place.of(frame) for frame in frames]
    if not stack and type(coroutine) is types.CoroutineType:  # the collector has closed it
        stack = [Place(coroutine.cr_code, 0, names.module_of_code(coroutine.cr_code))]
    return Sighting(
        target,
        task.get_name(),
        stack,
        waiting_on=stacks.library_call(frames) or stacks.awaited_future(task),
        likely_fix=stacks.stop_method(target, frames),
        cancelled=bool(task.cancelling()) and not task._must_cancel,  # type: ignore[attr-defined]
    )


class Tasks(Kind):
    name = "task"

    def __init__(self, table: Table) -> None:
        self.table = table

    def likeness(self, thing: Any) -> Hashable:
        coroutine = thing.get_coro()
        if type(coroutine) is not types.CoroutineType or type(thing._fut_waiter) is not Future:
            return None
        code, frame = coroutine.cr_code, coroutine.cr_frame
        if frame is None or coroutine.__qualname__ != code.co_qualname or roles.get(code.co_filename) != USER:
            return None  # a wrapper, or plumbing
        owner = frame.f_locals.get("self") if "self" in code.co_varnames or "self" in code.co_freevars else None
        marks = [id(type(owner)), thing.cancelling(), thing._must_cancel]
        while type(coroutine) is types.CoroutineType and (frame := coroutine.cr_frame) is not None:
            marks += id(frame.f_code), frame.f_lasti
            coroutine = coroutine.cr_await
        return tuple(marks) if type(coroutine).__name__ == "FutureIter" else None

    def is_live(self, origin: Origin, thing: Any) -> bool:
        return is_pending(thing)

    def target(self, origin: Origin, thing: Any) -> names.Target:
        return names.of_coroutine(thing.get_coro())

    def describe(self, origin: Origin, thing: Any) -> Sighting:
        return describe(thing)

    def loop_of(self, origin: Origin, thing: Any) -> Loop:
        loop: Loop = thing.get_loop()
        return loop

    def future_of(self, thing: Any) -> Any:
        return thing
