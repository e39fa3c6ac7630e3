"""trio's tasks: where they can be seen to start, and the moment before `trio.run` cancels its system tasks."""

import gc
import math
import sys
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any

from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import USER, module_of, role_of

_RUN = "trio._core._run"
Judgement = Callable[[], Coroutine[Any, Any, None]]


def hook(patches: Patches, spawned: Callable[[Any, bool], None], ending: Callable[[Any], Judgement | None]) -> None:
    """`spawned(task, is_system)` is called for each task. What `ending(runner)` returns is run after the main task."""

    def make(original: Function) -> Function:
        def task_exited(runner: Any, task: Any, outcome: object) -> object:
            if patches.active:
                with patches, patches.hooking("trio's tasks"):
                    if task is runner.main_task and (judgement := ending(runner)) is not None:
                        runner.spawn_impl(judgement, (), task.parent_nursery, "leakguard")
            try:
                return original(runner, task, outcome)
            finally:
                del outcome, task

        return task_exited

    def apply(module: Any) -> None:
        patches.after(module.Runner, "spawn_impl", lambda task, _, kwargs: spawned(task, "system_task" in kwargs))
        patches.wrap(module.Runner, "task_exited", make)

    patches.when_imported(_RUN, "trio's tasks", apply)


def is_users_call(frame: FrameType | None) -> bool:
    """Whether it is a user or a library that calls `spawn_system_task` on this stack, and not trio or anyio."""
    while frame is not None and (
        frame.f_code.co_name == "spawn_system_task" or module_of(frame).startswith("leakguard._")
    ):
        frame = frame.f_back
    return frame is not None and role_of(frame) == USER


def _here(name: str) -> Any:
    return getattr(getattr(sys.modules.get(_RUN), "GLOBAL_RUN_CONTEXT", None), name, None)


def current_task() -> Any:
    return _here("task")


def current_runner() -> Any:
    return _here("runner")


def runner_of(task: Any) -> Any:
    return task._runner


def is_pending(task: Any) -> bool:
    return task in task._runner.tasks


def is_machinery(task: Any) -> bool:
    """Whether it is one of the two that every run has."""
    return task.parent_nursery is None or task.name == "<TrioToken.run_sync_soon task>"


def everywhere() -> list[Any]:
    cls = getattr(sys.modules.get(_RUN), "Runner", None)
    runners = [each for each in gc.get_objects() if type(each) is cls] if cls else []
    return [task for runner in runners for task in runner.tasks.copy()]


class SuspendedDeadlines:
    """Keeps the deadlines of a run's tasks from passing, unless a task is cancelled already. None is no run."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._left: dict[Any, float] = {}  # by cancel scope

    def update(self) -> None:
        for task in () if self._runner is None else self._runner.tasks:
            scopes: list[Any] = []
            status = task._cancel_status
            while status is not None:
                scopes, status = [*scopes, status._scope], status.parent
            for scope in () if any(each._cancel_called for each in scopes) else scopes:
                if scope.deadline != math.inf:
                    self._left[scope], scope.deadline = scope.deadline - self._runner.clock.current_time(), math.inf

    def end(self) -> None:
        for scope, left in self._left.items():
            scope.deadline = self._runner.clock.current_time() + left


async def checkpoint() -> None:
    await sys.modules["trio"].lowlevel.checkpoint()
