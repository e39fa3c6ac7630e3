"""Opens a watch, and freezes what it found."""

import collections
import functools
import itertools
import operator
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from leakguard._core.ledger import Finding, Owner, Watch
from leakguard._core.session import Session, open_watch
from leakguard._judge import waiting
from leakguard._judge.suspects import Docket
from leakguard._judge.sweeps import Sweeps
from leakguard._model import Leak, Record
from leakguard._patterns import fits

_BLANK = Leak(kind="", function="")


def start(watch: Watch) -> Session:
    return open_watch(watch, Sweeps)


def judge_the_rest(session: Session, nobody: Owner, when: str) -> None:
    """The last judgement of a whole run. `nobody` is the run's first owner.

    A first Ctrl-C here would cost the whole report, so it only marks the watch as interrupted.
    """
    for kind in session.kinds:
        kind.conclude(nobody)
    session.switching((nobody,))
    docket = Docket(session, when, nobody.since, lambda owner: owner.watch is nobody.watch, is_last=True)
    try:
        waiting.judge(docket)
    except KeyboardInterrupt:
        nobody.watch.interrupted = True
        waiting.judge(docket)


@functools.lru_cache(maxsize=256)
def _package_of(test_file: str) -> str:
    return posixpath.dirname(test_file) or "."


def owner_fields(owner: Owner) -> dict[str, Any]:
    return {
        "test": owner.test,
        "test_file": owner.test_file,
        "package": owner.test_file and _package_of(owner.test_file),
        "fixture": owner.fixture,
        "shared": owner.shared,
    }


def leaks_of(findings: Iterable[Finding], worker: str | None = None) -> list[Leak]:
    findings = sorted(findings, key=operator.attrgetter("serial"))
    counters: dict[str | None, Iterator[int]] = collections.defaultdict(itertools.count)
    functions = {finding.serial: finding.fields["function"] for finding in findings}
    by_fields: dict[tuple[int, Owner], Leak] = {}  # by the id of the fields that they share
    leaks = []
    for each in findings:
        if (like := by_fields.get(key := (id(each.fields), each.owner))) is None:
            like = by_fields[key] = _leak_of(each.owner, each.fields, worker)
        sequence, parent = next(counters[like.test]), functions.get(each.parent)
        leaks.append(like._but({"name": each.name, "sequence": sequence, "parent": parent, "errored": each.errored}))
    return leaks


def _leak_of(owner: Owner, fields: dict[str, Any], worker: str | None) -> Leak:
    allowed = fields.get("allowed") or any(fits(pattern, fields["function"]) for pattern in owner.allow)
    of_the_run = {"worker": worker, "after_failure": owner.lead.failed, "allowed": allowed}
    return _BLANK._but(fields | owner_fields(owner) | of_the_run)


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
        abandoned=frozenset(watch.abandoned),
        swept=dict(watch.swept),
        sources=dict(watch.frames.sources),
    )
