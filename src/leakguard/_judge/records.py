"""Opens a watch, and freezes what it found."""

import collections
import itertools
import posixpath
from collections.abc import Iterable, Iterator

from leakguard._judge import grace
from leakguard._judge.shutdown import LoopJudge
from leakguard._judge.suspects import Trial
from leakguard._model import Leak, Record
from leakguard._observe.ledger import Blame, Finding, Watch
from leakguard._observe.watcher import Watcher, open_watch
from leakguard._patterns import fits


def start(watch: Watch) -> Watcher:
    return open_watch(watch, LoopJudge)


def judge_the_rest(watcher: Watcher, nobody: Blame, when: str) -> None:
    """The last judgement of a whole run. `nobody` is the run's first blame.

    A first Ctrl-C here would cost the whole report, so it only marks the watch as interrupted.
    """
    watcher.processes.adopt_unseen((nobody,))
    watcher.take_census((nobody,))
    trial = Trial(watcher, when, nobody.since, lambda blame: blame.watch is nobody.watch)
    try:
        grace.judge(trial)
    except KeyboardInterrupt:
        nobody.watch.interrupted = True
        grace.judge(trial)


def blame_fields(blame: Blame) -> dict[str, str | None]:
    return {
        "test": blame.test,
        "test_file": blame.test_file,
        "package": blame.test_file and (posixpath.dirname(blame.test_file) or "."),
        "fixture": blame.fixture,
        "shared": blame.shared,
    }


def leaks_of(findings: Iterable[Finding], worker: str | None = None) -> list[Leak]:
    findings = sorted(findings, key=lambda finding: finding.serial)
    counters: dict[str | None, Iterator[int]] = collections.defaultdict(itertools.count)
    functions = {finding.serial: finding.fields["function"] for finding in findings}
    by_blame = {blame: blame_fields(blame) for blame in {finding.blame for finding in findings}}
    return [
        Leak(
            **fields,
            **by_blame[blame],  # type: ignore[arg-type]
            worker=worker,
            sequence=next(counters[blame.test]),
            parent=functions.get(parent),
            after_failure=blame.lead.failed,
            allowed=bool(blame.allow) and any(fits(pattern, fields["function"]) for pattern in blame.allow),
        )
        for blame, _, parent, fields in findings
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
        sources=dict(watch.places.sources),
    )
