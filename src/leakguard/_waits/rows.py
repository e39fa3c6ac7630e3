"""Turns a waiter into plain facts, and those into words. The words hold users' names unescaped."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from leakguard._core.frames import OwnCode
from leakguard._cpython import names, stacks
from leakguard._cpython.places import USER, Place, spell
from leakguard._waits import wait
from leakguard._waits.graph import WaitGraph
from leakguard._waits.holds import Holding
from leakguard._waits.hooks import tasks, threads
from leakguard._waits.waiter import Waiter

_MOST_NAMED = 3  # holders, or awaited functions, in one sentence


class HolderGroup(NamedTuple):
    """Tasks or threads with one function that took something at one line."""

    function: str | None  # None if it has been collected
    took_at: Place | None
    has_ended: bool
    is_waiter: bool  # the waiter holds it itself
    number: int


class Row(NamedTuple):
    """What one task or thread is doing. It keeps nothing of the user's alive."""

    function: str  # its outermost function of own code, or else of a library, without the module
    name: str | None  # the one that its starter gave it
    is_task: bool
    state: Literal["waits", "runs", "holds the loop"]
    at: Place | None  # the innermost line of own code, or else of a library
    waits_for: str  # such as "the lock", "a connection" or "Bank.save and Bank.spend". Empty if it is not known.
    holders: tuple[HolderGroup, ...]
    started_at: Place | None


class Rows:
    def __init__(self, graph: WaitGraph, own: OwnCode) -> None:
        self._graph, self._own = graph, own
        self._functions: dict[int, str] = {}
        self._holders: dict[int, tuple[str | None, list[tuple[Holding, HolderGroup]]]] = {}

    def of(self, subject: Any) -> Row | None:
        """For a task or thread. None if it has ended."""
        if (waiter := self._graph.of(subject)) is None:
            return None
        is_step = waiter.stack is not None and (waiter.is_task or threads.loop_in(waiter.stack) is not None)
        proxy = self.proxy_of(waiter) or waiter
        noun, holders = self._holders_for(proxy, subject)
        places = self._graph.places_of(waiter)[::-1]
        waits_for, at = noun or self._waits_for(proxy), self.best_of(places)
        library = next((place for place in places if place.role == USER), None)
        if library is not None and library is not at and waits_for and not (holders or self._graph.awaited_by(proxy)):
            waits_for += f" in {library.function}"
        origin = self._graph.origin_of(subject)
        return Row(
            self.function_of(subject),
            (tasks if waiter.is_task else threads).name_of(subject),
            waiter.is_task,
            "holds the loop"
            if is_step and waiter.wait.primitive is not wait.POLL
            else "waits"
            if waits_for
            else "runs",
            at,
            waits_for,
            holders,
            self.best_of([*origin.lines, *origin.heritage]) if origin is not None else None,
        )

    def proxy_of(self, waiter: Waiter) -> Waiter | None:
        """The task that waits in its place and has no code of its own, as under `wait_for` or a blocking portal."""
        awaited = self._graph.awaited_by(waiter)
        proxy = self._graph.of(awaited[0]) if len(awaited) == 1 and waiter.wait.primitive is not wait.UNKNOWN else None
        is_bare = proxy is not None and proxy.is_task and self.best_of(self._graph.places_of(proxy)) is None
        return proxy if is_bare else None

    def best_of(self, places: Sequence[Place]) -> Place | None:
        """The first that is own code, or else a library's."""
        users = [place for place in places if place.role == USER]
        return next((place for place in users if self._own.holds(place.code.co_filename)), next(iter(users), None))

    def function_of(self, subject: Any) -> str:
        if id(subject) not in self._functions:
            self._functions[id(subject)] = self._find_function(subject)
        return self._functions[id(subject)]

    def _find_function(self, subject: Any) -> str:
        waiter = self._graph.of(subject)
        if waiter is not None and (entry := self.best_of(self._graph.places_of(waiter))) is not None:
            return short_name(entry.code.co_qualname)
        if tasks.is_task(subject):
            chain = tasks.chain_of(subject)
            return names.of_coroutine(chain[0]).function if chain else "a task"
        if (function := threads.timer_function(subject)) is not None:
            return names.of_callable(function).function.rpartition(".")[2]
        return "a thread" if type(subject) is int or threads.is_thread(subject) else "a future"

    def _waits_for(self, waiter: Waiter) -> str:
        primitive = waiter.wait.primitive
        is_known = waiter.stack is None or waiter.wait.primitive is not wait.UNKNOWN
        if is_known and (awaited := self._graph.awaited_by(waiter)):
            counted = collections.Counter(map(self.function_of, awaited)).most_common()
            return _listing(_times(number, function) for function, number in counted)
        if primitive not in (wait.UNKNOWN, wait.FUTURE, wait.CONDITION):
            return primitive.words
        frames = waiter.frames
        call = stacks.library_call(frames) or (stacks.builtin_call(frames[-1]) if waiter.stack else None)
        if waiter.stack and primitive is wait.UNKNOWN:  # a thread in any other call may simply be running
            return call if call and call.rpartition(".")[2] in _BLOCKING_CALLS else ""
        return primitive.words if primitive is wait.CONDITION else call or primitive.words

    def _holders_for(self, waiter: Waiter, subject: object) -> tuple[str | None, tuple[HolderGroup, ...]]:
        """Many may wait for one semaphore that many hold, so its holders are counted once."""
        if not (holds := self._graph.holds_for(waiter)):
            return None, ()
        if (key := id(holds)) not in self._holders:
            groups: dict[object, tuple[Holding, HolderGroup]] = {}
            for hold in holds:
                function = None if hold.holder is None else self.function_of(hold.holder)
                place, has_ended = self.best_of(hold.lines), self._graph.of(hold.holder) is None
                if has_ended and place is not None:  # it has no frames left to be named by
                    function = short_name(place.code.co_qualname)
                likeness = function, has_ended, place and (place.code, place.offset)
                number = groups[likeness][1].number if likeness in groups else 0
                groups[likeness] = hold, HolderGroup(function, place, has_ended, False, number + 1)
            noun = next((f"a {hold.noun}" for hold in holds if hold.noun), None)
            self._holders[key] = noun, list(groups.values())
        noun, found = self._holders[key]
        holders = (each._replace(is_waiter=each.number == 1 and hold.holder is subject) for hold, each in found)
        return noun, tuple(sorted(holders, key=lambda holder: -holder.number))


_BLOCKING_CALLS = {"accept", "acquire", "communicate", "get", "poll", "read", "readline", "recv", "recv_into", "run"}
_BLOCKING_CALLS |= {"recvfrom", "select", "serve_forever", "sleep", "wait", "waitpid"}


def short_name(qualname: str) -> str:
    return spell("", qualname).rpartition("<locals>.")[2].lstrip(".")


def cause_of(row: Row, where: Callable[[Place], str]) -> str:
    """What follows "waits for", such as "the lock that Bank.spend took at bank.py:15"."""
    takers = []
    for holder in row.holders:
        who = "it" if holder.is_waiter else _times(holder.number, holder.function or "a task")
        taken = f"{who} took at {where(holder.took_at)}" if holder.took_at else f"{who} took"
        takers.append(f"{taken} and ended without giving back" if holder.has_ended else taken)
    return f"{row.waits_for} that {_listing(takers)}" if takers else row.waits_for


def _times(number: int, function: str) -> str:
    return function if number == 1 else f"{number:,} x {function}"


def _listing(words: Iterable[str]) -> str:
    named = list(words)
    if len(named) > _MOST_NAMED + 1:
        named[_MOST_NAMED:] = [f"{len(named) - _MOST_NAMED:,} more"]
    *others, last = named
    return f"{', '.join(others)} and {last}" if others else last
