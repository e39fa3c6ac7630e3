"""Finds tasks that wait on one another, and so can never finish."""

import asyncio
import graphlib
from typing import Any

from leakguard._observe.stacks import awaited_tasks


def tasks_in_cycles(tasks: list[asyncio.Task[Any]]) -> set[int]:
    """The ids of those on a cycle."""
    waits = {id(task): [id(each) for each in awaited] for task in tasks if (awaited := awaited_tasks(task))}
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
