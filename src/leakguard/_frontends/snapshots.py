"""`snapshot`."""

import weakref
from collections.abc import Iterator, Sequence
from typing import overload

from leakguard._core import session
from leakguard._core.findings import fields_of
from leakguard._core.ledger import Owner
from leakguard._cpython import trio
from leakguard._cpython.real import get_ident, running_loop
from leakguard._cpython.tasks import current_task
from leakguard._judge.records import owner_fields
from leakguard._kinds.process import Child
from leakguard._kinds.process.hooks import remember_targets
from leakguard._kinds.thread.hooks import with_ident
from leakguard._model import BASIC_KINDS, Leak

session.import_kinds(BASIC_KINDS)  # now, and not where a test's mocks would see it
Identity = weakref.ref[object] | int  # a pid for a process. An object has one plain weak reference at a time.


class _Snapshot(Sequence[Leak]):
    """What was alive at one moment. It keeps none of it alive."""

    def __init__(self, items: list[tuple[Identity, Leak | None]]) -> None:
        self._items, self._keeper = items, remember_targets()
        self._leaks = [leak for _, leak in items if leak is not None]

    def __sub__(self, earlier: "_Snapshot") -> "_Snapshot":
        if not isinstance(earlier, _Snapshot):
            return NotImplemented
        old = {_key(identity) for identity, _ in earlier._items}
        return _Snapshot([item for item in self._items if _key(item[0]) not in old])

    @overload
    def __getitem__(self, index: int) -> Leak: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Leak]: ...
    def __getitem__(self, index: int | slice) -> Leak | Sequence[Leak]:
        return self._leaks[index]

    def __len__(self) -> int:
        return len(self._leaks)

    def __eq__(self, other: object) -> bool:
        return self._leaks == list(other) if isinstance(other, _Snapshot | list | tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"<snapshot of {[leak.function for leak in self._leaks]}>"


def _key(identity: Identity) -> tuple[str, int]:
    return ("pid", identity) if isinstance(identity, int) else ("reference", id(identity))


def _inventory() -> Iterator[tuple[Identity, Leak | None]]:
    """None stands for machinery, and for the caller's own task and thread."""
    reader = Owner(session.watch_here(frozenset(BASIC_KINDS)))
    loop = running_loop()
    callers = {id(loop and current_task(loop)), id(trio.current_task()), id(with_ident(get_ident()))}
    for kind in (session.current() or session.Session()).living:
        for thing, origin in kind.existing() if kind.name in BASIC_KINDS else ():
            leak = None
            is_shown = origin.owners is not None and id(thing) not in callers and kind.is_live(origin, thing)
            if is_shown and (details := kind.describe(origin, thing)) is not None:
                owner = next((each for each in origin.blamed if each.watch.whole_run), reader)
                reader.function = owner.function
                leak = Leak(**fields_of(kind.name, origin, details, reader), **owner_fields(owner))
            yield thing.pid if type(thing) is Child else weakref.ref(thing), leak


def snapshot() -> _Snapshot:
    """The tasks, threads and child processes that are alive now. Subtract an earlier one to see what is new."""
    return _Snapshot(list(_inventory()))
