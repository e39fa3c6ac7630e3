"""Lists what is due to be judged, and turns the survivors into findings."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from leakguard._core import findings
from leakguard._core.kind import Details, Living
from leakguard._core.ledger import NEWEST, Finding, Origin, Owner
from leakguard._core.session import Session
from leakguard._model import Passing, Raised

RETRIES = 100  # other threads can invalidate any one listing, so the retries are bounded


class Suspect(NamedTuple):
    kind: Living[Any]
    origin: Origin
    thing: Any
    owner: Owner

    @property
    def is_released(self) -> bool:
        """It is reported, or counts as part of a leak that is."""
        return self.owner not in (self.origin.owners or ())

    @property
    def function(self) -> str:
        return self.kind.target(self.origin, self.thing).function

    @property
    def loop(self) -> Any:
        return self.kind.loop_of(self.origin, self.thing)

    @property
    def sort(self) -> Passing:
        return Passing(self.kind.name, self.function, self.origin.lines[0].function if self.origin.lines else None)

    def release(self) -> None:
        self.origin.release(self.owner.watch)


class Docket(NamedTuple):
    """What is being judged: things newer than `since` whose owner is due, and only those on `loop` if it is given."""

    session: Session
    when: str
    since: int
    is_due: Callable[[Owner], bool]
    loop: Any = None
    convicts: bool = True
    is_last: bool = False  # the run is ending
    as_found: Mapping[int, Details | None] = MappingProxyType({})  # by serial: those that leak even if they then raise

    def suspects(self, since: int = 0) -> list[Suspect]:
        """It changes nothing, so it can be repeated."""
        for _ in range(RETRIES):
            newest = NEWEST.serial
            # While we list, a thread may start its successor and end, and then neither is on the list.
            if (found := self._list(max(since, self.since))) or NEWEST.serial == newest:
                break
        return found

    def _list(self, since: int) -> list[Suspect]:
        found, loop = [], self.loop
        for kind in self.session.living:
            if loop is not None and (type(kind).loop_of is Living.loop_of or not kind.table.origins):
                continue
            for origin in kind.since(since):
                if not (owners := origin.owners) or (thing := origin()) is None:
                    continue
                if loop is not None and kind.loop_of(origin, thing) is not loop:
                    continue
                for owner in owners:
                    watch = owner.watch
                    if watch.open and kind.name in watch.kinds and self.is_due(owner) and kind.is_live(origin, thing):
                        found.append(tuple.__new__(Suspect, (kind, origin, thing, owner)))  # twice as fast
        return found

    def convict(self, suspects: list[Suspect]) -> None:
        if not self.convicts:
            return
        diagnoses: dict[int, dict[str, Any]] = {}
        for kind in {suspect.kind for suspect in suspects}:
            diagnoses |= kind.diagnose([suspect.thing for suspect in suspects if suspect.kind is kind])
        with self.session.convicting, findings.in_bulk(len(suspects)):
            # A thread may end while it is described, so it is asked again.
            described = [
                (each, details)
                for each in suspects
                if not each.is_released and (details := each.kind.describe(each.origin, each.thing)) is not None
                if each.kind.is_live(each.origin, each.thing)
            ]
            for suspect, details in described:
                for part in details.includes:
                    part.release(suspect.owner.watch)
            for suspect, details in described:
                if not suspect.is_released:
                    self._report(suspect, details, diagnoses.get(id(suspect.thing)))

    def _report(self, suspect: Suspect, details: Details, diagnosis: dict[str, Any] | None) -> None:
        kind, origin, _, owner = suspect
        likeness = details.likeness and (details.likeness, origin.lines, origin.heritage, owner.function, self.when)
        if (fields := owner.watch.described.get(likeness)) is None:
            fields = findings.fields_of(kind.name, origin, details, owner) | {"judged": self.when}
            if likeness:
                owner.watch.described[likeness] = fields
        fields = fields | diagnosis if diagnosis else fields
        owner.watch.findings.append(Finding(owner, origin.serial, origin.parent, fields, details.name))
        owner.lead.reported = True
        suspect.release()

    def acquit(self, suspect: Suspect) -> None:
        """Note how a suspect ended during the grace."""
        kind, origin, thing, owner = suspect
        # With no grace, its closing loop would have cancelled it. So its exception must not be logged.
        claim = self.loop is not None and all(watch.whole_run for watch in self.session.watches)
        error = kind.ending(origin, thing, claim=claim)
        if error and self.convicts and (details := self.as_found.get(origin.serial)) is not None:
            self._report(suspect, details, None)
        elif error is not None:
            owner.watch.passing.add(sort := suspect.sort)
            if error:
                owner.watch.raised.add(Raised(sort.function, owner.test, error))

    def reported(self, owner: Owner) -> set[str]:
        """The functions of its leaks so far."""
        return {finding.fields["function"] for finding in owner.watch.findings if finding.owner is owner}


def note_stragglers(session: Session, lead: Owner) -> None:
    """Remember what has outlived this test, to count those that end before they are judged."""
    for suspect in Docket(session, "", lead.since, lambda owner: owner.lead is lead).suspects():
        if not suspect.origin.is_worker:
            lead.watch.stragglers[suspect.origin.serial] = suspect.sort
