"""trio's tasks. Only a system task can leak, since a nursery waits for its own."""

import functools
from collections.abc import Iterator
from typing import Any

from leakguard._core.kind import Details, Living
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import names, trio
from leakguard._cpython.real import getframe
from leakguard._kinds._coroutines import describe_coroutine


class _Spawned(Origin):
    is_system = False
    named: names.Target | None = None  # a finished coroutine no longer shows its module


class TrioTasks(Living[_Spawned]):
    name = "task"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session

    def install(self) -> None:
        trio.hook(self.session.patches, self._spawned, self._ending)

    def _spawned(self, task: Any, is_system: bool) -> None:
        if trio.is_machinery(task):
            self.table.add(id(task), _Spawned.without_site(task, None))
            return
        origin = self.session.origins.trace(_Spawned, task, parent=self.table.of(trio.current_task()))
        if is_system and trio.is_users_call(getframe(1)):
            origin.is_system, origin.named = True, names.of_coroutine(task.coro)._replace(bound_to=None)
        elif is_system:
            origin.owners = None
        self.table.add(id(task), origin)

    def _ending(self, runner: Any) -> trio.Judgement | None:
        serials = [origin.serial for task in runner.tasks if (origin := self.table.of(task)) and origin.is_system]
        return functools.partial(self.session.judge.ending, runner, min(serials) - 1) if serials else None

    def since(self, serial: int) -> list[_Spawned]:
        return [origin for origin in super().since(serial) if origin.is_system]

    def existing(self) -> Iterator[tuple[Any, _Spawned]]:
        for task in trio.everywhere():
            yield task, self.table.of(task) or _Spawned.without_site(task, None if trio.is_machinery(task) else ())

    def is_live(self, origin: _Spawned, thing: Any) -> bool:
        return trio.is_pending(thing)

    def loop_of(self, origin: _Spawned, thing: Any) -> object:
        return trio.runner_of(thing)

    def target(self, origin: _Spawned, thing: Any) -> names.Target:
        return origin.named or names.of_coroutine(thing.coro)

    def describe(self, origin: _Spawned, thing: Any) -> Details:
        return describe_coroutine(thing.coro, self.target(origin, thing), thing.name)
