"""Opens a watch, and freezes what it found."""

import collections
import itertools
import posixpath
from collections.abc import Iterable, Iterator

from leakguard._core.ledger import Finding, Owner, Watch
from leakguard._core.session import Session, open_watch
from leakguard._judge import waiting
from leakguard._judge.suspects import Trial
from leakguard._judge.sweeps import Judge
from leakguard._model import Leak, Record
from leakguard._patterns import fits


def start(watch: Watch) -> Session:
    return open_watch(watch, Judge)


def judge_the_rest(session: Session, nobody: Owner, when: str) -> None:
    """The last judgement of a whole run. `nobody` is the run's first owner.

    A first Ctrl-C here would cost the whole report, so it only marks the watch as interrupted.
    """
    for kind in session.kinds:
        kind.conclude(nobody)
    session.take_census((nobody,))
    trial = Trial(session, when, nobody.since, lambda owner: owner.watch is nobody.watch)
    try:
        waiting.judge(trial)
    except KeyboardInterrupt:
        nobody.watch.interrupted = True
        waiting.judge(trial)


def owner_fields(owner: Owner) -> dict[str, str | None]:
    return {
        "test": owner.test,
        "test_file": owner.test_file,
        "package": owner.test_file and (posixpath.dirname(owner.test_file) or "."),
        "fixture": owner.fixture,
        "shared": owner.shared,
    }


def leaks_of(findings: Iterable[Finding], worker: str | None = None) -> list[Leak]:
    findings = sorted(findings, key=lambda finding: finding.serial)
    counters: dict[str | None, Iterator[int]] = collections.defaultdict(itertools.count)
    functions = {finding.serial: finding.fields["function"] for finding in findings}
    by_owner = {owner: owner_fields(owner) for owner in {finding.owner for finding in findings}}
    return [
        Leak(
            **fields,
            **by_owner[owner],  # type: ignore[arg-type]
            worker=worker,
            sequence=next(counters[owner.test]),
            parent=functions.get(parent),
            after_failure=owner.lead.failed,
            allowed=bool(owner.allow) and any(fits(pattern, fields["function"]) for pattern in owner.allow),
        )
        for owner, _, parent, fields in findings
    ]


def record_of(watch: Watch, worker: str | None = None) -> Record:
    findings = list(watch.findings)
    reported = {finding.serial for finding in findings}
    stragglers = [sort for serial, sort in watch.stragglers.items() if serial not in reported]
    return Record(
        leaks=tuple(leaks_of(findings, worker)),
        kinds=watch.kinds,
        stragglers=len(stragglers),
        passing=frozenset(watch.passing.union(stragglers)),
        raised=frozenset(watch.raised),
        faults=frozenset(watch.faults),
        unwatched=frozenset(watch.unwatched | watch.blind),
        blind=bool(watch.blind),
        swept=dict(watch.swept),
        sources=dict(watch.frames.sources),
    )
