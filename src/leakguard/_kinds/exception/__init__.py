"""Exceptions that ended a task or a loop callback, and that nobody retrieved.

The loop tells of a callback at once, and of a task when it is destroyed. A task that is kept has to be looked for.
"""

import gc
from collections.abc import Callable, Iterator
from contextvars import copy_context
from typing import Any

from leakguard._core import findings
from leakguard._core.kind import Details, Kind
from leakguard._core.ledger import Origin, Owner, Table
from leakguard._core.session import Session
from leakguard._cpython import names, tasks
from leakguard._kinds import _entries
from leakguard._kinds.exception import hooks
from leakguard._kinds.exception.hooks import Failure
from leakguard._model import Raised


def kinds(session: Session) -> list[Kind]:
    return [Exceptions(session)]


class Exceptions(Kind):
    name = "exception"

    def __init__(self, session: Session) -> None:
        self.session = session
        self._on_closed_loops: list[Origin] = []  # a teardown may still read them

    def install(self) -> None:
        self._tasks = self.session.origins.tasks
        self._others: Table[Origin] = Table()  # what `gather` returns, and eager tasks that failed at once
        patches = self.session.patches
        hooks.hook_gather(patches, lambda made: self._others.add(id(made), Origin.without_site(made, ())))
        tasks.hook_eager_failures(patches, self._failed_at_once)
        self.session.loops.each_class(lambda cls: hooks.hook_handler(patches, cls, self._logged))

    def _failed_at_once(self, task: Any) -> None:
        self._others.add(id(task), self.session.origins.trace(Origin, task, task_loop=task.get_loop()))

    def _origin_of(self, task: Any) -> Origin | None:
        """The collector clears the weak reference before it destroys a task, so only the id is left to go by."""
        noted = [table.origins.get(id(task)) for table in (self._tasks, self._others)]
        possible = [origin for origin in noted if origin is not None and origin() in (None, task)]
        return max(possible, key=lambda origin: origin.serial, default=None)

    def _logged(self, failure: Failure) -> None:
        task, origins = failure.task, self.session.origins
        if not self.session.wanting(self.name):
            return
        if task is None:
            owners = (failure.context or copy_context()).copy().run(origins.answering)
            target, stack = _entries.of_callback(failure.callback, failure.args, failure.stack)
            details = Details(target, stack=stack, more={"error": names.error_text(failure.error)})
            findings.report(self.name, Origin.without_site(self, owners), details)
        elif (origin := self._origin_of(task)) is not None:
            self._report(failure, origin, lambda owner: True)

    def settle(self, is_due: Callable[[Owner], bool], loop: Any, when: str) -> None:
        if not (watches := self.session.wanting(self.name)):
            return
        if loop is None:
            self._judge([*self._failed(0)], is_due)
        elif any(watch.whole_run for watch in watches):
            failed = self._failed(self.session.loops.since(loop))
            self._on_closed_loops += [each for each in failed if (future := each()) and future.get_loop() is loop]

    def after_test(self, test: Owner) -> None:
        if self._on_closed_loops:
            failed, self._on_closed_loops = self._on_closed_loops, []
            self._judge(failed, lambda owner: owner.lead.ended)

    def _failed(self, since: int) -> Iterator[Origin]:
        for origin in (*self._tasks.since(since), *self._others.since(since)):
            if (future := origin()) is not None and hooks.unretrieved(future):
                yield origin

    def _judge(self, failed: list[Origin], is_due: Callable[[Owner], bool]) -> None:
        # A task that is garbage already is on its way to its loop's handler.
        if any(hooks.has_handler(failure.task.get_loop()) for failure, _ in self._due(failed, is_due)):
            gc.collect()
        for failure, origin in self._due(failed, is_due):
            self._report(failure, origin, is_due)

    def _due(self, failed: list[Origin], is_due: Callable[[Owner], bool]) -> Iterator[tuple[Failure, Origin]]:
        for each in failed:
            failure = None if (future := each()) is None else hooks.unretrieved(future)
            if failure and (origin := self._origin_of(failure.task)) and self._owners(origin, is_due):
                yield failure, origin

    def _owners(self, origin: Origin, is_due: Callable[[Owner], bool]) -> list[Owner]:
        watches = self.session.wanting(self.name)
        return [owner for owner in origin.owners or () if owner.watch in watches and is_due(owner)]

    def _report(self, failure: Failure, origin: Origin, is_due: Callable[[Owner], bool]) -> None:
        """Releasing the origin is what makes a task count once: as a leak, or for its exception."""
        task, error = failure.task, names.error_text(failure.error)
        target, stack = _entries.of_task(task, origin, failure.stack)
        details = Details(target, task.get_name(), stack, more={"error": error})
        with self.session.convicting:
            for owner in self._owners(origin, is_due):
                findings.add(owner, origin, findings.fields_of(self.name, origin, details, owner))
                origin.release(owner.watch)
                # The grace has noted it too, if it raised there.
                owner.watch.raised.discard(
                    Raised(names.of_coroutine(tasks.coroutine_of(task)).function, owner.test, error)
                )
