"""Drives a grace, on this thread or from inside a running loop.

Loops are turned one iteration at a time, with real sleeps between. That needs no task and no timer, so tests cannot
see it and a frozen clock cannot stall it.
"""

from collections.abc import Iterable

from leakguard._core.ledger import NEWEST, Owner
from leakguard._judge.grace import Grace
from leakguard._judge.schedulers import Schedulers, checkpoint, running_loop
from leakguard._judge.suspects import Docket, Suspect
from leakguard._model import DEFAULT_GRACE


def judge(docket: Docket) -> None:
    """Wait out the grace on this thread, and convict the survivors."""
    suspects = docket.suspects()
    if suspects or NEWEST.serial > docket.since:
        _wait(docket, suspects)
    _settle(docket)


def wait_only(docket: Docket) -> None:
    """The same wait, with no verdict."""
    _wait(docket._replace(convicts=False), docket.suspects())


def _wait(docket: Docket, suspects: list[Suspect]) -> None:
    session = docket.session
    if (blocked := running_loop()) is not None:  # we are inside it, so neither it nor any other loop can turn here
        docket.convict([each for each in suspects if each.kind.loop_of(each.origin, each.thing) is blocked])
        loops = []
    elif docket.loop is None:
        threads = (each.origin.serial for each in suspects if each.origin.running_since is not None)
        loops = session.loops.idle(max(threads, default=0))
    else:
        loops = [docket.loop]
    schedulers = Schedulers(session, loops, docket.since, docket.is_due, docket.loop)
    acting = (suspects[0].origin.owners or ()) if suspects else schedulers.renewing()
    if not (suspects or acting or (suspects := docket.suspects())):  # another thread may have started one meanwhile
        return
    owners = {*acting, *(suspect.owner for suspect in suspects)}
    _shorten(owner for owner in owners if owner.watch.interrupted)
    grace = Grace(docket, schedulers, schedulers.clock, suspects)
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


async def judge_async(docket: Docket) -> None:
    """The same from inside a running loop, which turns whenever we yield to it."""
    await _wait_async(docket)
    _settle(docket)


async def wait_only_async(docket: Docket) -> None:
    await checkpoint()
    await _wait_async(docket._replace(convicts=False))


async def _wait_async(docket: Docket) -> None:
    schedulers = Schedulers(docket.session, [running_loop()], docket.since, docket.is_due, docket.loop, inside=True)
    if not ((suspects := docket.suspects()) or schedulers.renewing() or (suspects := docket.suspects())):
        return
    grace = Grace(docket, schedulers, schedulers.clock, suspects)
    try:
        await checkpoint()
        while (pause := grace.step()) is not None:
            schedulers.pause(pause)
            await checkpoint()
    finally:
        grace.end()


def _settle(docket: Docket) -> None:
    for kind in docket.session.kinds:
        kind.settle(docket.is_due, docket.loop, docket.when)
