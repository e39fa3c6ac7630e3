"""Groups leaks by function and creation site, and lists the facts of each group."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter, itemgetter
from typing import Any, Literal, NamedTuple

from leakguard._model import TRIAL_KINDS, Frame, Leak, alike
from leakguard._report.words import plural

_FEW = 3
_LONGEST = 300
_DEFAULT_NAME = re.compile(r"(?:Task|Thread|Process)-\d+(?: |$)")
_DOTTED_NAME = re.compile(r"[\w.<>]+")
_TRIAL_STARTS = {"cancellation": "taken at", "growth": "added at"}
_CONTEXT = ("through", "called from", "also from", "in test", "in fixture", "inside")

Detail = Literal["short", "full", "verbose"]


class Fact(NamedTuple):
    """One labelled line about a group. Its texts are verbatim: each format escapes them in its own way."""

    label: str
    text: str
    source: str | None = None


class Group(NamedTuple):
    leaks: list[Leak]
    depth: int = 0  # how many leaks above it started it

    @property
    def first(self) -> Leak:
        return self.leaks[0]

    @property
    def headline(self) -> str:
        info, number = self.first._info, len(self.leaks)
        text = f"{number:,} {info.headline.format(info.noun if number == 1 else plural(info.noun))}"
        if holds := [leak.seconds for leak in self.leaks if leak.seconds is not None]:
            text += f" for {'up to ' if number > 1 else ''}{max(holds):.{2 if max(holds) >= 0.01 else 4}f} s"
        return text

    @property
    def title(self) -> str:
        return f"{self.headline}: {self.first.function}"

    @property
    def site(self) -> Frame | None:
        """The line to change."""
        first = self.first
        place = first._place if first._info.at else None
        return place if place and place._in_project else first.origin or first.cancelled_at or first.created_by or place

    @property
    def brief(self) -> str:
        """Its line and its test, for where there is no room for more."""
        others = len(set(map(blame_of, self.leaks))) - 1
        blame = blame_of(self.first) + (f" and {others:,} more" if others else "")
        return f"{f'at {file_and_line(site)}, ' if (site := self.site) else ''}blamed on {blame}"

    def facts(self, sources: Mapping[str, str], detail: Detail = "full", notes: Iterable[Fact] = ()) -> list[Fact]:
        """They lead with the user's own line where one is known, and end in the next step.

        `short` leaves out the moment of judgement, and the source text of frames that only give context.
        """
        first, verbose = self.first, detail == "verbose"

        def at(label: str, frame: Frame) -> Fact:
            key = f"{frame.file}:{frame.line}"
            where = key if verbose else file_and_line(frame)
            is_named = frame.function == first.function and label != "cancelled at"  # by the headline
            text = where if is_named else f"{where} in {frame.function}"
            source = None if detail == "short" and label in _CONTEXT else sources.get(key)
            return Fact(label, text, source)

        who = [*self._blames(verbose), *self._identity()]
        start = [at(*step) for step in self._start_frames(verbose)]
        place = [at(*step) for step in self._current_frames(verbose)]
        if first.kind in TRIAL_KINDS:
            cancelled = [at("cancelled at", first.cancelled_at)] if first.cancelled_at else []
            left = list(self._leftovers())
            if first.origin and re.search(rf"{re.escape(file_and_line(first.origin))}\b", first.left or ""):
                del start[0]  # `left` names that line already
            facts = [*cancelled, *left, *start, *who] if cancelled else [*start, *left, *who]
        elif first._info.at:
            facts = [*self._errors(), *place, *start, *who]
        else:
            facts = [*start, *who, *place] if first.origin else [*who, *start, *place]
        facts += self._diagnosis()
        if detail != "short" and (moments := self._distinct("judged")):
            facts.append(Fact("judged", "; ".join(moments)))
        return [*facts, *notes, *self._advice()]

    def _distinct(self, field: str) -> list[Any]:
        """The field's values that are not empty, in order."""
        if len(self.leaks) == 1:
            return [value] if (value := getattr(self.leaks[0], field)) else []
        runs = itertools.groupby(map(attrgetter(field), self.leaks))
        return list(dict.fromkeys(filter(None, map(itemgetter(0), runs))))

    def _blames(self, verbose: bool) -> Iterator[Fact]:
        blames: dict[str, int] = collections.defaultdict(int)
        for _, run in itertools.groupby(self.leaks, attrgetter("test", "fixture", "after_failure")):
            leaks = list(run)
            blames[blame_of(leaks[0])] += len(leaks)
        shown = list(blames.items())[: None if verbose or len(blames) == _FEW + 1 else _FEW]
        for number, (blame, times) in enumerate(shown):
            yield Fact("" if number else "blamed on", blame + (f" ({times:,} times)" if times > 1 else ""))
        if len(blames) > len(shown):
            yield Fact("", f"and {len(blames) - len(shown):,} more (-v lists them)")

    def _identity(self) -> Iterator[Fact]:
        chosen = itertools.filterfalse(_DEFAULT_NAME.match, self._distinct("name"))
        if names := [name for name in chosen if name != self.first.function]:
            yield Fact("named", ", ".join(names[:5]) + (", ..." if names[5:] else ""))
        if self.first.parent is not None:
            yield Fact("child of", f"{self.first.parent}, which leaked too")

    def _errors(self) -> Iterator[Fact]:
        errors = self._distinct("error")
        for number, error in enumerate(errors[:_FEW]):
            yield Fact("" if number else "error", error if len(error) <= _LONGEST else f"{error[:_LONGEST]}...")

    def _leftovers(self) -> Iterator[Fact]:
        """What a trial found, and the path that holds it."""
        label = "grows" if self.first.kind == "growth" else "left behind"
        for number, left in enumerate(self._distinct("left")[:_FEW]):
            yield Fact("" if number else label, left)
        for number, path in enumerate(self._distinct("held_by")[:_FEW]):
            yield Fact("" if number else "held by", path)

    def _start_frames(self, verbose: bool) -> Iterator[tuple[str, Frame]]:
        """From the user's line outwards. A helper that several places call shows each of them."""
        first = self.first
        start = first.origin or first.created_by
        others = dict.fromkeys(callers[0] for callers in self._distinct("callers"))
        steps = [
            (first._info.start or _TRIAL_STARTS.get(first.kind, "started at"), start),
            ("through", first.created_by),
            *(("called from", caller) for caller in first.callers if caller != first.test_line),
            ("in fixture" if first.fixture else "in test", first.test_line),
        ]
        seen = set()
        for label, frame in steps:
            if frame is not None and frame not in seen:
                seen.add(frame)
                yield label, frame
        yield from [("also from", caller) for caller in others if caller not in seen][: None if verbose else _FEW]

    def _current_frames(self, verbose: bool) -> Iterator[tuple[str, Frame]]:
        first = self.first
        if verbose:
            yield from (("" if number else "stack", frame) for number, frame in enumerate(first.stack))
        elif place := first._place or (first.stack[-1] if first._info.at and first.stack else None):
            yield first._info.at or "now at", place
            if first._info.at and first.stack[-1] != place:
                yield "inside", first.stack[-1]

    def _diagnosis(self) -> Iterator[Fact]:
        leaks = self.leaks
        if pids := list(map(str, self._distinct("pid"))):
            yield Fact("pid", ", ".join(pids[:8]) + (", ..." if pids[8:] else ""))
        waits = ", ".join(self._distinct("waiting_on")[:_FEW])
        if stuck := sum(map(attrgetter("stuck"), leaks)):
            which = "it" if len(leaks) == 1 else "them" if stuck == len(leaks) else f"at least {stuck:,} of them"
            proof = f"nothing is able to wake {which}"
            yield Fact("stuck on", f"{waits}; {proof}") if waits else Fact("stuck", proof)
        elif waits:
            yield Fact("waiting on", waits)
        if self._distinct("cancelled"):
            yield Fact("note", "it was cancelled and carried on; let CancelledError through")
        if self._distinct("in_cycle"):
            yield Fact("note", "leaked tasks wait on one another in a cycle, so none can end")

    def _advice(self) -> Iterator[Fact]:
        """`likely_fix` is either code to write, such as `await engine.dispose()`, or the dotted name of a method."""
        info, fix = self.first._info, self.first.likely_fix
        if fix is None:
            if info.next_step is not None:
                yield Fact("next step", info.next_step)
        elif not _DOTTED_NAME.fullmatch(fix):
            yield Fact("next step", fix)
        elif fix.startswith("concurrent.futures."):
            yield Fact("likely fix", "call the executor's shutdown(), or make it in a with block")
        elif info.next_step is not None:
            yield Fact("next step", f"call {fix}()")
        else:
            yield Fact("likely fix", f"call {fix}(); if you do, make it end this {info.noun}")
        if replays := self._distinct("replay"):
            yield Fact("replay", replays[0])


def file_and_line(frame: Frame) -> str:
    return f"{frame._short_file}:{frame.line}"


def blame_of(leak: Leak) -> str:
    """The fixture comes first only if several tests share it."""
    if leak.test is None:
        return "no test"
    blame = leak.test
    if leak.fixture:
        blame = f"fixture {leak.fixture}, set up for {blame}" if leak.shared else f"{blame}, via fixture {leak.fixture}"
    return blame + (", which failed first" if leak.after_failure else "")


def _distance(leak: Leak) -> int:
    """0 if own code started it, 1 if a library did so at own code's call, and 2 if own code had no part."""
    if leak.origin is None:
        return 0 if leak._info.at and (place := leak._place) and place._in_project else 2
    return 0 if leak.origin == leak.created_by else 1


def grouped(leaks: Iterable[Leak]) -> list[Group]:
    """Own code's groups first, then the largest, each followed by those that its leaks started."""
    members: dict[object, list[Leak]] = {}
    for run in alike(leaks):
        leak = run[0]
        place = leak._place if leak._info.at else None
        members.setdefault((leak.kind, leak.function, leak.created_by, leak.origin, place), []).extend(run)
    if len(members) == 1:
        return [*map(Group, members.values())]
    ranked = sorted(members.values(), key=lambda each: (_distance(each[0]), -len(each)))
    functions = {each[0].function for each in ranked}
    children: dict[str | None, list[list[Leak]]] = {}
    for each in ranked:
        parent = each[0].parent
        children.setdefault(parent if parent in functions and parent != each[0].function else None, []).append(each)
    groups = []
    while children:  # more than once only if two functions have started one another
        stack = [Group(each) for each in reversed(children.pop(None if None in children else next(iter(children))))]
        while stack:
            groups.append(group := stack.pop())
            stack += [Group(each, group.depth + 1) for each in reversed(children.pop(group.first.function, []))]
    return groups
