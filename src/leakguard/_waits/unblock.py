"""Ends the wait of a deadlocked thread with an exception, and cancels the tasks that it was waiting for."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from leakguard._cpython.places import USER, role_of
from leakguard._waits import wait
from leakguard._waits.graph import Waiter, WaitGraph
from leakguard._waits.hooks import tasks, threads


def unblock(graph: WaitGraph, thread: Waiter, error: BaseException, interrupt: Callable[[], None]) -> None:
    """`interrupt` raises `error` in the thread itself. It is called unless a task of the thread can take the error.

    Whoever merely holds a lock is left alone, since it may belong to a fixture that later tests need.
    """
    awaited = [each for each in graph.reached_from([thread], graph.awaited_by) if each.is_task and each.stack is None]
    runs_them = threads.main_future_in(thread.frames) is not None or threads.is_in_trio(thread.frames)
    is_held = thread.wait.is_blocked and graph.step_of(thread) is not None
    if not is_held and (runs_them or thread.wait.primitive is wait.POLL or threads.hosts_trio(thread.frames)):
        main = threads.main_future_in(thread.frames)
        if main is not None and not tasks.is_task(main):
            below = [each.subject for each in awaited if tasks.scheduler_of(each.subject) is main.get_loop()]
            _soon(main, functools.partial(_fail, main, error, below))
            return
        for index, waiter in enumerate(awaited):
            if any(role_of(frame) == USER for frame in waiter.frames):
                below = [each.subject for each in awaited[index + 1 :] if _shares_loop(each, waiter)]
                tasks.throw(waiter.subject, waiter.wait.token, error, below)
                return
    interrupt()
    _cancel(awaited)


def _fail(future: Any, error: BaseException, awaited: list[Any]) -> None:
    if not future.done():
        future.set_exception(error)
        for task in awaited:
            task.cancel()


def _shares_loop(one: Waiter, other: Waiter) -> bool:
    return tasks.scheduler_of(one.subject) is tasks.scheduler_of(other.subject)


def _cancel(waiters: list[Waiter]) -> None:
    for waiter in waiters:
        if tasks.is_future(waiter.subject):
            _soon(waiter.subject, waiter.subject.cancel)


def _soon(future: Any, callback: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has been closed
        future.get_loop().call_soon_threadsafe(callback)
