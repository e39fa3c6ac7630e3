"""Turns a thing's origin and details into a finding."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

from leakguard._core.kind import Details
from leakguard._core.ledger import Finding, Origin, Owner
from leakguard._cpython.places import USER, Place

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")  # only Python 3.11 gives them frames
_OWN_CALLERS = 3


def in_bulk(count: int) -> contextlib.AbstractContextManager[None]:
    """Around work on so many leaks. Their records are no garbage, but would set off collections of the whole heap."""
    return _without_collector() if count >= 1000 and gc.isenabled() else contextlib.nullcontext()


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def report(kind: str, origin: Origin, details: Details, when: str | None = None) -> None:
    """Something has happened that needs no grace. Each owner whose watch wants this kind gets a finding."""
    for owner in origin.owners or ():
        if owner.watch.open and kind in owner.watch.kinds:
            add(owner, origin, fields_of(kind, origin, details, owner) | {"judged": when})


def add(owner: Owner, origin: Origin, fields: dict[str, Any]) -> None:
    owner.watch.findings.append(Finding(owner, origin.serial, origin.parent, fields, fields["name"]))


def fields_of(kind: str, origin: Origin, details: Details, owner: Owner) -> dict[str, Any]:
    """The fields of a `Leak`, apart from those that name its owner."""
    watch, target = owner.watch, details.target
    frame, lines = watch.frames.of, _shown(origin.lines, keep_first=True)
    own = [place for place in (*lines, *_shown(origin.heritage)) if watch.own.holds(place.code.co_filename)]
    callers = lines[1 : 1 + watch.options.callers] if watch.options.callers else own[1 : 1 + _OWN_CALLERS]
    test_line = next((place for place in reversed(own) if place.function.endswith(f".{owner.function}")), None)
    top = next((place for place in reversed(details.stack) if place.role == USER), None)
    # What a library starts for itself may be shared, and to stop that would break the next test.
    maker = next(iter((*lines, *details.stack)), None)
    is_safe = maker is not None and (watch.own.holds(maker.code.co_filename) or maker.module.startswith("leakguard."))
    return {
        "kind": kind,
        "name": details.name,
        "function": target.function,
        "generic": target.generic,
        "created_by": frame(lines[0]) if lines else None,
        "origin": frame(own[0]) if own else None,
        "callers": tuple(map(frame, callers)),
        "test_line": test_line and frame(test_line),
        "stack": tuple(map(frame, _shown(details.stack))),
        "top_function": top and frame(top).function,
        "waiting_on": details.waiting_on,
        "likely_fix": details.likely_fix if is_safe else None,
        **(details.more or {}),
    }


def _shown(places: Sequence[Place], *, keep_first: bool = False) -> list[Place]:
    """Without comprehensions and our own patches.

    For a creator, the comprehension has the better line, so its function is dropped.
    """
    if keep_first and places and places[0].code.co_name in _COMPREHENSIONS:
        return [places[0], *_shown(places)[1:]]
    theirs = (place for place in places if not place.module.startswith("leakguard._kinds."))
    return [place for place in theirs if place.code.co_name not in _COMPREHENSIONS]
