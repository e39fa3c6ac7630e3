"""Drives a grace, on this thread or from inside a running loop.

Loops are run one iteration at a time, with real sleeps between. That needs no task and no timer, so tests cannot see
it and a frozen clock cannot stall it.
"""

from collections.abc import Iterable
from typing import Any

from leakguard._core.kind import Details
from leakguard._core.ledger import NEWEST, Owner
from leakguard._cpython import greenlets, trio, unwinding
from leakguard._cpython.real import Real, running_loop
from leakguard._cpython.tasks import is_task, waiter_of
from leakguard._judge.grace import Grace
from leakguard._judge.schedulers import Schedulers, checkpoint
from leakguard._judge.sleepers import Sleepers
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
    session, loops = docket.session, _loops_to_run(docket, suspects)
    sleepers = Sleepers(session)
    schedulers = Schedulers(docket, loops, sleepers)
    acting = (suspects[0].origin.owners or ()) if suspects else schedulers.renewing()
    if not (suspects or acting or (suspects := docket.suspects())):  # another thread may have started one meanwhile
        return
    owners = {*acting, *(suspect.owner for suspect in suspects)}
    _shorten(owner for owner in owners if owner.watch.interrupted)
    if not all(owner.wakes_sleepers for owner in owners):
        sleepers.keep_asleep(loop for loop in loops if not _stays_in_use(docket, loop))
        docket = docket._replace(as_found=_beside_a_busy_poller(suspects))
    grace = Grace(docket, schedulers, Real.clock, suspects)
    try:
        # Otherwise what a suspect's callbacks start would be blamed on the fixture that is closing the loop.
        with session.origins.acting_as(acting):
            schedulers.run_once()
            while (pause := grace.step()) is not None:
                greenlets.pause(pause)
                schedulers.run_once()
    except KeyboardInterrupt:
        _shorten(owners)  # they are judged again as the run ends
        raise
    finally:
        grace.end()
        sleepers.end(docket.loop)


def _loops_to_run(docket: Docket, suspects: list[Suspect]) -> list[Any]:
    """It also decides the suspects of a loop that cannot be run."""
    loops = docket.session.loops
    for each in suspects:
        if is_task(each.thing) and each.thing.cancelling() and loops.never_ran(each.loop):
            each.release()  # it was stopped before it began
    if (blocked := running_loop()) is not None:  # we are inside it, so no loop can run on this thread
        docket.convict([each for each in suspects if each.loop is blocked])
    elif docket.loop is None:
        return loops.idle()
    elif not loops.never_ran(docket.loop):
        return [docket.loop]
    else:
        docket.convict(suspects)
    return []


def _beside_a_busy_poller(suspects: list[Suspect]) -> dict[int, Details | None]:
    """A poller on `sleep(0)` always has a step ready, so it runs, and may die of a fixture that is gone.

    That makes neither it nor the tasks that await it clean, so they are described now.
    """
    tasks = [each for each in suspects if is_task(each.thing) and not each.thing.cancelling()]
    if not any(waiter_of(each.thing) is None and unwinding.is_repeating(each.thing) for each in tasks):
        return {}
    return {each.origin.serial: each.kind.describe(each.origin, each.thing) for each in tasks}


def _stays_in_use(docket: Docket, loop: Any) -> bool:
    """Whether it would run anyway: it is not closing, the run goes on, and a wider scope made it."""
    if docket.loop is not None or docket.is_last:
        return False
    maker = docket.session.loops.maker_of(loop)
    return maker is None or not docket.is_due(maker)


def _shorten(owners: Iterable[Owner]) -> None:
    """After Ctrl-C, cap each grace at the default."""
    for owner in owners:
        owner.grace = min(owner.grace, DEFAULT_GRACE)


async def judge_async(docket: Docket) -> None:
    """The same from inside a running loop, which runs an iteration whenever we yield to it."""
    await _wait_async(docket)
    _settle(docket)


async def wait_only_async(docket: Docket) -> None:
    await checkpoint()
    await _wait_async(docket._replace(convicts=False))


async def _wait_async(docket: Docket) -> None:
    schedulers = Schedulers(docket, [running_loop()], Sleepers(docket.session))
    if not ((suspects := docket.suspects()) or schedulers.renewing() or (suspects := docket.suspects())):
        return
    # Of the loops that are judged from inside, only trio's is about to close.
    is_waking = docket.loop is None or any(suspect.owner.wakes_sleepers for suspect in suspects)
    deadlines = trio.SuspendedDeadlines(None if is_waking else docket.loop)
    grace = Grace(docket, schedulers, Real.clock, suspects)
    try:
        pause: float | None = 0
        while pause is not None:
            greenlets.pause(pause)
            deadlines.update()
            await checkpoint()
            pause = grace.step()
    finally:
        grace.end()
        deadlines.end()


def _settle(docket: Docket) -> None:
    for kind in docket.session.kinds:
        kind.settle(docket.is_due, docket.loop, docket.when)
