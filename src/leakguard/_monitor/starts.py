"""Counts each start and each death at its site, since most things begin and end between two samples."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from leakguard._core.kind import Living
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import names, tasks, tracers
from leakguard._cpython.places import Place
from leakguard._cpython.real import Real
from leakguard._kinds.task import Tasks
from leakguard._monitor import hooks

_MOST_SITES, _MOST_CODES = 5000, 20_000  # a program may compile code for ever
_NOTHING: Any = None, None, None


class Death(NamedTuple):
    """How a task ended whose exception nobody retrieved."""

    error: str
    traceback: list[Place]
    origin: Origin

    @classmethod
    def of(cls, error: BaseException, origin: Origin) -> "Death":
        return cls(names.error_text(error), hooks.traceback_of(error), origin)


class StartCount:
    """One function that one instruction starts. Each instance's origin has it as its `tally`."""

    __slots__ = ("deaths", "first", "function", "kind", "last_death", "started", "started_at_death")

    def __init__(self, kind: Living[Any], function: str, origin: Origin | None) -> None:
        self.kind, self.function = kind, function
        self.started = self.deaths = self.started_at_death = 0  # deaths are of tasks that have been destroyed
        self.last_death: Death | None = None
        self.first = Origin.without_site(StartCount, ())  # only its lines matter
        if origin is not None:
            self.first.lines, self.first.heritage = origin.lines, origin.heritage


class Starts:
    """There is one in a session, which its monitors share."""

    def __init__(self, session: Session) -> None:
        self._session, self._monitors, self._tasks = session, 0, session.kind(Tasks)
        self._kinds: Sequence[Living[Any]] = ()
        self.counts: dict[object, StartCount] = {}
        # By code and instruction. For code that wraps another coroutine, a function that names the inner one.
        self._by_code: dict[tuple[int, object], tuple[object, StartCount | Callable[[Any], str]]] = {}
        self._latest: dict[object, tuple[Any, object, StartCount]] = {}  # by an origin's lines
        session.loops.each_class(lambda cls: hooks.hook_unretrieved(session.patches, cls, self._destroyed))

    def join(self, kinds: Sequence[Living[Any]]) -> None:
        self._monitors, self._kinds = self._monitors + 1, kinds
        for kind in kinds:
            is_hot = isinstance(kind, Tasks)
            kind.table.on_start = self._task_started if is_hot else functools.partial(self._started, kind)

    def leave(self) -> None:
        self._monitors -= 1
        for kind in () if self._monitors else self._kinds:
            kind.table.on_start = None

    def count_of(self, kind: Living[Any], origin: Origin, thing: Any) -> StartCount:
        if isinstance(kind, Tasks):
            return self._count_of_task(origin, thing, tasks.coroutine_of(thing))
        return self._count(kind, kind.target(origin, thing).function, origin)

    def _destroyed(self, task: Any, error: Exception) -> None:
        if not self._monitors:
            return
        # The weak reference has been cleared by now, so only the id is left to go by.
        origin = self._tasks.table.origins.get(id(task))
        if origin is None or origin() not in (None, task) or not hasattr(origin, "tally"):
            origin = Origin.without_site(Death, ())  # it predates the monitor, or was eager and never waited
        death = Death.of(error, origin)
        if (count := getattr(origin, "tally", None)) is None:
            count = self._count(self._tasks, death.traceback[0].function if death.traceback else "<unknown>", origin)
        count.deaths, count.last_death, count.started_at_death = count.deaths + 1, death, count.started

    def _started(self, kind: Living[Any], origin: Origin, thing: object) -> None:
        with self._session.contain:
            if origin.owners is not None and not hasattr(origin, "tally"):
                origin.time, origin.tally = Real.clock(), self.count_of(kind, origin, thing)
                origin.tally.started += 1

    def _task_started(self, origin: Origin, task: Any, coroutine: Any = None) -> None:
        """The hot path. A line mostly starts the same function as it did last time."""
        if origin.owners is None:
            return
        if coroutine is None:
            coroutine = task.get_coro()
        lines, code, count = self._latest.get(origin.lines) or _NOTHING
        if type(coroutine) is not types.CoroutineType or coroutine.cr_code is not code:
            lines, count = origin.lines, self._count_of_task(origin, task, coroutine)
        origin.lines, origin.tally, origin.time = lines, count, Real.clock()  # equal lines are kept once
        count.started += 1

    def _count_of_task(self, origin: Origin, task: Any, coroutine: Any) -> StartCount:
        if type(coroutine) is not types.CoroutineType:
            return self._count(self._tasks, names.of_coroutine(coroutine).function, origin)
        key = id(coroutine.cr_code), origin.lines and origin.lines[0]
        _, known = self._by_code.get(key) or self._learn(key, origin, task, coroutine)
        if not isinstance(known, StartCount):
            return self._count(self._tasks, known(coroutine), origin)
        if len(self._latest) > _MOST_CODES:
            self._latest.clear()
        self._latest[origin.lines] = origin.lines, coroutine.cr_code, known
        return known

    def _learn(self, key: Any, origin: Origin, task: Any, coroutine: Any) -> tuple[object, Any]:
        loop = None if task.get_coro() is None else task.get_loop()  # an eager task has neither yet
        present = [*(place.code for place in origin.wrappers), *tracers.installed(loop)]

        def name(coroutine: Any) -> str:
            return names.of_coroutine(tracers.coroutine_behind(coroutine, None, present)).function

        code, function = coroutine.cr_code, name(coroutine)
        is_own_name = function.endswith(f".{code.co_qualname}") and coroutine.__qualname__ == code.co_qualname
        if len(self._by_code) > _MOST_CODES:
            self._by_code.clear()
        known = self._by_code[key] = code, self._count(self._tasks, function, origin) if is_own_name else name
        return known  # with the code, which keeps its id unique

    def _count(self, kind: Living[Any], function: str, origin: Origin | None) -> StartCount:
        creator = origin.lines[0] if origin is not None and origin.lines else None
        key = kind, function, creator and (creator.module, creator.code.co_firstlineno, creator.offset)
        if (count := self.counts.get(key)) is not None:
            return count
        if len(self.counts) >= _MOST_SITES and origin is not None:
            return self._count(kind, "(other)", None)
        return self.counts.setdefault(key, StartCount(kind, function, origin))
