"""asyncio's tasks."""

import collections
import operator
import types
from asyncio import Future
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from leakguard._core.kind import Details, Kind, Living, Waker
from leakguard._core.ledger import NEWEST, Origin, Owner, Owners, Watch, next_serial
from leakguard._core.session import Session
from leakguard._cpython import names, tasks, tracers
from leakguard._cpython.patches import Function
from leakguard._cpython.peek import peek
from leakguard._cpython.places import USER, role_of, variables
from leakguard._cpython.real import get_ident, getframe, running_loop
from leakguard._cpython.tasks import CREATE_TASK, LOOP_THREAD, RELAYS, current_task
from leakguard._kinds._coroutines import describe_coroutine
from leakguard._kinds.task.servers import Handlers
from leakguard._kinds.task.trio_tasks import TrioTasks
from leakguard._waits import awaits, stuck

# To prove a task stuck costs more than all the rest of its leak.
_MOST_PROOFS = 100  # tasks in one verdict
_PROOFS_EACH = 5  # verdicts for one function
_MOST_KEYS = 1000
_FRAME = operator.attrgetter("cr_frame")


def kinds(session: Session) -> list[Kind]:
    return [Tasks(session), TrioTasks(session)]


class Tasks(Living[Origin], Waker):
    name = "task"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self.table = session.origins.tasks
        self._proofs: collections.Counter[object] = collections.Counter()
        self._by_likeness: dict[Hashable, Details] = {}
        self._untracked = Origin.without_site(self, None)
        self._untracked.serial = 0

    def install(self) -> None:
        patches, loops = self.session.patches, self.session.loops
        tasks.hook_starts(patches, self._make_note)
        tasks.hook_gather(patches, self._silenced)
        tasks.hook_all_tasks(patches, self._listed)
        loops.each_class(lambda cls: patches.wrap(cls, "call_exception_handler", self._watch_destruction))
        Handlers(self.session)
        self._test_hooks()

    def conclude(self, nobody: Owner) -> None:
        self._test_hooks()

    def _test_hooks(self) -> None:
        def was_noted(task: object) -> bool:
            return self.table.of(task) is not None and self.table.origins.pop(id(task)) is not None

        if (dead := tasks.self_test(was_noted)) is not None:
            self.session.patches.blind(f"tasks, since the hook on {dead} is dead")

    def closed(self, watch: Watch) -> None:
        for origin in () if self.session.watches else self.table.since(0):
            if hasattr(origin, "silent") and (task := origin()) is not None:
                tasks.silence(task)

    def _make_note(self, hook: tasks.Hook) -> Function:
        """The hot path. It is `Origins.trace` and `Table.add`, inlined for a task that is started in a task."""
        session, table, origins = self.session, self.table, self.session.origins
        patches, known, routes = session.patches, table.origins, origins.sites.routes
        depth, on_death, enrol = hook
        beyond = depth + 1
        latest: Any = lambda: None  # noqa: E731 - then the origin of the last task to start another

        def note(task: Any, coroutine: object = None) -> None:
            nonlocal latest
            origin = Origin(task, on_death)
            if enrol is not None:
                enrol(origin)
            if not patches.active:
                return
            try:
                thread = get_ident()
                if LOOP_THREAD is None or getattr(loop := task.get_loop(), LOOP_THREAD, None) != thread:
                    loop = running_loop()
                    if loop is None and id(getattr(task.get_coro(), "cr_code", None)) in tasks.SHUTDOWN_STEPS:
                        known.pop(id(task), None)
                        return
                lines: Any = None
                if (
                    loop is not None
                    and not (origins.blocks_open or origins.acting)
                    and (creator := current_task(loop)) is not None
                    and ((parent := latest)() is creator or (parent := self._as_parent(creator)) is not None)
                    and ((owners := parent.owners) is not None or thread == origins.main)
                ):
                    # Each frame object costs as much as the rest of this function, so skip the loop's `create_task`.
                    try:
                        frame: Any = getframe(beyond)
                        code = frame.f_code
                        frame = frame.f_back if code is CREATE_TASK or id(code) in RELAYS else getframe(depth)
                    except ValueError:  # a greenlet's stack can be that short
                        frame = getframe(0)
                    latest, lines, outer = parent, routes, frame
                    try:
                        while True:
                            code, onward = lines[outer.f_lasti]
                            lines = onward if code is outer.f_code else lines[id(outer.f_code) + outer.f_lasti]
                            if type(lines) is tuple:
                                break
                            outer = outer.f_back
                    except (KeyError, AttributeError):  # a new route, or the stack has ended
                        lines = None
                    if lines is None:
                        lines = origins.sites.learn_route(frame, loop)
                if lines:
                    origin.owners = owners = origins.ambient if owners is None else owners
                    origin.parent, origin.lines = parent.serial, lines
                    if not lines[0].alone:
                        origin.inherit(parent)
                    if parent.is_cleanup or creator.cancelling():
                        origin.is_cleanup = True
                else:
                    self._trace(task, loop, origin)
                    owners = origin.owners
                origin.serial = serial = next_serial()
                if owners and serial > NEWEST.serial:
                    NEWEST.serial = serial
                if (on_start := table.on_start) is not None:
                    on_start(origin, task, coroutine)
                known.pop(key := id(task), None)
                known[key] = origin
                if len(known) > table.limit:
                    table.shrink()
            except Exception as error:
                patches.fault(error)

        return note

    def _as_parent(self, task: object) -> Origin | None:
        """Outside a test, an untracked parent gets a dummy origin."""
        return self.table.of(task) or (None if self.session.origins.ambient else self._untracked)

    def _trace(self, task: Any, running: object, origin: Origin) -> None:
        origins = self.session.origins
        loop: Any = running if task.get_coro() is None else task.get_loop()  # an eager task has neither yet
        if running is None or origins.blocks_open:  # for a block, the loop may be older than the first watch
            self.session.loops.driven(loop)
        origins.trace(Origin, task, getframe(2), loop, blank=origin)
        for owner in origin.owners or () if origins.blocks_open else ():
            if owner.held is not None and task.get_coro() is not None and not task.done():
                owner.held.add(task)
                task.add_done_callback(owner.held.discard)

    def _silenced(self, task: Any) -> bool:
        origin = self.table.of(task)
        if origin is None or not isinstance(task.get_loop(), self.session.loops.classes):
            return False
        vars(origin)["silent"] = True
        return True

    def _listed(self, listed: set[Any], args: object, kwargs: object) -> None:
        if listed:
            self.session.judge.catch_all(next(iter(listed)).get_loop(), getframe(2))

    def _watch_destruction(self, original: Function) -> Function:
        session = self.session

        def call_exception_handler(loop: Any, context: dict[str, Any]) -> object:
            with session.contain:
                if session.patches.active and context.get("message") == tasks.DESTROYED:
                    task = context.get("task")
                    origin = self.table.origins.get(id(task))
                    # The collector has cleared the weak reference, so only the id is left to go by. A task whose
                    # constructor failed on a closed loop was never noted, and may have a dead one's id.
                    if origin is not None and task is not None and origin() in (None, task):
                        if not session.loops.was_judged(loop) and tasks.is_pending(task):
                            session.judge.collected(self, origin, task, "when it was garbage-collected while pending")
                        if hasattr(origin, "silent"):
                            return None
            return original(loop, context)

        return call_exception_handler

    def existing(self) -> Iterator[tuple[Any, Origin]]:
        for task in tasks.everywhere():
            if tasks.is_pending(task) and not task.get_loop().is_closed():
                yield task, self.table.of(task) or Origin.without_site(task, ())

    def is_live(self, origin: Origin, thing: Any) -> bool:
        return tasks.is_pending(thing)

    def loop_of(self, origin: Origin, thing: Any) -> object:
        return thing.get_loop()

    def target(self, origin: Origin, thing: Any) -> names.Target:
        return self._users_coroutine(origin, thing)[1]

    @staticmethod
    def _users_coroutine(origin: Origin, task: Any) -> tuple[Any, names.Target]:
        noted = [place.code for place in origin.wrappers]
        coroutine = tracers.coroutine_behind(task.get_coro(), task.get_loop(), noted)
        return coroutine, names.of_coroutine(coroutine)

    def describe(self, origin: Origin, thing: Any) -> Details:
        if (likeness := _likeness_of(thing)) is None:
            return self._describe(origin, thing)
        if (like := self._by_likeness.get(likeness)) is None:
            if len(self._by_likeness) > _MOST_KEYS:
                self._by_likeness.clear()
            like = self._by_likeness[likeness] = self._describe(origin, thing)._replace(likeness=likeness)
        return Details(like.target, thing.get_name(), *like[2:])

    def _describe(self, origin: Origin, thing: Any) -> Details:
        coroutine, target = self._users_coroutine(origin, thing)
        details = describe_coroutine(coroutine, target, thing.get_name())
        more = {"cancelled": tasks.outlived_cancel(thing)}
        return details._replace(waiting_on=details.waiting_on or awaits.awaited_future(thing), more=more)

    def diagnose(self, things: list[Any]) -> dict[int, dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {task: {"in_cycle": True} for task in awaits.in_cycles(things)}
        codes = {getattr(task.get_coro(), "cr_code", None) for task in things} if len(things) <= _MOST_PROOFS else ()
        self._proofs.update(codes)
        if any(self._proofs[code] <= _PROOFS_EACH for code in codes):
            for task in stuck.stuck(things):
                found.setdefault(id(task), {})["stuck"] = True
        return found

    def ending(self, origin: Origin, thing: Any, *, claim: bool) -> str | None:
        if not thing.done() or thing.cancelled():
            return None if thing.done() else ""
        claim = claim and not any("exception" in watch.kinds for watch in self.session.watches)
        error = thing.exception() if claim else tasks.peek_error(thing)
        return "" if error is None else names.error_text(error)

    def finished_on(self, loop: object, since: int) -> Iterable[Owners]:
        for origin in reversed(self.table.since(since)):
            if origin.owners and (task := origin()) is not None and task.done() and task.get_loop() is loop:
                yield origin.owners


def _likeness_of(task: Any) -> Hashable:
    """A key that is equal for tasks that wait at the same lines. None if that is not cheap to tell."""
    chain, awaited = [], task.get_coro()
    while type(awaited) is types.CoroutineType:
        chain.append(awaited)
        awaited = awaited.cr_await
    if not chain or type(awaited).__name__ != "FutureIter" or type(tasks.waiter_of(task)) is not Future:
        return None
    frames = peek(list, map(_FRAME, chain))
    code, frame = chain[0].cr_code, frames[0]
    if not all(frames) or chain[0].__qualname__ != code.co_qualname or role_of(frame) != USER:
        return None  # it has moved on, or is a wrapper, or plumbing
    owner = variables(frame).get("self") if "self" in code.co_varnames or "self" in code.co_freevars else None
    # A class is not kept alive, so another may get its id. The details keep the code.
    cancelled = task.cancelling() and tasks.outlived_cancel(task)
    marks: tuple[object, ...] = owner is not None and (id(type(owner)), names.class_name(type(owner))), cancelled
    for frame in frames:
        marks += id(frame.f_code), frame.f_lasti
    return marks
