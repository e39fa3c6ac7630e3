"""Drives a grace, on this thread or from inside a running loop.

Loops are turned one iteration at a time, with real sleeps between. That needs no task and no timer, so tests cannot
see it and a frozen clock cannot stall it.
"""

from collections.abc import Iterable

from leakguard._core.ledger import Owner
from leakguard._judge.grace import Grace
from leakguard._judge.schedulers import Schedulers, checkpoint, running_loop
from leakguard._judge.suspects import Suspect, Trial
from leakguard._model import DEFAULT_GRACE


def judge(trial: Trial) -> None:
    """Wait out the grace on this thread, and convict the survivors."""
    suspects = trial.suspects()
    if suspects or trial.session.newest > trial.since:
        _wait(trial, suspects)
    _settle(trial)


def wait_only(trial: Trial) -> None:
    """The same wait, with no verdict."""
    _wait(trial._replace(convicts=False), trial.suspects())


def _wait(trial: Trial, suspects: list[Suspect]) -> None:
    session = trial.session
    if (blocked := running_loop()) is not None:  # we are inside it, so neither it nor any other loop can turn here
        trial.convict([each for each in suspects if each.kind.loop_of(each.origin, each.thing) is blocked])
        loops = []
    elif trial.loop is None:
        threads = (each.origin.serial for each in suspects if each.origin.running_since is not None)
        loops = session.loops.idle(max(threads, default=0))
    else:
        loops = [trial.loop]
    schedulers = Schedulers(session, loops, trial.since, trial.is_due, trial.loop)
    acting = (suspects[0].origin.owners or ()) if suspects else schedulers.renewing()
    if not (suspects or acting or (suspects := trial.suspects())):  # another thread may have started one meanwhile
        return
    owners = {*acting, *(suspect.owner for suspect in suspects)}
    _shorten(owner for owner in owners if owner.watch.interrupted)
    grace = Grace(trial, schedulers, schedulers.clock, suspects)
    try:
        # Otherwise what a suspect's callbacks start would be blamed on the fixture that is closing the loop.
        with session.origins.acting_as(acting):
            schedulers.turn()
            while (pause := grace.step()) is not None:
                schedulers.pause(pause)
                schedulers.turn()
    except KeyboardInterrupt:
        _shorten(owners)  # they are judged again as the run ends
        raise
    finally:
        grace.end()


def _shorten(owners: Iterable[Owner]) -> None:
    """Whoever has pressed Ctrl-C is tired of waiting."""
    for owner in owners:
        owner.grace = min(owner.grace, DEFAULT_GRACE)


async def judge_async(trial: Trial) -> None:
    """The same from inside a running loop, which turns whenever we yield to it."""
    await _wait_async(trial)
    _settle(trial)


async def wait_only_async(trial: Trial) -> None:
    await checkpoint()
    await _wait_async(trial._replace(convicts=False))


async def _wait_async(trial: Trial) -> None:
    schedulers = Schedulers(trial.session, [running_loop()], trial.since, trial.is_due, trial.loop, inside=True)
    if not ((suspects := trial.suspects()) or schedulers.renewing() or (suspects := trial.suspects())):
        return
    grace = Grace(trial, schedulers, schedulers.clock, suspects)
    try:
        await checkpoint()
        while (pause := grace.step()) is not None:
            schedulers.pause(pause)
            await checkpoint()
    finally:
        grace.end()


def _settle(trial: Trial) -> None:
    for kind in trial.session.answering("settle"):
        kind.settle(trial.is_due, trial.loop, trial.when)
