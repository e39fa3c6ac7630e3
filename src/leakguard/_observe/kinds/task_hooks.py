"""Sees asyncio tasks start, and sees them destroyed while pending. Every hook point here is private to asyncio."""

import asyncio
import gc
import inspect
import sys
import types
from _thread import get_ident
from asyncio import Task
from typing import Any

from leakguard._observe import names
from leakguard._observe.kinds.tasks import INTERNALS, REGISTRY, is_pending
from leakguard._observe.ledger import NEWEST, Origin, next_serial
from leakguard._observe.lineage import Lineage, current_task, running_loop
from leakguard._observe.loops import Judge, Loop, Loops
from leakguard._observe.patches import Function, Patches
from leakguard._observe.places import LOOP, PLUMBING, RUNNER, USER, roles

# A runner makes a task of each after every test. They are not worth noting.
_SHUTDOWN_STEPS = {
    id(getattr(step, "__code__", step))
    for step in (asyncio.BaseEventLoop.shutdown_asyncgens, asyncio.BaseEventLoop.shutdown_default_executor)
}
_CREATE_TASK = getattr(asyncio.tasks.create_task, "__code__", None)
_RELAYS = {  # like `create_task`, they only pass a coroutine on to the loop
    id(getattr(relay, "__code__", relay))
    for relay in (INTERNALS.get("_ensure_future", asyncio.tasks.ensure_future), asyncio.TaskGroup.create_task)
}
_LOOP_CREATE_TASK = inspect.unwrap(asyncio.BaseEventLoop.create_task).__code__
_ASKS_PID = sys.version_info < (3, 12)
_BETWEEN = (LOOP, PLUMBING)
_DESTROYED = "Task was destroyed but it is pending!"


class TaskHooks:
    def __init__(self, patches: Patches, lineage: Lineage, loops: Loops, judge: Judge) -> None:
        self.table = lineage.tasks
        self._patches, self._lineage, self._loops, self._judge = patches, lineage, loops, judge
        self._loop_classes: tuple[type, ...] = ()
        self._note = self._make_note(None)
        # Up to Python 3.13 every task joins this weak set, however it was made. Later, only pure-Python ones.
        if "add" in vars(REGISTRY):  # another tool has hooked it, and must still be called
            patches.after(REGISTRY, "add", lambda result, args, kwargs: self._note(args[0]))
        else:
            patches.put(REGISTRY, "add", self._make_note(REGISTRY.add))
        patches.wrap(INTERNALS["_GatheringFuture"], "__init__", self._watch_gather)
        loops.each_class(self._patch_loop_class)

    def release(self) -> None:
        """Give back the silence that `_watch_gather` took."""
        for origin in self.table.since(0):
            if hasattr(origin, "silent") and (task := origin()) is not None:
                task._log_destroy_pending = False

    def _patch_loop_class(self, cls: type) -> None:
        self._loop_classes += (cls,)
        self._patches.wrap(cls, "call_exception_handler", self._watch_destruction)
        if sys.version_info >= (3, 14):
            self._patches.wrap(cls, "create_task", self._watch_create_task)
            self._patches.wrap(cls, "get_debug", self._watch_direct_construction)

    def _make_note(self, register: Function | None) -> Function:
        """The hot path: the two commonest cases of `Lineage.trace`, inlined. It is called as `note(task)`.

        With `register`, it stands in for the `add` of asyncio's weak set of tasks. Our weak reference then serves
        that set too, which saves making a second.
        """
        patches, lineage, loops, table = self._patches, self._lineage, self._loops, self.table
        origins, getframe = table.origins, sys._getframe
        on_death, enrol = (REGISTRY._remove, REGISTRY.data.add) if register else (None, None)
        depth = 1 if register else 2

        removals = getattr(REGISTRY, "_pending_removals", ())
        latest: Any = lambda: None  # noqa: E731 - then the origin of the last task to start another

        def note(task: Any) -> None:
            nonlocal latest
            if not patches.active:
                if register is not None:
                    register(task)
                return
            origin = Origin(task, on_death)
            if enrol is not None:
                if removals:
                    REGISTRY._commit_removals()
                enrol(origin)
            try:
                # On Python 3.11 `running_loop` makes a system call, which can cost as much as all the rest.
                loop = getattr(task, "_loop", None) if _ASKS_PID else None
                if loop is None or getattr(loop, "_thread_id", None) != get_ident():
                    loop = running_loop()
                if loop is None and id(getattr(task.get_coro(), "cr_code", None)) in _SHUTDOWN_STEPS:
                    origins.pop(id(task), None)
                    return
                # Each frame that we look at costs as much as all our notes, so skip the loop's `create_task`.
                try:
                    frame: Any = getframe(2)
                    frame = frame.f_back if (code := frame.f_code) is _CREATE_TASK or id(code) in _RELAYS else None
                except ValueError:
                    frame = None
                if frame is None:
                    frame = getframe(depth)
                    if register and frame.f_code is not _LOOP_CREATE_TASK:
                        frame = _past_task_factory(frame, task)
                start = frame
                while (role := roles.get((code := frame.f_code).co_filename)) == PLUMBING and (back := frame.f_back):
                    frame = back
                if loop is None:
                    while role in _BETWEEN and (frame := frame.f_back):
                        role = roles.get(frame.f_code.co_filename)
                    if role == RUNNER:  # a test's or a fixture's own task
                        origin.tag, origin.parent, origin.code, origin.offset = None, 0, None, 0
                        origin.root = True
                    else:
                        loops.driven(task.get_loop())
                        origin = lineage.trace(task, task_caller=start)
                elif (
                    role == USER
                    and not (lineage.blocks_open or lineage.callers or lineage.acting)
                    and (creator := current_task(loop)) is not None
                    and ((parent := latest)() is creator or (parent := table.of(creator)) is not None)
                    and ((tag := parent.tag) is not None or get_ident() == lineage.main)
                ):
                    latest = parent
                    origin.tag = lineage.ambient if tag is None else tag
                    origin.parent = parent.serial
                    origin.code = code
                    origin.offset = frame.f_lasti
                else:
                    if lineage.blocks_open:
                        loops.driven(loop)  # it may be older than the first watch
                    origin = lineage.trace(task, task_caller=start)
                origin.serial = serial = next_serial()
                if origin.tag and serial > NEWEST[0]:  # from here on, `Table.add`, inlined
                    NEWEST[0] = serial
                origins.pop(key := id(task), None)
                origins[key] = origin
                if len(origins) > table.limit:
                    table.shrink()
            except Exception as error:
                patches.fault(error)

        return note

    def _watch_create_task(self, original: Function) -> Function:
        patches, note = self._patches, self._note

        def create_task(loop: Loop, coro: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            task = original(loop, coro, **kwargs) if kwargs else original(loop, coro)
            try:
                if patches.active and (type(task) is Task or names.is_a(task, Task)):
                    if (made := task._source_traceback) and made[-1].filename == __file__:
                        del made[-1]  # debug mode says where a task was made, and that is not here
                    note(task)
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
        # The hot callers. They make no task, or one that `_watch_create_task` sees.
        handle_init, base = asyncio.Handle.__init__.__code__, _LOOP_CREATE_TASK
        other_sites: dict[tuple[int, int], types.CodeType] = {}  # those that turned out to make no task

        def get_debug(loop: Loop) -> object:
            try:
                code = (frame := getframe(1)).f_code
            except ValueError:  # called by a loop that has no Python below it
                return original(loop)
            if code is not handle_init and code is not base and (site := (id(code), frame.f_lasti)) not in other_sites:
                with patches:
                    if patches.active and code.co_filename != __file__ and (task := _half_built_task(loop)) is not None:
                        self._note(task)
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
                    for child in [child for child in children if not getattr(child, "_log_destroy_pending", True)]:
                        if (origin := find(child)) is not None:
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
                        if not self._loops.was_judged(loop) and is_pending(task):
                            self._judge.collected(origin, task)
                        if hasattr(origin, "silent"):
                            return None
            return original(loop, context)

        return call_exception_handler


def _past_task_factory(caller: types.FrameType, task: Task[Any]) -> types.FrameType:
    """A task factory makes every task on its loop, so whoever asked it for this one is the creator."""
    factory = task.get_loop().get_task_factory()
    frame: types.FrameType | None = None if factory is None else caller
    for _ in range(5):
        if frame is None or frame.f_code.co_flags & inspect.CO_COROUTINE:
            break
        if frame.f_code is _LOOP_CREATE_TASK or frame.f_code is getattr(factory, "__code__", None):
            caller = frame.f_back or frame
        frame = frame.f_back
    return caller


def _half_built_task(loop: Loop) -> Task[Any] | None:
    just_collected = gc.get_count()[0] < 32  # a collection moves the youngest objects up a generation
    for generation in range(3 if just_collected else 1):
        youngest = gc.get_objects(generation)
        for each in reversed(youngest if generation else youngest[-32:]):
            if names.is_a(each, Task) and each._loop is loop and each.get_coro() is None and not each.done():
                task: Task[Any] = each
                return task
    return None
