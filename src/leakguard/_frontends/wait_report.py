"""The wait report: every live task and thread, what it waits for, and who has that."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from leakguard._core import session as sessions
from leakguard._core.frames import Frames, OwnCode
from leakguard._cpython.places import USER, Place
from leakguard._cpython.real import FREE_THREADED, get_ident, off_loop
from leakguard._model import Frame
from leakguard._report.words import count, plain
from leakguard._waits import wait
from leakguard._waits.awaits import is_main
from leakguard._waits.crashes import EarlierCrash, crashes
from leakguard._waits.graph import WaitGraph
from leakguard._waits.hooks import threads
from leakguard._waits.rescuers import wakers_of
from leakguard._waits.rows import Row, Rows, cause_of, short_name
from leakguard._waits.waiter import Waiter

_MOST_ROWS, _MOST_CRASHES = 40, 5  # in one part of the report
_RETRIES = 3
_MOST_SEARCHES, _MOST_SEARCHED = 2, 50  # for whoever would set an event, and tasks in each search
_WIDEST = 32  # of the column of names


class WaitReport(NamedTuple):
    text: str
    at: Frame | None  # the first line of own code in it


class _ReportLine(NamedTuple):
    who: str
    what: str
    at: Frame | None


def explain() -> str:
    """Who waits for whom in this process right now, as text. Call it from any thread, with or without a test run."""
    session = sessions.current()
    watch = sessions.watch_here(frozenset())

    def write() -> WaitReport:
        writer = WaitReporter(WaitGraph(session), watch.own, watch.frames)
        return writer.write("leakguard: who waits for whom", None, crashes(session, None), caller=get_ident())

    return with_retries(write).text


def with_retries(write: Callable[[], WaitReport]) -> WaitReport:
    """Other threads run while they are read, so a reading can fail by chance."""
    with off_loop():
        for _ in range(_RETRIES):
            with contextlib.suppress(Exception):
                return write()
        return write()


class WaitReporter:
    def __init__(self, graph: WaitGraph, own: OwnCode, frames: Frames) -> None:
        self._graph, self._own, self._frames = graph, own, frames
        self._rows = Rows(graph, own)
        self._searches = 0

    def write(
        self, headline: str, test_thread: int | None, crashed: Iterable[EarlierCrash], caller: int | None = None
    ) -> WaitReport:
        """What holds a loop comes first, then what the test waits for, with causes ahead of effects."""
        graph = self._graph
        if FREE_THREADED and (held := self._steps_elsewhere()):
            held_at = (f"  a step holds a loop at {self._where(place)}" for place in held)
            return WaitReport("\n".join(map(plain, [headline, *held_at])), self._frames.of(held[0]))
        steps = {thread: step for thread in graph.threads() if (step := graph.step_of(thread)) is not None}
        asking = [thread for thread in graph.threads() if threads.ident_of(thread.subject) == caller]
        asking += [steps[thread] for thread in asking if thread in steps]
        everyone = [each for each in graph.everyone() if each not in steps and self._is_worth_a_row(each)]
        rows = {each: row for each in everyone if (row := self._rows.of(each.subject)) is not None}
        for proxy in filter(None, map(self._rows.proxy_of, everyone)):
            rows.pop(proxy, None)
        for each in rows.keys() & asking:
            rows[each] = rows[each]._replace(state="runs", waits_for="", holders=())
        holding = [each for each, row in rows.items() if row.state == "holds the loop"]
        roots = [*holding, *self._roots(test_thread)]
        needed = list(graph.reached_from(roots, self._follow))
        causes = [each for each in needed if not graph.awaited_by(each)]
        needed = [*holding, *sorted(causes, key=lambda each: not graph.holds_for(each)), *reversed(needed)]
        first = self._lines(rows.pop(each) for each in needed if each in rows)
        is_explained = causes and all(graph.holds_for(each) for each in causes)
        crash_lines = [] if is_explained else self._crash_lines(crashed)
        others = self._lines(rows.values(), by_interest=True)
        parts = [
            (first, None),
            (crash_lines, "these tasks crashed earlier:"),
            (others, "also alive:" if first else None),
        ]
        width = min(max((len(line.who) for lines, _ in parts for line in lines[:_MOST_ROWS]), default=0), _WIDEST)
        text = [headline]
        for lines, title in parts:
            text += [title] if lines and title else []
            text += (f"  {line.who:{width}}  {line.what}" for line in lines[:_MOST_ROWS])
            text += [f"  and {count(len(lines) - _MOST_ROWS, 'more row')}"] if len(lines) > _MOST_ROWS else []
        at = next((line.at for line in (*first, *others) if line.at is not None and line.at._in_project), None)
        return WaitReport("\n".join(map(plain, text)), at)

    def _steps_elsewhere(self) -> list[Place]:
        """Without the GIL, a task is locked during its step, so to read it would wait for as long as that lasts."""
        stacks = [[*map(Place.of, frames)] for ident, frames in self._graph.stacks.items() if ident != get_ident()]
        found = (self._rows.best_of(stack[::-1]) for stack in stacks if any(place.is_async for place in stack))
        return [place for place in found if place is not None]

    def _follow(self, waiter: Waiter) -> list[Any]:
        """Whom it waits for, its task groups' tasks, and the parked tasks that would set its event."""
        graph, its = self._graph, waiter.wait
        found = graph.needs_of(waiter)
        if not found and its.is_blocked and its.primitive.wakers and self._searches < _MOST_SEARCHES:
            self._searches += 1
            parked = [
                each for task in graph.tasks[:_MOST_SEARCHED] if (each := graph.of(task)) and each.wait.is_blocked
            ]
            found = [each.subject for each in wakers_of(waiter, parked)]
        return [*found, *waiter.children]

    def _roots(self, test_thread: int | None) -> list[Waiter]:
        """The test's thread, or else the main one. Then the tasks for which loops are being run."""
        graph = self._graph
        thread = threads.with_ident(test_thread or threads.MAIN_IDENT or 0)
        return [each for each in map(graph.of, (thread, *filter(is_main, graph.tasks))) if each is not None]

    def _is_worth_a_row(self, waiter: Waiter) -> bool:
        """Not so the machinery that runs loops, pools and tests."""
        if waiter.is_task:
            has_users_code = any(Place.of(frame).role == USER for frame in waiter.frames)
            origin = self._graph.origin_of(waiter.subject)
            return has_users_code or not (is_main(waiter.subject) or (origin is not None and origin.owners is None))
        if waiter.wait.primitive is wait.JOB or threads.serves_test_runner(waiter.subject, waiter.frames):
            return False
        if threads.timer_function(waiter.subject) is not None:
            return True
        frames = threads.inside_test_runner(waiter.frames)
        if waiter.wait.primitive is wait.POLL:  # worth it only if a test or the program's own code runs the loop
            return any(self._own.holds(frame.f_code.co_filename) for frame in frames)
        return any(Place.of(frame).role == USER for frame in frames)

    def _lines(self, rows: Iterable[Row], *, by_interest: bool = False) -> list[_ReportLine]:
        """Rows that differ only in their names make one line. The most interesting have holders, or are many."""
        groups: dict[tuple[str, bool, str], list[Row]] = collections.defaultdict(list)
        for row in rows:
            groups[row.function, row.is_task, self._sentence(row)].append(row)
        ordered = list(groups.items())
        if by_interest:
            ordered.sort(key=lambda item: (not item[1][0].holders, -len(item[1]), item[0]))
        return [
            _ReportLine(self._who(members), sentence, self._frames.of(at) if (at := members[0].at) else None)
            for (_, _, sentence), members in ordered
        ]

    @staticmethod
    def _who(members: list[Row]) -> str:
        row = members[0]
        who = row.function if row.is_task or row.function == "a thread" else f"thread {row.function}"
        if len(members) > 1:
            return f"{len(members):,} x {who}"
        return plain(f'{who} "{row.name[:80]}"' if row.name else who)

    def _sentence(self, row: Row) -> str:
        words = row.state + (f" at {self._where(row.at)}" if row.at else "")
        if cause := cause_of(row, self._where):
            words += f" for {cause}" if row.state == "waits" else f", waiting for {cause}"
        return f"{words} (started at {self._where(row.started_at)})" if row.started_at else words

    def _crash_lines(self, crashed: Iterable[EarlierCrash]) -> list[_ReportLine]:
        """The latest first."""
        lines: collections.Counter[tuple[str, str]] = collections.Counter()
        for crash in sorted(crashed, key=lambda crash: -crash.serial):
            entry, place = self._rows.best_of(crash.stack), self._rows.best_of(crash.stack[::-1])
            who = "a task" if entry is None else short_name(entry.code.co_qualname)
            lines[who, f"raised at {self._where(place)}: {crash.error}" if place else f"raised {crash.error}"] += 1
        found = [_ReportLine(who if n == 1 else f"{n:,} x {who}", what, None) for (who, what), n in lines.items()]
        return found[:_MOST_CRASHES]

    def _where(self, place: Place) -> str:
        frame = self._frames.of(place)
        return f"{frame._short_file}:{frame.line}"
