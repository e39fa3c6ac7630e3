"""Lists what is due to be judged, and turns the survivors into findings."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from leakguard._judge.cycles import tasks_in_cycles
from leakguard._model import Passing, Raised
from leakguard._observe import names
from leakguard._observe.kinds.base import Kind, Sighting
from leakguard._observe.ledger import NEWEST, Blame, Finding, Origin, Watch
from leakguard._observe.loops import Loop
from leakguard._observe.watcher import Watcher

# Loops close on any thread, so two trials can reach the same suspect at once.
_convicting = threading.RLock()
_RETRIES = 100  # other threads can outrun any one look, and must not keep us for ever


class Suspect(NamedTuple):
    kind: Kind
    origin: Origin
    thing: Any
    blame: Blame


class Trial(NamedTuple):
    """What is being judged: things newer than `since` whose blame is due, and only those on `loop` if it is given."""

    watcher: Watcher
    when: str
    since: int
    is_due: Callable[[Blame], bool]
    loop: Loop | None = None

    def suspects(self) -> list[Suspect]:
        for _ in range(_RETRIES):
            newest = NEWEST[0]
            # While we list, a thread may start its successor and end, and then neither is on the list.
            if (found := self._list()) or NEWEST[0] == newest:
                break
        return found

    def _list(self) -> list[Suspect]:
        found = []
        for kind in self.watcher.kinds:
            if not kind.table.origins:
                continue
            for origin in kind.table.since(self.since):
                thing = origin()
                if not origin.tag or thing is None:
                    continue
                if self.loop is not None and kind.loop_of(origin, thing) is not self.loop:
                    continue
                for blame in origin.tag:
                    watch = blame.watch
                    if watch.open and kind.name in watch.kinds and self.is_due(blame) and kind.is_live(origin, thing):
                        found.append(Suspect(kind, origin, thing, blame))
        return found


def convict_with_heirs(trial: Trial, suspects: list[Suspect]) -> None:
    """Threads run on while they are described. Whether one then ends or not, it and its successor are one leak."""
    for _ in range(_RETRIES):
        if not suspects:
            return
        convict(suspects, trial.when)
        newcomers = trial._replace(since=max(suspect.origin.serial for suspect in suspects)).suspects()
        if not newcomers:
            return
        reported = {(origin.serial, blame) for _, origin, _, blame in suspects if blame not in (origin.tag or ())}
        escaped = {blame for _, origin, _, blame in suspects if blame in (origin.tag or ())}
        suspects = []
        for suspect in sorted(newcomers, key=lambda suspect: suspect.origin.serial):
            if (suspect.origin.parent, suspect.blame) in reported:
                reported.add((suspect.origin.serial, suspect.blame))
                release(suspect.origin, suspect.blame.watch)
            elif suspect.blame in escaped:
                suspects.append(suspect)


def without_repeats(suspects: list[Suspect], judged_at: dict[Blame, int]) -> list[Suspect]:
    """What began after its blame's verdict, and runs a function that is reported already, is the same leak again."""
    late = {suspect.blame for suspect in suspects if suspect.blame in judged_at}
    if not late:
        return suspects
    findings = [finding for watch in {blame.watch for blame in late} for finding in watch.findings]
    reported = {(finding.blame, finding.fields["function"]) for finding in findings if finding.blame in late}
    fresh = []
    for suspect in suspects:
        blame, origin = suspect.blame, suspect.origin
        if blame in late and origin.serial > judged_at[blame] and (blame, _sort_of(suspect).function) in reported:
            release(origin, blame.watch)
        else:
            fresh.append(suspect)
    return fresh


def convict(suspects: list[Suspect], when: str) -> None:
    cyclic = tasks_in_cycles([suspect.thing for suspect in suspects if suspect.kind.name == "task"])
    described: dict[object, dict[str, Any]] = {}  # leaks come in crowds, and each crowd is described once
    with _convicting:
        for kind, origin, thing, blame in suspects:
            if blame not in (origin.tag or ()):
                continue
            watch, likeness = blame.watch, kind.likeness(thing)
            crowd = likeness and (likeness, id(origin.code), origin.offset, origin.callers, watch)
            if crowd in described:
                fields = described[crowd] | {"name": thing.get_name()}
            elif (sighting := kind.describe(origin, thing)) is None or not kind.is_live(origin, thing):
                continue  # the second look catches one that ended while we described it
            else:
                fields = leak_fields(kind.name, sighting, origin, watch)
                if crowd:
                    described[crowd] = fields
                if sighting.stands_for is not None:
                    release(sighting.stands_for, watch)
            fields["judged"], fields["in_cycle"] = when, id(thing) in cyclic
            watch.findings.append(Finding(blame, origin.serial, origin.parent, fields))
            blame.lead.reported = True
            release(origin, watch)


def release(origin: Origin, watch: Watch) -> None:
    """Without this watch's blame, neither it nor its later descendants are reported again."""
    origin.tag = origin.tag and tuple([blame for blame in origin.tag if blame.watch is not watch])


def leak_fields(kind: str, sighting: Sighting, origin: Origin | None, watch: Watch) -> dict[str, Any]:
    """The fields of a `Leak` that do not depend on its blame."""
    frame = watch.places.frame
    stack = tuple(frame(place) for place in sighting.stack if place.code.co_name not in _COMPREHENSIONS)
    top = next((place for place in reversed(sighting.stack) if place.is_users), None)
    site = origin.site if origin else None
    return {
        "kind": kind,
        "name": sighting.name,
        "function": sighting.target.function,
        "generic": sighting.target.generic,
        "created_by": site and frame(site),
        "callers": tuple(map(frame, origin.callers[: watch.callers])) if origin else (),
        "stack": stack,
        "top_function": top and frame(top).function,
        "waiting_on": sighting.waiting_on,
        "likely_fix": sighting.likely_fix,
        "daemon": sighting.daemon,
        "pid": sighting.pid,
        "cancelled": sighting.cancelled,
    }


_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")  # only Python 3.11 gives them frames


def _sort_of(suspect: Suspect) -> Passing:
    kind, origin, thing, _ = suspect
    creator = origin.site.function if origin.site else None
    return Passing(kind.name, kind.target(origin, thing).function, creator)


def acquit(suspect: Suspect, future: Any) -> None:
    """Note how a suspect ended during the grace. `future` is from `Kind.future_of`."""
    if future is not None and future.cancelled():
        return
    sort, watch = _sort_of(suspect), suspect.blame.watch
    watch.passing.add(sort)
    if future is not None and future.done() and (error := future.exception()) is not None:
        watch.raised.add(Raised(sort.function, suspect.blame.test, _describe_error(error)))


def _describe_error(error: BaseException) -> str:
    """Not `str(error)`, which is the user's code."""
    args = vars(BaseException)["args"].__get__(error)
    text = ", ".join(str(arg) for arg in args if type(arg) in (str, int, float))
    name = names.class_name(type(error)).removeprefix("builtins.")
    return f"{name}: {text[:200]}" if text else name


def note_stragglers(watcher: Watcher, lead: Blame) -> None:
    """Remember what has outlived this test, to count those that end before they are judged."""
    for suspect in Trial(watcher, "", lead.since, lambda blame: blame.lead is lead).suspects():
        if suspect.kind is not watcher.threads or suspect.origin.detail.pool is None:  # a worker's job counts instead
            lead.watch.stragglers[suspect.origin.serial] = _sort_of(suspect)
