"""Groups leaks by function and creation site, and says what there is to say about each group."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from leakguard._model import Frame, Leak
from leakguard._report.words import count

_MOST_BLAMES = 3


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
        return count(len(self.leaks), f"leaked {self.first.kind}")

    def facts(self, sources: Mapping[str, str], *, verbose: bool = False) -> list[Fact]:
        first, facts = self.first, []

        def at(label: str, frame: Frame) -> None:
            source = sources.get(f"{frame.file}:{frame.line}")
            inside = "" if frame.function == first.function else f" in {frame.function}"
            facts.append(Fact(label, f"{frame.file if verbose else frame._short_file}:{frame.line}{inside}", source))

        blames = collections.Counter(map(blame_of, self.leaks))
        shown = list(blames.items())[: None if verbose or len(blames) == _MOST_BLAMES + 1 else _MOST_BLAMES]
        for number, (blame, times) in enumerate(shown):
            facts.append(Fact("" if number else "blamed on", blame + (f" ({times:,} times)" if times > 1 else "")))
        if len(blames) > len(shown):
            facts.append(Fact("", f"and {len(blames) - len(shown):,} more (-v lists them)"))
        if names := list(dict.fromkeys(filter(None, map(_chosen_name, self.leaks)))):
            facts.append(Fact("named", ", ".join(names[:5]) + (", ..." if names[5:] else "")))
        if first.parent is not None:
            facts.append(Fact("child of", f"{first.parent}, which leaked too"))
        if first.created_by is not None:
            at("started at", first.created_by)
        for caller in first.callers:
            at("called from", caller)
        now = [frame for frame in first.stack if frame.function == first.top_function][-1:]
        for number, frame in enumerate(first.stack if verbose else now):
            at("" if number else "stack" if verbose else "now at", frame)
        if pids := [str(leak.pid) for leak in self.leaks if leak.pid is not None]:
            facts.append(Fact("pid", ", ".join(pids[:8]) + (", ..." if pids[8:] else "")))
        return [*facts, *self._diagnosis()]

    def _diagnosis(self) -> Iterator[Fact]:
        leaks = self.leaks
        if waits := list(dict.fromkeys(leak.waiting_on for leak in leaks if leak.waiting_on)):
            yield Fact("waiting on", ", ".join(waits[:3]))
        if any(leak.cancelled for leak in leaks):
            yield Fact("note", "it was cancelled and carried on; let CancelledError through")
        if any(leak.in_cycle for leak in leaks):
            yield Fact("note", "leaked tasks wait on one another in a cycle, so none can end")
        if moments := list(dict.fromkeys(leak.judged for leak in leaks if leak.judged)):
            yield Fact("judged", "; ".join(moments))
        if self.first.likely_fix is not None:
            yield Fact("likely fix", f"call {self.first.likely_fix}(), and see that it ends this")


def blame_of(leak: Leak) -> str:
    if leak.test is None:
        return "no test"
    blame = f"fixture {leak.fixture}, set up for {leak.test}" if leak.fixture else leak.test
    return blame + (", which failed first" if leak.after_failure else "")


def _chosen_name(leak: Leak) -> str | None:
    """Its name, unless that is only a default."""
    name = leak.name or ""
    prefix, _, number = name.partition(" ")[0].partition("-")
    return None if name == leak.function or (prefix in ("Task", "Thread", "Process") and number.isdigit()) else name


def grouped(leaks: Iterable[Leak]) -> list[Group]:
    """The largest groups first, each followed by those that its leaks started."""
    members: dict[object, list[Leak]] = {}
    for leak in leaks:
        members.setdefault((leak.kind, leak.function, leak.created_by), []).append(leak)
    largest_first = sorted(members.values(), key=len, reverse=True)
    functions = {each[0].function for each in largest_first}
    children: dict[str | None, list[list[Leak]]] = {}
    for each in largest_first:
        parent = each[0].parent
        children.setdefault(parent if parent in functions and parent != each[0].function else None, []).append(each)
    groups = []
    while children:  # more than once only if two functions have started one another
        stack = [Group(each) for each in reversed(children.pop(None if None in children else next(iter(children))))]
        while stack:
            groups.append(group := stack.pop())
            stack += [Group(each, group.depth + 1) for each in reversed(children.pop(group.first.function, []))]
    return groups
