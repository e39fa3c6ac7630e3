"""What a task of asyncio or trio is waiting on, and how to end that wait with an exception."""

import asyncio
import concurrent.futures
import functools
import gc
import itertools
import math
import re
import types
from asyncio import Future, Task  # bound now, since tests mock the package's names
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from leakguard._cpython import anyio, names, stacks, tasks
from leakguard._cpython.peek import outwards
from leakguard._waits import wait
from leakguard._waits.hooks.frames import has_base, is_plumbing, self_of, values_of
from leakguard._waits.wait import CurrentWait

ThreadFuture = concurrent.futures.Future
_FUT_WAITER: Any = vars(Task).get("_fut_waiter")
_CALLBACKS: Any = vars(Future).get("_callbacks")
HAS_COMPILED_TASKS = type(_FUT_WAITER) is type(_CALLBACKS) is types.GetSetDescriptorType
_FUTURES = (Future, vars(asyncio.futures).get("_PyFuture", Future))
# By qualified name. asyncio, anyio and trio name their classes alike.
_PRIMITIVES = {
    "Lock.acquire": wait.LOCK,
    "_LockImpl.acquire": wait.LOCK,
    "Semaphore.acquire": wait.PERMIT,
    "CapacityLimiter.acquire_on_behalf_of": wait.PERMIT,
    "Event.wait": wait.EVENT,
    "Condition.wait": wait.CONDITION,
    "Barrier.wait": wait.BARRIER,
    "Queue.get": wait.ITEM,
    "MemoryObjectReceiveStream.receive": wait.ITEM,
    "MemoryReceiveChannel.receive": wait.ITEM,
    "Queue.put": wait.ROOM,
    "MemoryObjectSendStream.send": wait.ROOM,
    "MemorySendChannel.send": wait.ROOM,
    "Queue.join": wait.DRAINED,
    "StreamReader._wait_for_data": wait.DATA,
    "SocketStream.receive": wait.DATA,
    "SocketStream.receive_some": wait.DATA,
    "sleep": wait.SLEEP,
    "sleep_until": wait.SLEEP,
}
_DEFAULT_NAME = re.compile(r"Task-\d+|\w+(\.(\w+|<locals>))+")
_GROUP_EXITS = ("TaskGroup.__aexit__", "TaskGroup._aexit", "Nursery._nested_child_finished")
_AS_COMPLETED = ("as_completed.<locals>._wait_for_one", "_AsCompletedIterator._wait_for_one")
_AWAITERS = ("_wait", "wait_for", "_cancel_and_wait")
_DELIVERERS = ("TestRunner._run_tests_and_fixtures", "BlockingPortal._call_func")  # each sets a future that it holds
# Where a condition or one of anyio's adapters keeps the object that is really waited on.
_INNER = ["_lock", "_internal_lock", "_internal_semaphore", "_internal_limiter"]
_INNER += ["_Lock__original", "_Semaphore__original", "_CapacityLimiter__original"]
_WRAPPERS = ("Condition", "Lock", "Semaphore", "CapacityLimiter")


def is_trios(thing: object) -> bool:
    return type(thing).__name__ == "Task" and type(thing).__module__.startswith("trio.")


def is_task(thing: object) -> bool:
    return tasks.is_task(thing) or is_trios(thing)


def is_future(thing: object) -> bool:
    """Of asyncio, tasks included."""
    return issubclass(type(thing), _FUTURES)


def is_gathering(future: object) -> bool:
    return type(future).__name__ == "_GatheringFuture"


def is_done(task: Any) -> bool:
    return task not in task._runner.tasks if is_trios(task) else bool(task.done())


def chain_of(task: Any) -> list[Any]:
    """Its coroutines, outermost first."""
    return list(names.await_chain(_coroutine_of(task)))


def _coroutine_of(task: Any) -> Any:
    return task.coro if is_trios(task) else tasks.coroutine_of(task)


def name_of(task: Any) -> str | None:
    """The name that its starter gave it, if any. trio and anyio name a task after its function."""
    name = task.name if is_trios(task) else task.get_name()
    return name if type(name) is str and not _DEFAULT_NAME.fullmatch(name) else None


def scheduler_of(task: Any) -> Any:
    """Its loop, or trio's runner."""
    return task._runner if is_trios(task) else task.get_loop()


def is_trios_main(task: Any) -> bool:
    return task is task._runner.main_task


def is_running(chain: list[Any]) -> bool:
    return bool(chain) and bool(getattr(chain[0], "cr_running", False))


def waiter_of(task: Any) -> Any:
    """The future that an asyncio task is suspended on, read without calling a subclass's code."""
    return _FUT_WAITER.__get__(task) if _is_compiled(task) else task._fut_waiter


def _is_compiled(future: object) -> bool:
    return HAS_COMPILED_TASKS and names.is_a(future, Future)


def callbacks_of(future: Any) -> list[Any]:
    return [callback for callback, _ in _callbacks_with_contexts(future)]


def is_wakeup(callback: object) -> bool:
    """Whether a future's callback only resumes a task."""
    is_method = type(callback) in (types.BuiltinFunctionType, types.MethodType)
    return is_method and getattr(callback, "__name__", None) in ("task_wakeup", "__wakeup")


def _callbacks_with_contexts(future: Any) -> list[tuple[Any, Any]]:
    return list((_CALLBACKS.__get__(future) if _is_compiled(future) else future._callbacks) or ())


def wait_of(task: Any, chain: list[Any]) -> CurrentWait:
    """For a task that is not running."""
    if is_trios(task):
        token = task._abort_func
        is_blocked = token is not None and task._cancel_status.effective_deadline() == math.inf
    else:
        token = waiter_of(task)
        is_blocked = is_future(token) and not token.done()
    inner = _plumbing_in(chain)
    if any(type(value).__name__ == "TimerHandle" for coroutine in inner for value in values_of(coroutine)):
        is_blocked = False
    if awaited := _awaited_in(inner, chain):
        return CurrentWait(wait.OTHERS, None, token, awaited, is_blocked)
    known = [(found, each) for each in inner if (found := _PRIMITIVES.get(names.code_of(each).co_qualname))]
    if known:  # the outermost says most, unless that is a condition which is taking its lock back
        primitive, coroutine = known[-1] if known[-1][0].is_held else known[0]
        return CurrentWait(primitive, self_of(coroutine), token, (), is_blocked and primitive is not wait.SLEEP)
    if is_future(token):
        return wait_on_future(token)._replace(is_blocked=is_blocked)
    return CurrentWait(wait.UNKNOWN, None, token, (), is_blocked)


def awaited_by(task: Any, chain: list[Any]) -> tuple[Any, ...]:
    """The `awaited` of an asyncio task's wait alone, which is much cheaper."""
    waiter = waiter_of(task)
    return _awaited_in(_plumbing_in(chain), chain) or _unfinished([waiter])


def _plumbing_in(chain: list[Any]) -> list[Any]:
    """The coroutines within the innermost one of a user or a library."""
    start = len(chain)
    while start and is_plumbing(names.code_of(chain[start - 1])):
        start -= 1
    return chain[start:]


def wait_on_future(future: Any) -> CurrentWait:
    behind = tuple(_behind(future))
    if len(behind) == 1 and not is_task(behind[0]):
        return CurrentWait(wait.FUTURE, behind[0], future, (), True)
    return CurrentWait(wait.OTHERS if behind else wait.FUTURE, future, future, behind, bool(behind))


def _awaited_in(inner: list[Any], chain: list[Any]) -> tuple[Any, ...]:
    """What a task group, `wait`, `wait_for`, `as_completed` or anyio's `to_thread` is waiting for."""
    function = names.code_of(inner[-1]).co_qualname if inner else None
    for coroutine in inner:
        name = names.code_of(coroutine).co_qualname
        if name in _GROUP_EXITS and (children := children_of(self_of(coroutine))):
            return tuple(children)
        if name in _AS_COMPLETED:
            return _unfinished(each for held in chain for value in values_of(held) for each in completing_in(value))
        if name == anyio.TO_THREAD and (workers := _workers_for(coroutine)):
            return workers
    values = values_of(inner[-1]) if function in _AWAITERS else []
    if function == "_wait":
        return _unfinished(each for value in values if type(value) is set for each in [*value])
    if function in ("wait_for", "_cancel_and_wait"):
        return _unfinished([value for value in values if is_future(value)][:1])
    return ()


def _workers_for(coroutine: Any) -> tuple[Any, ...]:
    """The thread that runs the job of this call of anyio's `to_thread`."""
    if (future := anyio.job_awaited_in(stacks.of_coroutine(coroutine))) is None:
        return ()
    jobs = (anyio.job_in(outwards(frame)) for frame in stacks.of_other_threads().values())
    return tuple(job["self"] for job in jobs if job.get("future") is future)


def _unfinished(futures: Iterable[Any]) -> tuple[Any, ...]:
    return tuple({id(each): each for future in futures if is_future(future) for each in _behind(future)}.values())


def _behind(future: Any) -> Iterator[Any]:
    """The unfinished tasks and plain futures that `future` stands for, through `gather`, `shield` and chaining."""
    if future.done():
        return
    if is_gathering(future):
        for child in future._children:
            yield from _behind(child)
    elif not tasks.is_task(future) and (source := _source_of(future)) is not None:
        yield from _behind(source)
    else:
        yield future


def _source_of(future: Any) -> Any:
    for callback in list(future._done_callbacks) if names.is_a(future, ThreadFuture) else callbacks_of(future):
        if type(callback) is types.FunctionType and callback.__name__ in ("_call_check_cancel", "_outer_done_callback"):
            cells = dict(zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True))
            if (cell := cells.get("source") or cells.get("inner")) is not None:
                return cell.cell_contents
    return None


def completing_in(value: object) -> list[Any]:
    """The futures that are left in what `asyncio.as_completed` returned, if `value` is that."""
    if type(value).__name__ == "_AsCompletedIterator":
        return [*names.stored(value, "_todo")]
    if type(value) is types.GeneratorType and value.gi_code.co_qualname == "as_completed":
        return [each for held in values_of(value) if type(held) is set for each in [*held] if is_future(each)]
    return []


def children_of(group: object) -> list[Any]:
    """The unfinished tasks of a task group or nursery. Empty for any other object."""
    if not has_base(group, "TaskGroup", "Nursery", "NurseryManager"):
        return []
    group = names.stored(group, "_nursery") or group
    members = names.stored(group, "_tasks") or names.stored(group, "_children")
    return [each for each in [*members] if is_task(each) and not is_done(each)] if type(members) is set else []


def delivered_by(task: Any) -> list[Any]:
    """If anyio's test runner or blocking portal runs this task: its variables, among them what it will complete."""
    outermost = itertools.islice(names.await_chain(_coroutine_of(task)), 3)
    return [value for each in outermost if names.code_of(each).co_qualname in _DELIVERERS for value in values_of(each)]


def is_in_condition_wait(chain: list[Any]) -> bool:
    return any(names.code_of(each).co_qualname == "Condition.wait" for each in chain)


def is_polled_through(task: Any, poller: object) -> bool:
    """`poller` is a loop, or trio's I/O manager."""
    return (task._runner.io_manager if is_trios(task) else task.get_loop()) is poller


def innermost_of(primitive: Any) -> Any:
    """The lock or semaphore behind a condition or an adapter."""
    while has_base(primitive, *_WRAPPERS):
        inner = next((found for name in _INNER if (found := names.stored(primitive, name)) is not None), None)
        if inner is None:
            break
        primitive = inner
    return primitive


def owners_of(primitive: object) -> list[Any]:
    """The tasks that a lock or limiter of anyio or trio knows to hold it."""
    borrowers = names.stored(primitive, "_borrowers")
    found = [names.stored(primitive, "_owner_task"), names.stored(primitive, "_owner")]
    return [each for each in (*found, *(borrowers if type(borrowers) is set else ())) if is_task(each)]


def is_unretrieved(task: Any) -> bool:
    return bool(task._log_traceback)


def detach(task: Any) -> Callable[[BaseException], None] | None:
    """On an asyncio task's loop: keep its future from resuming it. Returns a function that resumes it with an error."""
    waiter = waiter_of(task)
    for callback, context in _callbacks_with_contexts(waiter) if waiter is not None else ():
        if any(held is task for held in gc.get_referents(callback)):  # it passes the future's outcome to the task
            waiter.remove_done_callback(callback)
            waiter.add_done_callback(lambda future: future.cancelled() or future.exception())
            return functools.partial(_resume, task.get_loop(), callback, context)
    return None


def _resume(loop: Any, wakeup: Any, context: Any, error: BaseException) -> None:
    failed = loop.create_future()
    failed.set_exception(error)
    loop.call_soon(wakeup, failed, context=context)


def throw_in_trio(task: Any, token: object, error: BaseException) -> None:
    """From any thread, if the task is still in that wait. trio delivers Ctrl-C so: a nursery cancels its children."""

    def fail() -> None:
        raise error

    def deliver() -> None:
        if task._abort_func is token:
            task._attempt_abort(fail)

    task._runner.entry_queue.run_sync_soon(deliver)
