"""Direct waits between asyncio's tasks, which leak reports show. They need no search for holders."""

import graphlib
from asyncio import Future  # bound now, since tests mock the package's names
from typing import Any

from leakguard._cpython import names
from leakguard._waits.hooks import tasks


def is_main(task: Any) -> bool:
    """Whether a loop is being run until this task is done."""
    if tasks.is_trios(task):
        return tasks.is_trios_main(task)
    callbacks = tasks.callbacks_of(task) if tasks.is_task(task) else ()
    functions = (each for each in callbacks if type(each).__name__ in ("function", "cython_function_or_method"))
    return any("run_until_complete" in function.__qualname__ for function in functions)


def awaited_future(task: Any) -> str | None:
    """The task or future that it is suspended on, in words."""
    waiter = tasks.waiter_of(task)
    if waiter is None:
        return None
    if tasks.is_task(waiter):
        return f"task {names.of_coroutine(waiter.get_coro()).function}"
    return "asyncio.gather" if tasks.is_gathering(waiter) else "asyncio.Future"


def in_cycles(pending: list[Any]) -> set[int]:
    """The ids of the tasks that await one another, directly or through `gather`, and so can never finish."""
    waits = {
        id(task): [id(each) for each in tasks.wait_on_future(waiter).awaited]
        for task in pending
        if type(waiter := tasks.waiter_of(task)) is not Future and tasks.is_future(waiter)
    }
    cyclic: set[int] = set()
    while waits:
        try:
            graphlib.TopologicalSorter(waits).prepare()
        except graphlib.CycleError as error:
            cyclic.update(error.args[1])
            waits = {task: awaited for task, awaited in waits.items() if task not in cyclic}
        else:
            break
    return cyclic
