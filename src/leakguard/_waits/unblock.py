"""Ends the wait of a deadlocked thread with an exception, and cancels the tasks that it was waiting for."""

import contextlib
from asyncio import CancelledError
from collections.abc import Callable
from typing import Any

from leakguard._cpython.places import USER, role_of
from leakguard._waits import wait
from leakguard._waits.awaits import in_cycles
from leakguard._waits.graph import WaitGraph
from leakguard._waits.hooks import tasks, threads
from leakguard._waits.waiter import Waiter


def unblock(graph: WaitGraph, thread: Waiter, error: BaseException, interrupt: Callable[[], None]) -> None:
    """`interrupt` raises `error` in the thread itself. It is called unless the thread's loop can deliver the error.

    Whoever merely holds a lock is left alone, since it may belong to a fixture that later tests need.
    """
    awaited = [each for each in graph.reached_from([thread], graph.awaited_by) if each.is_task and each.stack is None]
    main = threads.main_future_in(thread.frames)
    runs_loop = main is not None or thread.wait.primitive is wait.POLL or threads.hosts_trio(thread.frames)
    is_loop_free = runs_loop and not (thread.wait.is_blocked and graph.step_of(thread))
    users = next((each for each in awaited if any(role_of(frame) == USER for frame in each.frames)), None)
    if is_loop_free and main is not None and not tasks.is_task(main):
        _soon(main.get_loop(), _fail_future, main, error, _on(main.get_loop(), awaited))
    elif is_loop_free and users is not None and tasks.is_trios(users.subject):
        tasks.throw_in_trio(users.subject, users.wait.token, error)
    elif is_loop_free and users is not None:
        # Those before it are a runner's, such as anyio's, and must live on.
        loop, below = users.subject.get_loop(), awaited[awaited.index(users) + 1 :]
        _soon(loop, _fail_task, users.subject, users.wait.token, error, _on(loop, below))
    else:
        interrupt()
        for loop in {each.subject.get_loop() for each in awaited if tasks.is_future(each.subject)}:
            _soon(loop, _cancel, _on(loop, awaited))


def _on(loop: object, waiters: list[Waiter]) -> list[Any]:
    return [each.subject for each in waiters if tasks.scheduler_of(each.subject) is loop]


def _soon(loop: Any, callback: Callable[..., None], *args: object) -> None:
    with contextlib.suppress(RuntimeError):  # it has been closed
        loop.call_soon_threadsafe(callback, *args)


def _fail_future(future: Any, error: BaseException, awaited: list[Any]) -> None:
    if not future.done():
        _cancel(awaited)
        future.set_exception(error)


def _fail_task(task: Any, future: Any, error: BaseException, awaited: list[Any]) -> None:
    if tasks.waiter_of(task) is not future or (resume := tasks.detach(task)) is None:
        return
    if id(task) in in_cycles([task, *awaited]):  # it must be out of the cycle before anyone is cancelled
        resume(error)
        task.get_loop().call_soon(_cancel, awaited)
    else:  # last, so that the others have let go of their locks when its `finally` blocks run
        _cancel(awaited if tasks.is_task(future) or tasks.is_gathering(future) else [future, *awaited])
        resume(error)


def _cancel(futures: list[Any]) -> None:
    """`Task.cancel` recurses for ever among tasks that await one another, so those are resumed directly."""
    cyclic = in_cycles([each for each in futures if tasks.is_task(each)])
    for future in futures:
        if not cyclic:
            future.cancel()
        elif tasks.is_task(future) and (resume := tasks.detach(future)) is not None:
            resume(CancelledError())
