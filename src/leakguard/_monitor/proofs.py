"""Chooses which tasks the proof of stuck is tried on in each sample, and remembers what it proved."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from leakguard._core.ledger import Origin
from leakguard._waits.stuck import Keepers, Proof, prove

T = TypeVar("T")
_OLDEST = 3  # of each site are always tried, since whatever is stuck soon becomes the oldest
_AT_ONCE = 4000  # freeing what a proof has used holds the GIL, so they are made in batches


class Effort(NamedTuple):
    """How hard a sample tries."""

    some: int  # tasks of all sites, in rotation
    more: int  # tasks of the sites where those were stuck
    seconds: float = math.inf  # of CPU on average while none is found, so some samples skip the proof


class Proofs:
    """A proof costs far more than a count, so a sample tries some tasks in rotation, and more where it finds any."""

    def __init__(self) -> None:
        self._held: dict[int, Proof] = {}  # by the serial of the task's origin
        self._next, self._owed = 0, 0.0

    def stuck(self, origins: Sequence[Origin]) -> list[Origin]:
        return [origin for origin in origins if origin.serial in self._held] if self._held else []

    def update(self, sites: Sequence[list[Origin]], effort: Effort, pause: Callable[[], None]) -> None:
        """`sites` has each site's live asyncio tasks, oldest first."""
        changed = self._drop_lapsed(pause)
        self._owed = max(self._owed - effort.seconds, 0)
        if self._owed and not changed:
            return
        some, began, keepers = effort.some, time.thread_time(), Keepers(pause)
        total = sum(map(len, sites))
        start = self._next if self._next < total and some < total else 0
        self._next = start + some
        in_rotation = itertools.islice(itertools.chain.from_iterable(sites), start, start + some)
        oldest = (origin for site in sites for origin in itertools.islice(self._unproved(site), _OLDEST))
        tried = {origin.serial: origin for origin in (*in_rotation, *oldest)}
        # What began together is the most likely to be entangled.
        changed |= self._try((tried[serial] for serial in sorted(tried)), keepers, pause)
        self._owed = 0 if changed else time.thread_time() - began
        suspect = (site for site in sites if changed and any(origin.serial in changed for origin in site))
        rest = (origin for site in suspect for origin in self._unproved(site) if origin.serial not in tried)
        self._try(itertools.islice(rest, effort.more), keepers, pause)

    def _drop_lapsed(self, pause: Callable[[], None]) -> set[int]:
        """Forget the proofs that no longer hold, and those that depend on them. Returns their serials."""
        held = self._held
        groups = {proof.group for part in _parts(held.values(), 500, pause) for proof in part if not proof.holds}
        lapsed = {serial for serial, proof in held.items() if proof.group in groups} if groups else set()
        for serial in lapsed:
            del held[serial]
        return lapsed

    def _unproved(self, site: list[Origin]) -> Iterator[Origin]:
        return (origin for origin in site if origin.serial not in self._held)

    def _try(self, origins: Iterable[Origin], keepers: Keepers, pause: Callable[[], None]) -> set[int]:
        """The serials of those that are newly proved. An earlier proof that now fails is dropped."""
        new = set()
        for part in _parts(origins, _AT_ONCE, pause):
            proved = prove((origin() for origin in part), pause, keepers)
            for origin in part:
                earlier = self._held.pop(origin.serial, None)
                if (entry := proved.get(id(origin()))) is not None:
                    self._held[origin.serial] = entry[1]
                    if earlier is None:
                        new.add(origin.serial)
        return new


def _parts(items: Iterable[T], size: int, pause: Callable[[], None]) -> Iterator[list[T]]:
    remaining = iter(items)
    while part := list(itertools.islice(remaining, size)):
        yield part
        pause()
