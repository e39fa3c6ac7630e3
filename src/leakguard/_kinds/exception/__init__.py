"""Exceptions that ended a task, an executor's job or a loop callback, and that nobody retrieved.

The loop reports a callback at once, and a future when it is destroyed. A future that is kept has to be searched for.
A loss becomes a finding only when its test or block ends, since a twin may yet be retrieved.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextvars import copy_context
from typing import Any, NamedTuple

from leakguard._core import findings
from leakguard._core.kind import Details, Kind
from leakguard._core.ledger import NEWEST, Origin, Owner, Owners, Table, Watch
from leakguard._core.session import Session
from leakguard._cpython import names, tasks
from leakguard._cpython.real import getframe
from leakguard._kinds import _entries
from leakguard._kinds._registrations import Registrations
from leakguard._kinds.exception import hooks
from leakguard._kinds.exception.hooks import Failure
from leakguard._kinds.exception.twins import Crash, Twins
from leakguard._model import Raised

IsDue = Callable[[Owner], bool]


def kinds(session: Session) -> list[Kind]:
    return [Exceptions(session)]


class _Gathering(Origin):
    """The origin of the future that `gather` returns."""

    discards_results = False


class _Loss(NamedTuple):
    owner: Owner
    origin: Origin
    signature: object
    fields: dict[str, Any]


class Exceptions(Kind):
    name = "exception"

    def __init__(self, session: Session) -> None:
        self.session = session
        self._tasks = session.origins.tasks
        self._others: Table[Origin] = Table()  # gathers, jobs' futures, and eager tasks that failed at once
        self._silenced: weakref.WeakSet[Any] = weakref.WeakSet()
        self._relayed: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()  # to its task
        self._twins: weakref.WeakKeyDictionary[Owner, Twins] = weakref.WeakKeyDictionary()
        self._over: weakref.WeakSet[Owner] = weakref.WeakSet()  # tests, whose twins are all known
        self._unsettled: set[Owner] = set()
        self._on_closed_loops: list[Origin] = []  # a teardown may still read them
        self._losses: list[_Loss] = []

    def install(self) -> None:
        patches = self.session.patches
        hooks.hook_gather(patches, self._gathering)
        hooks.hook_jobs(patches, self._job_wrapped, self._job_failed)
        hooks.hook_concurrent_reads(patches, self._concurrent_read)
        hooks.hook_destruction(patches, self)
        tasks.hook_eager_failures(patches, self._failed_at_once)
        self.session.loops.each_class(lambda cls: hooks.hook_handler(patches, cls, self))
        self._registrations = Registrations.shared(self.session)
        hooks.hook_silencers(patches, self)  # last, since it relies on the hooks that suppress the log

    # Where futures come from.

    def _gathering(self, future: Any) -> None:
        origin = _Gathering.without_site(future, ())
        if self._silenced:
            origin.discards_results = hooks.is_result_discarded(getframe(1))
        self._others.add(id(future), origin)

    def _failed_at_once(self, task: Any) -> None:
        self._others.add(id(task), self.session.origins.trace(Origin, task, task_loop=task.get_loop()))

    def _job_wrapped(self, future: Any) -> None:
        self._others.add(id(future), self.session.origins.trace(Origin, future))

    def _job_failed(self, failure: Failure) -> None:
        if (origin := self._others.of(failure.future)) is not None:
            hooks.attach(failure.future, origin)
            self._note_retrieved(failure, origin)  # until it turns out to be lost: no hook sees an `await`

    def _origin_of(self, future: Any) -> Origin | None:
        """The collector clears the weak reference before it destroys a task, so only the id is left to go by."""
        if not tasks.is_task(future):
            return attached if type(attached := hooks.attached(future)) is Origin else None
        noted = [table.origins.get(id(future)) for table in (self._tasks, self._others)]
        possible = [origin for origin in noted if origin is not None and origin() in (None, future)]
        return max(possible, key=lambda origin: origin.serial, default=None)

    def _owners(self, origin: Origin, is_due: IsDue = lambda owner: True) -> list[Owner]:
        watches = self.session.wanting(self.name)
        return [owner for owner in origin.owners or () if owner.watch in watches and is_due(owner)]

    # See `hooks.Listener`.

    def silence(self, future: Any, passed_to: object) -> bool:
        """Only where own code started it or is in its traceback. A library may ignore its own failures."""
        failure = hooks.failure_of(future)
        if failure is None or (origin := self._origin_of(failure.future)) is None:
            return False
        if type(failure.error) is StopAsyncIteration:  # `anext` has only reached the end
            return False
        if passed_to is not None and (caller := self._registrations.of(passed_to)) is not None:
            origin.lines, origin.heritage = caller.lines, caller.heritage
        files = {place.code.co_filename for place in (*origin.lines[:1], *failure.stack)}
        is_own = any(owner.watch.own.holds(file) for owner in self._owners(origin) for file in files)
        if not (is_own and isinstance(future.get_loop(), self.session.loops.classes)):
            return False
        self._silenced.add(future)
        if passed_to is not None:
            self._relayed[passed_to] = weakref.ref(future)
        return True

    def _concurrent_read(self, future: Any) -> None:
        if self._relayed and (relayed := self._relayed.pop(future, None)) and (task := relayed()) is not None:
            hooks.mark_retrieved(task)

    def discards_results(self, gathering: Any) -> bool:
        return isinstance(origin := self._others.of(gathering), _Gathering) and origin.discards_results

    def destroyed(self, future: Any) -> None:
        is_lost, is_silenced = hooks.unretrieved(future) is not None, hooks.is_silenced(future)
        if is_silenced:
            hooks.mark_retrieved(future)
        if (failure := hooks.failure_of(future)) and (origin := self._origin_of(failure.future)) is not None:
            if not is_lost:
                self._note_retrieved(failure, origin)
            elif is_silenced:
                self._note_lost(failure, origin, self._owners(origin))

    def logged(self, failure: Failure) -> None:
        if not self.session.wanting(self.name):
            return
        origin = self._of_callback(failure) if failure.future is None else self._origin_of(failure.future)
        if origin is not None:
            self._note_lost(failure, origin, self._owners(origin))

    def _of_callback(self, failure: Failure) -> Origin:
        owners = (failure.context or copy_context()).copy().run(self.session.origins.answering)
        origin = Origin.without_site(self, owners)
        if failure.context is not None and (registered := self._registrations.of(failure.context)) is not None:
            origin.lines, origin.heritage = registered.lines, registered.heritage
        return origin

    # Futures that are kept.

    def switching(self, owners: Owners) -> None:
        self._unsettled.update(owners)

    def settle(self, is_due: IsDue, loop: Any, when: str) -> None:
        if not (watches := self.session.wanting(self.name)):
            return
        if loop is None:
            due = {*filter(is_due, [*self._unsettled])}
            self._unsettled -= due
            since = min((owner.since for owner in due), default=0)
            self._search([origin for origin, future in self._futures(since) if hooks.unretrieved(future)], is_due)
            self._report(is_due)
        elif any(watch.whole_run for watch in watches):
            for origin, future in self._futures(self.session.loops.since(loop)):
                if hooks.unretrieved(future) and future.get_loop() is loop:
                    self._on_closed_loops.append(origin)

    def after_test(self, test: Owner) -> None:
        if NEWEST.serial > test.since:
            self._note_living_twins(test.since)
        self._over.add(test)
        if self._on_closed_loops:
            failed, self._on_closed_loops = self._on_closed_loops, []
            self._search(failed, _has_ended)
        if self._losses:
            self._report(_has_ended)

    def closed(self, watch: Watch) -> None:
        self._report(lambda owner: owner.watch is watch)
        self._unsettled -= {owner for owner in [*self._unsettled] if owner.watch is watch}
        if not self.session.wanting(self.name):
            while self._silenced:
                hooks.mark_retrieved(self._silenced.pop())

    def _futures(self, since: int) -> Iterator[tuple[Origin, Any]]:
        for origin in (*self._tasks.since(since), *self._others.since(since)):
            if (future := origin()) is not None:
                yield origin, future

    def _search(self, failed: list[Origin], is_due: IsDue) -> None:
        def due() -> Iterator[tuple[Any, Failure, Origin]]:
            for each in failed:
                failure = None if (future := each()) is None else hooks.unretrieved(future)
                if failure and (origin := self._origin_of(failure.future)) and self._owners(origin, is_due):
                    yield future, failure, origin

        # A future that is garbage already is on its way to its loop's handler.
        if any(hooks.has_handler(future.get_loop()) and not hooks.is_silenced(future) for future, _, _ in due()):
            gc.collect()
        for _, failure, origin in due():
            self._note_lost(failure, origin, self._owners(origin, is_due))

    # From failures to findings.

    def _twins_of(self, owner: Owner) -> Twins:
        return self._twins.get(owner.lead) or self._twins.setdefault(owner.lead, Twins())

    def _note_retrieved(self, failure: Failure, origin: Origin) -> None:
        for owner in self._owners(origin):
            if owner.lead not in self._over:
                self._twins_of(owner).add_retrieved(_crash(failure, origin))

    def _note_living_twins(self, since: int) -> None:
        for origin, future in self._futures(since):
            if (failure := hooks.failure_of(future)) and failure.future is future and not hooks.unretrieved(future):
                self._note_retrieved(failure, origin)

    def _note_lost(self, failure: Failure, origin: Origin, owners: list[Owner]) -> None:
        """Releasing the origin is what makes a task count once: as a leak, or for its exception."""
        if not owners:
            return
        details, crash = _details(failure, origin), _crash(failure, origin)
        with self.session.convicting:
            for owner in owners:
                if owner not in (origin.owners or ()):  # another thread has just noted it
                    continue
                fields = findings.fields_of(self.name, origin, details, owner)
                self._losses.append(_Loss(owner, origin, crash.signature, fields))
                self._twins_of(owner).add_lost(crash)
                origin.release(owner.watch)
                if tasks.is_task(failure.future):  # the grace has noted it too, if it raised there
                    function = names.of_coroutine(tasks.coroutine_of(failure.future)).function
                    owner.watch.raised.discard(Raised(function, owner.test, fields["error"]))

    def _report(self, is_due: IsDue) -> None:
        with self.session.convicting:
            losses, self._losses = self._losses, []
            due: dict[Owner, list[_Loss]] = {}
            for loss in losses:
                (due.setdefault(loss.owner.lead, []) if is_due(loss.owner) else self._losses).append(loss)
        if not due:
            return
        if current := [lead.since for lead in due if lead not in self._over]:
            self._note_living_twins(min(current))
        for lead, losses in due.items():
            with_twins = self._twins_of(lead).among({loss.signature for loss in losses})
            for loss in losses:
                if loss.signature not in with_twins:
                    findings.add(loss.owner, loss.origin, loss.fields)


def _has_ended(owner: Owner) -> bool:
    return owner.lead.ended


def _crash(failure: Failure, origin: Origin) -> Crash:
    coroutine = tasks.coroutine_of(failure.future) if tasks.is_task(failure.future) else None
    return Crash.of(failure, origin, names.code_of(coroutine) if names.is_coroutine(coroutine) else None)


def _details(failure: Failure, origin: Origin) -> Details:
    future, name = failure.future, None
    if tasks.is_task(future):
        (target, stack), name = _entries.of_task(future, origin, failure.stack), future.get_name()
    elif future is None:
        target, stack = _entries.of_callback(failure.callback, failure.args, failure.stack)
    else:
        target, stack = _entries.of_job(failure.stack)
    return Details(target, name, stack, more={"error": names.error_text(failure.error)})
