"""Counts each start at its site, since most things begin and end between two samples."""

import functools
import types
from collections.abc import Callable
from typing import Any

from leakguard._core.kind import Living
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import names, tracers
from leakguard._cpython.real import Real
from leakguard._kinds.process import Processes
from leakguard._kinds.task import Tasks
from leakguard._model import BASIC_KINDS

_MOST_SITES, _MOST_CODES = 5000, 20_000  # a program may compile code for ever
_NOTHING: Any = None, None, None


class Tally:
    """One function that one instruction starts. Each instance's origin refers to it."""

    __slots__ = ("first", "function", "kind", "started")

    def __init__(self, kind: Living[Any], function: str, origin: Origin | None) -> None:
        self.kind, self.function, self.started = kind, function, 0
        self.first = Origin.without_site(Tally, ())  # only its lines matter
        if origin is not None:
            self.first.lines, self.first.heritage = origin.lines, origin.heritage


class Starts:
    """There is one in a session, which its monitors share."""

    def __init__(self, session: Session) -> None:
        self._session, self._monitors = session, 0
        self.tasks = session.kind(Tasks)
        # A process pool does not say which worker has a job, so only its workers are listed.
        unplaced = session.kind(Processes).jobs
        self.kinds = [kind for kind in session.living if kind.name in BASIC_KINDS and kind is not unplaced]
        self.tallies: dict[object, Tally] = {}
        # By code and instruction. Where the code wraps another coroutine, a way to name that takes the tally's place.
        self._by_code: dict[tuple[int, object], tuple[object, Tally | Callable[[Any], str]]] = {}
        self._latest: dict[object, tuple[Any, object, Tally]] = {}  # by an origin's lines

    def join(self) -> None:
        self._monitors += 1
        for kind in self.kinds:
            kind.table.on_start = self._task_started if kind is self.tasks else functools.partial(self._started, kind)

    def leave(self) -> None:
        self._monitors -= 1
        for kind in () if self._monitors else self.kinds:
            kind.table.on_start = None

    def tally_of(self, kind: Living[Any], origin: Origin, thing: Any) -> Tally:
        if kind is self.tasks:
            return self._tally_of_task(origin, thing, thing.get_coro())
        return self._tally(kind, kind.target(origin, thing).function, origin)

    def _started(self, kind: Living[Any], origin: Origin, thing: object) -> None:
        with self._session.contain:
            if origin.owners is not None and not hasattr(origin, "tally"):
                origin.time, origin.tally = Real.clock(), self.tally_of(kind, origin, thing)
                origin.tally.started += 1

    def _task_started(self, origin: Origin, task: Any, coroutine: Any = None) -> None:
        """The hot path. A line mostly starts the same function as it did last time."""
        if origin.owners is None:
            return
        if coroutine is None:
            coroutine = task.get_coro()
        lines, code, tally = self._latest.get(origin.lines) or _NOTHING
        if type(coroutine) is not types.CoroutineType or coroutine.cr_code is not code:
            lines, tally = origin.lines, self._tally_of_task(origin, task, coroutine)
        origin.lines, origin.tally, origin.time = lines, tally, Real.clock()  # equal lines are kept once
        tally.started += 1

    def _tally_of_task(self, origin: Origin, task: Any, coroutine: Any) -> Tally:
        if type(coroutine) is not types.CoroutineType:
            return self._tally(self.tasks, names.of_coroutine(coroutine).function, origin)
        key = id(coroutine.cr_code), origin.lines and origin.lines[0]
        _, known = self._by_code.get(key) or self._learn(key, origin, task, coroutine)
        if not isinstance(known, Tally):
            return self._tally(self.tasks, known(coroutine), origin)
        if len(self._latest) > _MOST_CODES:
            self._latest.clear()
        self._latest[origin.lines] = origin.lines, coroutine.cr_code, known
        return known

    def _learn(self, key: Any, origin: Origin, task: Any, coroutine: Any) -> tuple[object, Any]:
        loop = None if task.get_coro() is None else task.get_loop()  # an eager task has neither yet
        present = [*(place.code for place in origin.wrappers), *tracers.installed(loop)]

        def name(coroutine: Any) -> str:
            return names.of_coroutine(tracers.coroutine_behind(coroutine, None, present)[0]).function

        code, function = coroutine.cr_code, name(coroutine)
        is_own_name = function.endswith(f".{code.co_qualname}") and coroutine.__qualname__ == code.co_qualname
        if len(self._by_code) > _MOST_CODES:
            self._by_code.clear()
        known = self._by_code[key] = code, self._tally(self.tasks, function, origin) if is_own_name else name
        return known  # with the code, which keeps its id unique

    def _tally(self, kind: Living[Any], function: str, origin: Origin | None) -> Tally:
        creator = origin.lines[0] if origin is not None and origin.lines else None
        key = kind, function, creator and (creator.module, creator.code.co_firstlineno, creator.offset)
        if (tally := self.tallies.get(key)) is not None:
            return tally
        if len(self.tallies) >= _MOST_SITES and origin is not None:
            return self._tally(kind, "(other)", None)
        return self.tallies.setdefault(key, Tally(kind, function, origin))
