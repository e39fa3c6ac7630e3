"""The twist that cancels a task at each await of product code, and reports what the interrupted calls leave.

1. A survey runs each test once more, and lists the awaits at which a task waits.
2. A rehearsal runs the first test that reaches an await, and notes what the calls there give back or hand over.
   If they keep something, and have an `except` clause, a second rehearsal fails the await with an ordinary exception.
3. A trial cancels the task while it waits, and another just as its result has arrived.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from leakguard._model import BASIC_KINDS
from leakguard._trials import PassedTest, Rerun, Result
from leakguard._trials.cancellation import tracing
from leakguard._trials.cancellation.awaits import Await
from leakguard._trials.cancellation.leftovers import key_of
from leakguard._trials.cancellation.probes import Plan, Rehearsal, SurveyProbe, TrialPoint
from leakguard._trials.cancellation.trial import Cancel, Moment, Trial
from leakguard._trials.runner import FAILED, TrialRunner

KINDS = frozenset([*BASIC_KINDS, "resource", "lock"])
_SLOW = 2.0
_UNREACHED = "did not reach the same await when run alone"
_NO_RESULT = "the result came only once the task was ending, so there was nothing to try"
_UNJUDGED = "the loop stopped before the cancellation had taken effect"

install = tracing.install


class _Surveying(NamedTuple):
    is_repeated: bool


class _Rehearsing(NamedTuple):
    is_repeated: bool
    targets: list[TrialPoint]
    fails: bool = False


def conduct(runner: TrialRunner) -> None:
    is_repeated = runner.level == "repeated" if runner.replay is None else ":repeated:" in runner.replay
    agenda = _survey(runner, is_repeated)
    total, number = sum(len(targets) for _, targets in agenda), 0
    never_undone: set[object] = set()  # what an ordinary exception has been seen to leave too
    for test, targets in agenda:
        for plan in _rehearse(runner, test, _Rehearsing(is_repeated, targets)):
            runner.progress(f"cancelling at await {(number := number + 1)} of {total}")
            _try(runner, test, plan, is_repeated, never_undone)
    if runner.replay is not None and not runner.log.counts[runner.kind]:
        for test in runner.tests:
            runner.skip(test, "the trial to replay was not found; has the code changed?")


def _survey(runner: TrialRunner, is_repeated: bool) -> list[tuple[PassedTest, list[TrialPoint]]]:
    """Each test that is the first to reach some awaits, with those."""
    agenda = []
    covered: set[Await] = set()
    for test in runner.tests:
        if test.used_trio:
            runner.skip(test, "run under trio, and cancellation trials need asyncio")
    # A slow test gets only the awaits that no quicker one reaches, since each costs it up to three more runs.
    tests = sorted((test for test in runner.tests if test.used_asyncio), key=lambda test: max(test.seconds, _SLOW))
    for number, test in enumerate(tests, 1):
        runner.progress(f"finding the awaits to cancel, in test {number} of {len(tests)}")
        result, targets = runner.run(test, _Surveying(is_repeated)), []
        if result.untried is not None:
            runner.skip(test, result.untried)
            continue
        for target in result.notes:
            if target.place not in covered and _is_wanted(runner.replay, target.place):
                covered |= target.covers
                targets.append(target)
        if targets:
            agenda.append((test, targets))
    return agenda


def _is_wanted(replay: str | None, place: Await) -> bool:
    return not replay or replay.rsplit(":", 2)[0] == _name_of(place)


def _name_of(place: Await) -> str:
    """Without the file's folder, which may differ from machine to machine."""
    file = os.path.basename(place.file)
    return f"{file}:{place.line}:{place.column}{':exit' if place.is_exit else ''}{':again' if place.is_again else ''}"


def _rehearse(runner: TrialRunner, test: PassedTest, spec: _Rehearsing) -> list[Plan]:
    result = runner.run(test, spec)
    if result.untried is not None:
        runner.skip(test, result.untried)
    plans: list[Plan] = result.notes or []
    return plans


def _try(runner: TrialRunner, test: PassedTest, plan: Plan, is_repeated: bool, never_undone: set[object]) -> None:
    if plan.target.place.is_again and not plan.owes:
        return  # it would only repeat the trial of the loop's first pass
    is_spoiled = False
    if not plan.kept <= never_undone:
        for failed in runner.run(test, _Rehearsing(is_repeated, [plan.target], fails=True)).notes or ():
            never_undone |= plan.kept & failed.kept
            is_spoiled = bool(failed.kept - plan.kept)  # the exception has left something
            plan = plan._replace(duties={**failed.duties, **plan.duties})
    is_worth_waiting = plan.arrives and bool(plan.duties or plan.seconds < _SLOW)
    moments: list[Moment] = ["waiting", "arrived"] if is_worth_waiting else ["waiting"]
    for moment in moments:
        name = f"{_name_of(plan.target.place)}:{'repeated' if is_repeated else 'once'}:{moment}"
        if runner.replay in (None, "", name):
            spec = Cancel(plan, is_repeated, moment, frozenset(runner.reported))
            result, is_spoiled = runner.run(test, spec, fresh=is_spoiled), False
            if result.notes != _NO_RESULT:
                runner.count(test, result)
            runner.report(test, spec, result, name, key_of)


def perform(rerun: Rerun, spec: _Surveying | _Rehearsing | Cancel) -> Result:
    rerun.watch.kinds = KINDS - {"lock"}  # its loans are still recorded, and its own costly checks are off
    if isinstance(spec, Cancel):
        return _cancel(rerun, spec)
    if isinstance(spec, _Surveying):
        with tracing.listening(survey := SurveyProbe(rerun, spec.is_repeated)):
            passed = rerun.run()
        return Result(notes=list(survey.targets.values())) if passed else Result(untried=FAILED, spoiled=True)
    with tracing.listening(rehearsal := Rehearsal(rerun, spec.is_repeated, spec.targets, fails=spec.fails)):
        passed = rerun.run()
    if not (passed or spec.fails):
        return Result(untried=FAILED, spoiled=True)
    plans = rehearsal.plans()
    return Result(untried=_UNREACHED if len(plans) < len(spec.targets) else None, notes=plans)


def _cancel(rerun: Rerun, spec: Cancel) -> Result:
    trial = Trial(rerun, spec)

    def body(call: Callable[[], bool], fixtures: object) -> None:
        call()
        trial.await_verdict()

    with tracing.listening(trial):
        rerun.run(body)
    trial.is_closed = True
    if spec.moment == "arrived" and trial.has_waited and not trial.has_cancelled:
        return Result(notes=_NO_RESULT)
    return trial.result or Result(untried=_UNJUDGED if trial.has_cancelled else _UNREACHED, spoiled=True)
