"""The one piece of global state: the patches, the kinds and the open watches.

The first watch patches and the last restores, so blocks and in-process pytest runs nest.
"""

import importlib
import os
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Protocol, TypeVar

from leakguard._core.kind import Kind, Lender, Living, Waker
from leakguard._core.ledger import Origin, Owner, Owners, Table, Watch
from leakguard._core.loops import Loops
from leakguard._core.origins import Origins, with_blocks
from leakguard._cpython.loops import Loop
from leakguard._cpython.patches import Patches
from leakguard._cpython.real import RLock
from leakguard._cpython.system import working_folder
from leakguard._model import BASIC_KINDS, TRIAL_KINDS

AnyKind = TypeVar("AnyKind", bound=Kind)
_lock = RLock()
_session: "Session | None" = None


class Judge(Protocol):
    """What the layer above does at the moments when evidence is about to vanish."""

    def install(self) -> None: ...
    def catch_all(self, loop: Loop, caller: FrameType) -> None: ...
    def handing_over(self) -> None: ...
    async def ending(self, scheduler: object, since: int) -> None: ...
    def collected(self, kind: Living[Any], origin: Origin, thing: object, when: str) -> None: ...


class Session:
    """Making one patches nothing, and is enough to list what exists."""

    judge: Judge

    def __init__(self) -> None:
        self.watches: list[Watch] = []
        self.contain = self.patches = Patches(self._note_fault, self._note_blind)
        self.origins = Origins(Table())
        self.loops = Loops(self.patches, self.origins)
        self.convicting = RLock()  # loops close on any thread, so two verdicts can reach one suspect at once
        self.kinds: list[Kind] = []
        self.shared: dict[type, Any] = {}  # what several kinds use, by its class
        self.around_fork: dict[str, Callable[[], None]] = {}  # called in the parent, "before" and "after"
        self._blind: set[str] = set()
        self._outer_runs: list[tuple[Owners, Callable[..., bool] | None]] = []
        self._load(BASIC_KINDS)  # whichever are watched, since blame passes through them all

    def _load(self, names: Iterable[str]) -> list[Kind]:
        kinds: list[Kind] = []
        for name in names:
            with self.patches.hooking(f"the kind {name}"):
                kinds += (kind for module in import_kinds([name]) for kind in module.kinds(self))
        self.kinds = [*self.kinds, *kinds]
        self.living: list[Living[Any]] = [kind for kind in self.kinds if isinstance(kind, Living)]
        self.wakers: list[Waker] = [kind for kind in self.kinds if isinstance(kind, Waker)]
        self.lenders: list[Lender] = [kind for kind in self.kinds if isinstance(kind, Lender)]
        return kinds

    def _install(self, kinds: list[Kind]) -> None:
        for kind in kinds:
            with self.patches.hooking(f"the kind {kind.name}"):
                kind.install()

    def kind(self, cls: type[AnyKind]) -> AnyKind:
        return next(kind for kind in self.kinds if isinstance(kind, cls))

    def wanting(self, kind: str) -> list[Watch]:
        return [watch for watch in self.watches if kind in watch.kinds and watch.judges]

    @property
    def is_judging(self) -> bool:
        """False if only monitors watch. They leave every shutdown as it is."""
        return self.patches.active and any(watch.judges for watch in self.watches)

    def switch(self, owner: Owner) -> None:
        """Make `owner` the test or fixture that is running."""
        self.judge.handing_over()
        self.switching(self.origins.ambient)
        bind = owner.shared is not None or (owner.test is not None and self.loops.any_shared(owner))
        self.origins.switch((owner,) if owner.enabled else (), bind=bind)

    def switching(self, owners: Owners) -> None:
        """Put down to `owners` whatever has appeared without passing a patch."""
        for kind in self.kinds:
            kind.switching(owners)

    def _add(self, watch: Watch) -> None:
        origins, is_first = self.origins, not self.watches
        self.watches = [*self.watches, watch]
        origins.sites.add_own(watch.own)
        if is_first:
            with self.patches.hooking("event loops"):
                self.loops.install()
                self.judge.install()
            self._install(self.kinds)
        self._install(self._load(sorted(watch.kinds - {kind.name for kind in self.kinds})))
        watch.blind |= self._blind
        self.switching(with_blocks(origins.ambient))
        if watch.whole_run:
            self._outer_runs.append((origins.ambient, origins.is_machinery))
            origins.is_machinery = watch.is_machinery
        elif watch.judges:
            origins.blocks_open += 1
        for kind in self.kinds:
            kind.opened(watch)

    def _remove(self, watch: Watch) -> None:
        self.watches = [each for each in self.watches if each is not watch]
        if watch.whole_run:
            ambient, self.origins.is_machinery = self._outer_runs.pop()
            self.origins.switch(ambient, bind=False)
        elif watch.judges:
            self.origins.blocks_open -= 1
        for kind in self.kinds:
            kind.closed(watch)
        if not self.watches:
            self.patches.undo()

    def _note_fault(self, traceback: str) -> None:
        for watch in self.watches:
            watch.faults.add(traceback)

    def _note_blind(self, what: str) -> None:
        self._blind.add(what)
        for watch in self.watches:
            watch.blind.add(what)


def import_kinds(names: Iterable[str]) -> list[Any]:
    watched = (name.replace("-", "_") for name in names if name not in TRIAL_KINDS)
    return [importlib.import_module(f"leakguard._kinds.{name}") for name in watched]


def current() -> Session | None:
    return _session


def watch_here(kinds: frozenset[str]) -> Watch:
    """A watch for a block or a snapshot. It takes its options and its own code from the run that it is in, if any."""
    runs = [watch for watch in (_session.watches if _session else ()) if watch.whole_run]
    options, own = (runs[-1].options, runs[-1].own) if runs else (None, None)
    return Watch(kinds, working_folder(), whole_run=False, options=options, own=own)


def open_watch(watch: Watch, make_judge: Callable[[Session], Judge]) -> Session:
    global _session
    with _lock:
        if _session is None:
            _session = Session()
            _session.judge = make_judge(_session)
        _session._add(watch)
        return _session


def close_watch(watch: Watch) -> None:
    global _session
    with _lock:
        if watch.open and _session is not None:
            watch.open = False
            _session._remove(watch)
            if not _session.watches:
                _session = None


def _forked_child() -> None:
    """A forked child reports nothing. It starts with no session, and so with no lock that another thread held."""
    global _lock, _session
    _lock = RLock()
    if _session is not None:
        for watch in _session.watches:
            watch.open = False
        _session.patches.undo()
        _session = None


def _forking(moment: str) -> None:
    if (session := _session) is not None and moment in session.around_fork:
        with session.contain:
            session.around_fork[moment]()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _forking("before"), after_in_parent=lambda: _forking("after"), after_in_child=_forked_child
    )
