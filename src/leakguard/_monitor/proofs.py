"""Chooses which tasks the proof of stuck is tried on in each sample, and remembers what it proved."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from leakguard._core.ledger import Origin
from leakguard._runtime.stuck import Proof, prove

_OLDEST = 3  # of each site are always tried, since whatever is stuck soon becomes the oldest


class Proofs:
    """A proof costs far more than a count. So a sample tries only some tasks, in turn, and more where it finds any."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[Origin, Proof]] = {}  # by the origin's id
        self._turn = 0

    def stuck(self, origins: Sequence[Origin]) -> list[Origin]:
        return [origin for origin in origins if id(origin) in self._held] if self._held else []

    def update(self, sites: Sequence[list[Origin]], some: int, more: int, pause: Callable[[], None]) -> None:
        """`sites` has each site's live asyncio tasks, oldest first."""
        held = self._held
        lapsed = {proof.group for origin, proof in held.values() if origin() is None or not proof.holds}
        doubted = {key for key, (_, proof) in held.items() if proof.group in lapsed}
        total = sum(map(len, sites))
        start = self._turn if self._turn < total and some < total else 0
        self._turn = start + some
        in_turn = itertools.islice(itertools.chain.from_iterable(sites), start, start + some)
        oldest = (origin for site in sites for origin in itertools.islice(self._unproved(site), _OLDEST))
        tried = {id(origin): origin for origin in (*in_turn, *oldest)}
        for key in doubted:
            del held[key]
        found = self._try(list(tried.values()), pause) | doubted
        rest = (
            origin
            for site in sites
            if found and not found.isdisjoint(map(id, site))
            for origin in self._unproved(site)
            if id(origin) not in tried
        )
        self._try(list(itertools.islice(rest, more)), pause)

    def _unproved(self, site: list[Origin]) -> Iterator[Origin]:
        return (origin for origin in site if id(origin) not in self._held)

    def _try(self, origins: list[Origin], pause: Callable[[], None]) -> set[int]:
        """The ids of the origins that are newly proved. An earlier proof that now fails is dropped."""
        origins.sort(key=lambda origin: origin.serial)  # what began together is most likely entangled
        proved, new = prove((origin() for origin in origins), pause), set()
        for origin in origins:
            earlier = self._held.pop(id(origin), None)
            if (entry := proved.get(id(origin()))) is not None:
                self._held[id(origin)] = origin, entry[1]
                if earlier is None:
                    new.add(id(origin))
        return new
