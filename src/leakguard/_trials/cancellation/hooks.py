"""What cancellation trials need and asyncio and anyio keep private. Only a trial process uses it."""

import asyncio
import functools
import sys
import types
from collections.abc import Generator, Iterator
from typing import Any, Literal

from leakguard._cpython import names
from leakguard._cpython.real import running_loop
from leakguard._cpython.tasks import current_task, is_task

# The attribute that holds the state of each of these classes.
STATE_OF = {
    "asyncio.queues.Queue": "_queue",
    "asyncio.locks.Event": "_value",
    "queue.Queue": "queue",
    "threading.Event": "_flag",
    "anyio._backends._asyncio.CapacityLimiter": "_borrowers",
    "anyio._core._synchronization.CapacityLimiterAdapter": "_internal_limiter",
    "starlette.datastructures.State": "_state",
}

SIGNALLED: set[int] = set()  # pids
_yielding: dict[object, BaseException | None] = {}  # the tasks that are in `sleep(0)`, each with an error to raise


def running_task() -> Any:
    return None if (loop := running_loop()) is None else current_task(loop)


def watch_bare_yields() -> None:
    """To a trace function, a coroutine that is suspended in `sleep(0)` looks like one that has raised."""

    @types.coroutine
    def sleep0() -> Generator[None]:
        task = running_task()
        _yielding[task] = None
        try:
            yield
        finally:
            error = _yielding.pop(task, None)
        if error is not None:
            raise error

    vars(asyncio.tasks)["__sleep0"] = sleep0


def watch_signals() -> None:
    """A child that has been killed counts as stopped, though it takes a moment to end."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.kill", "os.killpg") and arguments[1]:
            SIGNALLED.add(arguments[0])

    sys.addaudithook(audit)


def is_in_bare_yield() -> bool:
    return bool(_yielding) and running_task() in _yielding


def _callbacks(future: Any) -> list[Any]:
    return [callback for callback, _ in getattr(future, "_callbacks", None) or ()]


def _name(callback: object) -> str:
    function = callback.func if type(callback) is functools.partial else callback
    return getattr(function, "__qualname__", "")


def _closed_over(function: Any, name: str) -> Any:
    function = getattr(function, "func", function)
    return dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))[name].cell_contents


def is_shielded(future: Any) -> bool:
    """Whether `asyncio.shield`, or a library's copy of it, is around it or around a `gather` of it."""
    if any("shield.<locals>." in _name(callback) for callback in _callbacks(future)):
        return True
    return any(is_shielded(outer) for outer, _ in _woken_by(future))


def is_in_shielded_scope(task: Any) -> bool:
    return any(scope.shield for scope in _anyio_scopes(task))


def _anyio_scopes(task: Any) -> Iterator[Any]:
    """Innermost first."""
    state = getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", {}).get(task)
    scope = None if state is None else state.cancel_scope
    while scope is not None:
        yield scope
        scope = scope._parent_scope


def _woken_by(future: Any) -> Iterator[tuple[Any, bool]]:
    """The futures that wait for it, each with whether cancelling that one cancels it."""
    for callback in _callbacks(future):
        if (name := _name(callback)) == "gather.<locals>._done_callback":
            yield _closed_over(callback, "outer"), True
        elif name == "_release_waiter":  # `wait_for` on Python 3.11
            yield callback.args[0], True
        elif name == "_wait.<locals>._on_completion":
            yield _closed_over(callback, "waiter"), False


def awaiter_of(future: Any) -> Any:
    """The task whose cancellation would reach `future`: it awaits it directly, or through `gather` or `wait_for`."""
    for callback in _callbacks(future):
        owner: Any = getattr(callback, "__self__", None)
        if is_task(owner) and owner._fut_waiter is future:
            return owner
    awaiters = (awaiter_of(outer) for outer, cancels in _woken_by(future) if cancels)
    return next((each for each in awaiters if each is not None), None)


def leads_to(future: Any, awaited: object) -> bool:
    """Whether to await `awaited` is to wait for `future`."""
    if future is awaited or any(leads_to(outer, awaited) for outer, _ in _woken_by(future)):
        return True
    return any(_name(each).startswith(("as_completed.", "_AsCompletedIterator.")) for each in _callbacks(future))


def group_host_of(task: Any) -> Any:
    """The task that entered the task group, asyncio's or anyio's, in which `task` runs."""
    for callback in _callbacks(task):
        if _name(callback) == "TaskGroup._on_task_done":
            return callback.__self__._parent_task
    hosts = (scope._host_task for scope in _anyio_scopes(task))
    return next((host for host in hosts if host is not task and host is not None), None)


def wait_state(task: Any) -> Literal["cancelled", "woken", "waiting"]:
    """A task in `sleep(0)` counts as waiting."""
    if task._must_cancel:
        return "cancelled"
    return "woken" if task._fut_waiter is not None and task._fut_waiter.done() else "waiting"


def fail_wait(task: Any, error: Exception) -> None:
    """Have the task's await raise `error`, as if what it waits for had failed."""
    if (waiter := task._fut_waiter) is None:
        _yielding[task] = error
        return
    for callback, context in waiter._callbacks or ():
        if getattr(callback, "__self__", None) is task:
            waiter.remove_done_callback(callback)
            waiter.cancel()
            failed = waiter.get_loop().create_future()
            failed.set_exception(error)
            failed.add_done_callback(callback, context=context)


def is_yielded_value(value: object) -> bool:
    """Whether a trace function was given this for an async generator's `yield`."""
    return names.class_name(type(value)) == "builtins.async_generator_wrapped_value"


def result_of(future: Any) -> object:
    """None unless it has one."""
    return future._result
