"""asyncio tasks."""

import asyncio
import gc
import sys
import types
from _thread import get_ident
from typing import Any

from leakguard._observe import names, stacks
from leakguard._observe.kinds.base import Kind, Sighting
from leakguard._observe.ledger import Origin, next_serial
from leakguard._observe.lineage import Lineage, current_task, running_loop
from leakguard._observe.loops import Judge, Loop, Loops
from leakguard._observe.patches import Function, Patches
from leakguard._observe.places import PLUMBING, Place, roles

_INTERNALS: dict[str, Any] = vars(asyncio.tasks)
_REGISTRY = _INTERNALS["_scheduled_tasks" if sys.version_info >= (3, 12) else "_all_tasks"]
_DESTROYED = "Task was destroyed but it is pending!"


def everywhere() -> list[asyncio.Task[Any]]:
    """The tasks of every loop, watched or not."""
    if sys.version_info >= (3, 14):  # its registry can only be read one loop at a time
        return [each for each in gc.get_objects() if names.is_a(each, asyncio.Task) and each.get_coro() is not None]
    return [task for ref in _REGISTRY.data.copy() if (task := ref())] + list(_INTERNALS.get("_eager_tasks", ()))


def is_pending(task: asyncio.Task[Any]) -> bool:
    """Pending, and none of the tasks that asyncio and anyio leave to the runner's sweep by design."""
    if task.done():
        return False
    coroutine = task.get_coro()
    if type(coroutine) is types.CoroutineType:
        return coroutine.cr_code.co_name != "_shutdown_process_pool_on_exit"  # anyio.to_process
    return type(coroutine).__name__ != "async_generator_athrow"  # an async generator's finaliser


def describe(task: asyncio.Task[Any]) -> Sighting:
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

    def __init__(self, patches: Patches, lineage: Lineage, loops: Loops, judge: Judge) -> None:
        self.table = lineage.tasks
        self._patches, self._lineage, self._loops, self._judge = patches, lineage, loops, judge
        self._loop_classes: tuple[type, ...] = ()
        self._note = self._make_note()
        # Up to Python 3.13 every task joins this weak set, however it was made. Later, only pure-Python ones.
        patches.put(_REGISTRY, "add", self._make_add(_REGISTRY.add))
        patches.wrap(_INTERNALS["_GatheringFuture"], "__init__", self._watch_gather)
        loops.each_class(self._patch_loop_class)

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

    def release(self) -> None:
        """Give back the silence that `_watch_gather` took."""
        for origin in self.table.since(0):
            if origin.silent and (task := origin()) is not None:
                task._log_destroy_pending = False

    def _patch_loop_class(self, cls: type) -> None:
        self._loop_classes += (cls,)
        self._patches.wrap(cls, "call_exception_handler", self._watch_destruction)
        if sys.version_info >= (3, 14):
            self._patches.wrap(cls, "create_task", self._watch_create_task)
            self._patches.wrap(cls, "get_debug", self._watch_direct_construction)

    def _make_note(self) -> Function:
        """The hot path: `Lineage.trace`, inlined for a task that the user's code starts inside another task."""
        lineage, table, origins, loops = self._lineage, self.table, self.table.origins, self._loops

        def note(task: asyncio.Task[Any], frame: Any) -> None:
            loop = running_loop()
            if loop is None:
                loops.driven(task.get_loop())
            elif not (lineage.blocks_open or lineage.callers):
                creator = current_task(loop)
                parent = origins.get(id(creator))
                if parent is not None and parent() is creator:
                    tag = parent.tag
                    if tag is None and get_ident() == lineage.main and not lineage.acting:
                        tag = lineage.ambient
                    while (role := roles.get((code := frame.f_code).co_filename)) == PLUMBING:
                        frame = frame.f_back
                    if role == 0 and tag is not None:
                        origin = Origin(task)
                        origin.serial = next_serial()
                        origin.tag = tag
                        origin.parent = parent.serial
                        origin.code = code
                        origin.offset = frame.f_lasti
                        origin.module = frame.f_globals.get("__name__", "<unknown>")
                        table.add(id(task), origin)
                        return
            table.add(id(task), lineage.trace(task, is_task=True))

        return note

    def _make_add(self, original: Function) -> Function:
        patches, note, getframe = self._patches, self._note, sys._getframe

        def add(task: asyncio.Task[Any]) -> None:
            original(task)
            if patches.active:
                try:
                    note(task, getframe().f_back or getframe())
                except Exception as error:
                    patches.fault(error)

        return add

    def _watch_create_task(self, original: Function) -> Function:
        patches, note, getframe = self._patches, self._note, sys._getframe

        def create_task(loop: Loop, /, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            task = original(loop, *args, **kwargs)
            try:
                if patches.active and names.is_a(task, asyncio.Task):
                    if (made := task._source_traceback) and made[-1].filename == __file__:
                        del made[-1]  # debug mode says where a task was made, and that is not here
                    note(task, getframe().f_back or getframe())
            except Exception as error:
                patches.fault(error)
            try:
                return task
            finally:
                del task  # an eager task's traceback may hold this frame

        return create_task

    def _watch_direct_construction(self, original: Function) -> Function:
        """On Python 3.14, all that `Task(...)` calls is `get_debug`, when the task is one of the youngest objects."""
        patches, getframe = self._patches, sys._getframe
        handle_init = asyncio.Handle.__init__.__code__
        other_sites: dict[tuple[int, int], types.CodeType] = {}  # those that turned out to make no task

        def get_debug(loop: Loop) -> object:
            frame = getframe().f_back
            if frame is not None and (code := frame.f_code) is not handle_init and patches.active:
                site = id(code), frame.f_lasti
                if site not in other_sites:
                    with patches:
                        if code.co_name != "create_task" and (task := _half_built_task(loop)) is not None:
                            self._note(task, frame)
                        else:
                            other_sites[site] = code
            return original(loop)

        return get_debug

    def _watch_gather(self, original: Function) -> Function:
        """`gather` tells its tasks to die silently, which would hide them from `_watch_destruction`."""
        patches, find = self._patches, self.table.of

        def init(future: object, children: list[Any], *, loop: Loop) -> None:
            original(future, children, loop=loop)
            if patches.active and isinstance(loop, self._loop_classes):
                with patches:
                    for child in children:
                        if (origin := find(child)) is not None and not child._log_destroy_pending:
                            origin.silent = child._log_destroy_pending = True

        return init

    def _watch_destruction(self, original: Function) -> Function:
        def call_exception_handler(loop: Loop, context: dict[str, Any]) -> object:
            with self._patches:
                if self._patches.active and context.get("message") == _DESTROYED:
                    task = context.get("task")
                    origin = self.table.origins.get(id(task))
                    # The collector has cleared the weak reference, so only the id is left to go by. A task whose
                    # constructor failed on a closed loop was never noted, and may have a dead one's id.
                    if origin is not None and task is not None and origin() in (None, task):
                        if loop not in self._loops.closed and is_pending(task):
                            self._judge.collected(origin, task)
                        if origin.silent:
                            return None
            return original(loop, context)

        return call_exception_handler


def _half_built_task(loop: Loop) -> asyncio.Task[Any] | None:
    just_collected = gc.get_count()[0] < 32  # a collection moves the youngest objects up a generation
    for generation in range(3 if just_collected else 1):
        youngest = gc.get_objects(generation)
        for each in reversed(youngest if generation else youngest[-32:]):
            if names.is_a(each, asyncio.Task) and each._loop is loop and each.get_coro() is None and not each.done():
                task: asyncio.Task[Any] = each
                return task
    return None
