"""Lists what is due to be judged, and turns the survivors into findings."""

from collections.abc import Callable
from typing import Any, NamedTuple

from leakguard._core import findings
from leakguard._core.kind import Kind
from leakguard._core.ledger import Finding, Origin, Owner
from leakguard._core.session import Session
from leakguard._model import Passing, Raised

RETRIES = 100  # other threads can outrun any one look, and must not keep us for ever


class Suspect(NamedTuple):
    kind: Kind[Any]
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
    def sort(self) -> Passing:
        return Passing(self.kind.name, self.function, self.origin.lines[0].function if self.origin.lines else None)

    def release(self) -> None:
        self.origin.release(self.owner.watch)


class Trial(NamedTuple):
    """What is being judged: things newer than `since` whose owner is due, and only those on `loop` if it is given."""

    session: Session
    when: str
    since: int
    is_due: Callable[[Owner], bool]
    loop: Any = None
    convicts: bool = True

    def suspects(self, since: int = 0) -> list[Suspect]:
        """It changes nothing, so it can be repeated."""
        for _ in range(RETRIES):
            newest = self.session.newest
            # While we list, a thread may start its successor and end, and then neither is on the list.
            if (found := self._list(max(since, self.since))) or self.session.newest == newest:
                break
        return found

    def _list(self, since: int) -> list[Suspect]:
        found, loop = [], self.loop
        for kind in self.session.kinds:
            if loop is not None and not (kind.on_loops and kind.table.origins):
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
            for kind, origin, thing, owner in suspects:
                if owner not in (origin.owners or ()):
                    continue
                likeness, described = kind.likeness(thing), owner.watch.described
                crowd = likeness and (likeness[0], origin.lines, origin.heritage, owner.function, self.when)
                if likeness and (fields := described.get(crowd)):
                    name: str | None = likeness[1]
                elif (details := kind.describe(origin, thing)) is None or not kind.is_live(origin, thing):
                    continue  # the second look catches one that ended while we described it
                else:
                    fields = findings.fields_of(kind.name, origin, details, owner) | {"judged": self.when}
                    described[crowd], name = fields, details.name
                    if details.stands_for is not None:
                        details.stands_for.release(owner.watch)
                if diagnoses:
                    fields = fields | diagnoses.get(id(thing), {})
                owner.watch.findings.append(Finding(owner, origin.serial, origin.parent, fields, name))
                owner.lead.reported = True
                origin.release(owner.watch)

    def acquit(self, suspect: Suspect) -> None:
        """Note how a suspect ended during the grace."""
        kind, origin, thing, owner = suspect
        # With no grace its closing loop would have cancelled it, so its exception must not be logged. Others are due.
        claim = self.loop is not None and all(watch.whole_run for watch in self.session.watches)
        if (error := kind.ending(origin, thing, claim=claim)) is not None:
            owner.watch.passing.add(sort := suspect.sort)
            if error:
                owner.watch.raised.add(Raised(sort.function, owner.test, error))

    def reported(self, owner: Owner) -> set[str]:
        """The functions of its leaks so far."""
        return {finding.fields["function"] for finding in owner.watch.findings if finding.owner is owner}


def note_stragglers(session: Session, lead: Owner) -> None:
    """Remember what has outlived this test, to count those that end before they are judged."""
    for suspect in Trial(session, "", lead.since, lambda owner: owner.lead is lead).suspects():
        if suspect.kind.can_straggle(suspect.origin):
            lead.watch.stragglers[suspect.origin.serial] = suspect.sort
