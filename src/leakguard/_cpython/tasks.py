"""asyncio's tasks: where they can be seen to start and to be destroyed, and what they keep private."""

import asyncio
import gc
import sys
import types
import weakref
from asyncio import Future, Task, all_tasks  # bound now, since tests mock the package's names
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, NamedTuple

from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.real import running_loop

_INTERNALS: dict[str, Any] = vars(asyncio.tasks)
_REGISTRY = "_scheduled_tasks" if sys.version_info >= (3, 12) else "_all_tasks"
_IN_PYTHON = _INTERNALS.get("_PyTask", Task)  # nest_asyncio makes every task one of these
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
DESTROYED = "Task was destroyed but it is pending!"

# A runner makes a task of each after every test. They are not worth noting.
SHUTDOWN_STEPS = {
    id(getattr(step, "__code__", step))
    for step in (asyncio.BaseEventLoop.shutdown_asyncgens, asyncio.BaseEventLoop.shutdown_default_executor)
}
RELAYS = {  # they only pass a coroutine on to the loop's `create_task`
    id(getattr(relay, "__code__", relay))
    for relay in (
        asyncio.tasks.create_task,
        _INTERNALS.get("_ensure_future", asyncio.tasks.ensure_future),
        asyncio.TaskGroup.create_task,
    )
}
CREATE_TASK = getattr(asyncio.tasks.create_task, "__code__", None)  # the usual one of those
CALLBACK: Any = getattr(getattr(asyncio.Handle, "_run", None), "__code__", None)  # the frame just outside a task's own
current_task: Callable[[Any], Any] = asyncio.current_task
LOOP_THREAD: str | None = None  # the attribute for the thread that runs a loop, where `running_loop` is slower
if sys.version_info < (3, 12):  # there the first is written in Python, and the second makes a system call
    current_task, LOOP_THREAD = _INTERNALS.get("_current_tasks", {}).get, "_thread_id"


class Hook(NamedTuple):
    """How a task's start is reported."""

    depth: int  # frames from the listener up to the caller of `Task(...)`
    # If set, the listener stands in for `WeakSet.add`: it must make a weak reference with this callback, and enrol it.
    on_death: Function | None = None
    enrol: Function | None = None


def hook_starts(patches: Patches, listener: Callable[[Hook], Function]) -> None:
    """Have `listener(hook)` called with each new task, however it is made."""
    # Up to Python 3.13 every task joins this weak set. Later, only those written in Python.
    registry = _INTERNALS[_REGISTRY]
    if "add" in vars(registry):  # another tool has hooked it, and must still be called
        note = listener(Hook(3))
        patches.after(registry, "add", lambda result, args, kwargs: note(args[0]))
    else:  # our weak reference serves the set too, which saves making a second
        patches.put(registry, "add", listener(Hook(1, registry._remove, registry.data.add)))
    if sys.version_info >= (3, 14):
        _hook_constructor(patches, Task, listener(Hook(2)), ahead=True)


def hook_eager_failures(patches: Patches, failed: Callable[[Any], None]) -> None:
    """Call `failed` with each eager task that raises in its first step. Such a task never joins the weak set."""

    def note(task: Any) -> None:
        if task._log_traceback and patches.active:
            with patches:
                failed(task)

    if sys.version_info >= (3, 12):
        _hook_constructor(patches, _IN_PYTHON, note, ahead=False)
    if (3, 12) <= sys.version_info < (3, 14):  # later, `hook_starts` sees it
        _hook_constructor(patches, Task, note, ahead=False)


def _hook_constructor(patches: Patches, cls: Any, note: Function, *, ahead: bool) -> None:
    """For tasks that show themselves to no other hook. With `ahead`, an eager one is noted before its first step."""
    original: Function = cls.__init__

    def init(task: Any, /, *args: object, **kwargs: object) -> None:
        __tracebackhide__ = True
        try:
            if "eager_start" in kwargs and ahead and kwargs["eager_start"] and running_loop() is not None:
                # First, since it may start others before this returns. So the task cannot yet show its coroutine.
                note(task, args[0] if args else kwargs.get("coro"))
                original(task, *args, **kwargs)
            else:
                original(task, *args, **kwargs)
                note(task)
            if (made := task._source_traceback) and made[-1].filename == __file__:
                del made[-1]  # debug mode says where a task was made, and that is not here
        finally:
            del task, args  # an eager task's traceback holds this frame

    patches.put(_Unlocked(cls), "__init__", init)


class _Unlocked:
    """Sets attributes on an extension's class, by lifting its immutable flag for that moment."""

    def __init__(self, cls: type) -> None:
        import ctypes

        address = id(cls) + object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)  # of `tp_flags`
        flags = ctypes.c_ulong.from_address(address)
        if flags.value != cls.__flags__:
            raise LookupError(f"the flags of {cls.__name__} are not where CPython keeps them")
        object.__setattr__(self, "_parts", (cls, flags))

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return vars(self._parts[0])  # type: ignore[attr-defined]

    def __setattr__(self, name: str, value: object) -> None:
        cls, flags = self._parts  # type: ignore[attr-defined]
        locked = flags.value & _IMMUTABLE
        flags.value &= ~_IMMUTABLE
        try:
            setattr(cls, name, value)
        finally:
            flags.value |= locked


def self_test(was_noted: Callable[[Task[Any]], bool]) -> str | None:
    """Make and drop a task on a dummy loop. The hook point that missed it, if one did."""

    async def nothing() -> None: ...

    messages: list[str] = []
    loop: Any = _DummyLoop()
    loop.call_exception_handler = lambda context: messages.append(context["message"])
    coroutine = nothing()
    task = Task(coroutine, loop=loop, name="leakguard")
    coroutine.close()
    if not was_noted(task):
        return "asyncio.Task.__init__" if sys.version_info >= (3, 14) else f"asyncio.tasks.{_REGISTRY}"
    del task
    return None if messages == [DESTROYED] else "the loop's call_exception_handler"


class _DummyLoop:
    def __getattr__(self, name: str) -> Function:
        return lambda *args, **kwargs: None


def hook_gather(patches: Patches, silenced: Callable[[Any], bool]) -> None:
    """`gather` tells its tasks to be destroyed silently. That is undone for each of which `silenced(task)` is true."""

    def made(result: None, args: tuple[Any, ...], kwargs: object) -> None:
        for child in args[1]:
            try:
                if not child._log_destroy_pending:
                    child._log_destroy_pending = silenced(child)
            except AttributeError:  # a plain future
                pass

    patches.after(_INTERNALS["_GatheringFuture"], "__init__", made)


def hook_all_tasks(patches: Patches, asked: Function) -> None:
    patches.after(asyncio, "all_tasks", asked)


def hook_runners_list(patches: Patches, listed: Function) -> None:
    """The name under which `asyncio.Runner` asks for the tasks that it will cancel."""
    patches.after(asyncio.tasks, "all_tasks", listed)


def is_task(thing: object) -> bool:
    return issubclass(type(thing), (Task, _IN_PYTHON))


def silence(task: Any) -> None:
    task._log_destroy_pending = False


def everywhere() -> list[Task[Any]]:
    """The tasks of every loop, watched or not."""
    if sys.version_info >= (3, 14):  # its registry can only be read one loop at a time
        return [each for each in gc.get_objects() if is_task(each)]
    registry: set[weakref.ref[Any]] = _INTERNALS[_REGISTRY].data
    alive = [task for ref in registry.copy() if (task := ref()) is not None]
    return alive + list(_INTERNALS.get("_eager_tasks", ()))


def unfinished_on(loop: Any) -> list[Task[Any]]:
    """Like `asyncio.all_tasks` for a loop that is not running, and cheaper for each task of another loop."""
    if sys.version_info >= (3, 14):
        return list(all_tasks(loop))
    refs = _INTERNALS[_REGISTRY].data.copy()
    return [task for ref in refs if (task := ref()) is not None and task.get_loop() is loop and not task.done()]


def is_pending(task: Task[Any]) -> bool:
    """Built, not done, and none of the tasks that asyncio and anyio leave to the runner's sweep by design."""
    if task.done():
        return False
    coroutine: Coroutine[Any, Any, Any] | None = task.get_coro()  # type: ignore[assignment]
    if type(coroutine) is types.CoroutineType:
        return coroutine.cr_code.co_name != "_shutdown_process_pool_on_exit"  # anyio.to_process
    return coroutine is not None and type(coroutine).__name__ != "async_generator_athrow"  # a generator's finaliser


def coroutine_of(task: Any) -> Any:
    """None for an eager task that ended in its first step, where `get_coro` crashes early releases of Python 3.12."""
    return task._coro


def context_of(task: object) -> Context | None:
    """Task.get_context() is new in Python 3.12."""
    return next((held for held in gc.get_referents(task) if type(held) is Context), None)


def peek_error(future: Any) -> BaseException | None:
    """The exception of a task or future, which does not count as retrieved for this."""
    error: BaseException | None = future._exception
    return error


def outlived_cancel(task: Any) -> bool:
    return bool(task.cancelling()) and not task._must_cancel


def waiter_of(task: Any) -> Any:
    return task._fut_waiter


def awaited_tasks(task: Any) -> list[Task[Any]]:
    """The unfinished tasks that `task` awaits, directly or through `gather`."""
    waiter = task._fut_waiter
    if type(waiter) is Future:
        return []
    awaited = waiter._children if type(waiter).__name__ == "_GatheringFuture" else [waiter]
    return [each for each in awaited if is_task(each) and not each.done()]
