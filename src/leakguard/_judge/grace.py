"""The wait in which suspects may finish on their own.

Loops are turned one iteration at a time, with real sleeps between. That needs no task and no timer,
so tests cannot see it and a frozen clock cannot stall it.
"""

import gc
import sys
import types
from _thread import get_ident
from collections.abc import Generator, Iterable, Iterator, Sequence

from leakguard._judge import renewal
from leakguard._judge.quiet import has_ready_callbacks, is_quiet
from leakguard._judge.suspects import Suspect, Trial, acquit, convict, convict_with_heirs, release, without_repeats
from leakguard._model import DEFAULT_GRACE
from leakguard._observe.ledger import NEWEST, Blame
from leakguard._observe.lineage import running_loop
from leakguard._observe.loops import Loop, is_idle
from leakguard._observe.originals import Real

PAUSE = 0.001
_HANDOVER = 0.05  # seconds past the grace for a thread that is starting a successor
_BURST = 20  # turns between two looks: enough for a cancellation to unwind


def judge(trial: Trial) -> None:
    """Wait out the grace on this thread, and convict the survivors."""
    suspects = trial.suspects()
    if not suspects and NEWEST[0] <= trial.since:
        return
    watcher, blocked = trial.watcher, running_loop()
    if blocked is not None:  # we are inside it, so neither it nor any other loop can turn here
        convict([each for each in suspects if each.kind.loop_of(each.origin, each.thing) is blocked], trial.when)
        loops = []
    elif trial.loop is None:
        threads = [each.origin.serial for each in suspects if each.kind is watcher.threads]
        loops = watcher.loops.idle(max(threads, default=0))
    else:
        loops = [trial.loop]
    tag = (suspects[0].origin.tag or ()) if suspects else renewal.elsewhere(trial) or renewal.here(trial, loops)
    if not (suspects or tag or trial.suspects()):  # another thread may have started the next one meanwhile
        return
    blames = {*tag, *(suspect.blame for suspect in suspects)}
    _hurry(blame for blame in blames if blame.watch.interrupted)
    acting = watcher.lineage.acting
    outer = acting.get(get_ident())
    # Otherwise what a suspect's callbacks start would be blamed on the fixture that is closing the loop.
    acting[get_ident()] = tag
    try:
        for _ in _steps(trial, suspects, loops):
            loops[:] = [loop for loop in loops if (turn(loop) if trial.loop else watcher.loops.borrow(loop, turn))]
    except KeyboardInterrupt:
        _hurry(blames)  # they are judged again as the run ends
        raise
    finally:
        del acting[get_ident()]
        if outer is not None:
            acting[get_ident()] = outer


def _hurry(blames: Iterable[Blame]) -> None:
    """Whoever has pressed Ctrl-C is tired of waiting."""
    for blame in blames:
        blame.grace = min(blame.grace, DEFAULT_GRACE)


async def judge_async(trial: Trial) -> None:
    """The same from inside a running loop, which turns whenever we yield to it."""
    loop = running_loop()
    for _ in _steps(trial, trial.suspects(), None if loop is None else [loop]):
        await checkpoint()


@types.coroutine
def _bare_yield() -> Generator[None, None, None]:
    yield


async def checkpoint() -> None:
    """Let the loop turn once. Not `asyncio.sleep(0)`, which tests mock."""
    if running_loop() is None and "trio" in sys.modules:
        await sys.modules["trio"].lowlevel.checkpoint()
    else:
        await _bare_yield()


def turn(loop: Loop) -> bool:
    """Run one iteration of an idle loop. False if it cannot be run."""
    if not is_idle(loop):
        return False
    try:
        loop.stop()
        loop.run_forever()
    except SystemExit:
        pass  # a suspect ended by raising it, which is noted like any other exception
    except Exception:  # a loop that is only partly real, as tests of loops make
        return False
    return True


def _steps(trial: Trial, suspects: list[Suspect], loops: Sequence[Loop] | None) -> Iterator[None]:
    """The grace itself. It yields whenever the loops should turn; `loops` is None under trio, which is opaque."""
    start, collected = Real.clock(), False
    futures: dict[int, object] = {}  # by the suspect's serial
    judged_at: dict[Blame, int] = {}  # the newest serial that its first verdict took in
    suspects = suspects or (yield from _successors(trial, loops, 0))
    while suspects:
        for kind, origin, thing, _ in suspects:
            if origin.serial not in futures:
                futures[origin.serial] = kind.future_of(thing)
        ready: list[bool | None] = []
        for _turn in range(_BURST):
            yield
            ready = [None] if loops is None else [has_ready_callbacks(loop) for loop in loops]
            if all(each is False for each in ready):
                break
        elapsed = Real.clock() - start
        left = max(suspect.blame.grace for suspect in suspects) - elapsed
        # Looked at before the suspects are: if all is quiet now, none of them can end after being listed.
        quiet = loops is not None and left > 0 and is_quiet(trial.watcher, loops, left)

        earlier, suspects = suspects, trial.suspects()  # listed anew, since suspects start successors
        if not suspects:
            yield  # one may be about to, from a callback or from a thread that has just ended
            suspects = trial.suspects() or (yield from _successors(trial, loops, elapsed))
        still = {id(suspect.origin) for suspect in suspects}
        for suspect in earlier:
            if id(suspect.origin) not in still:
                acquit(suspect, futures.get(suspect.origin.serial))

        if not collected and (quiet or elapsed >= left) and any(suspect.kind.name != "task" for suspect in suspects):
            gc.collect()  # a dropped pool dismisses its workers, and so may any `__del__`; it is slow, so it comes late
            collected, start = True, Real.clock() - elapsed
            continue
        if quiet and all(suspect.kind.foreseeable and suspect.blame.grace <= elapsed + left for suspect in suspects):
            convict_with_heirs(trial, suspects)
            return
        if handing_over := _handing_over(trial, suspects):
            elapsed = max(elapsed - _HANDOVER, 0)
            for parent, heir in handing_over:
                if heir.blame.grace <= elapsed and parent.origin.detail.function == heir.origin.detail.function:
                    release(parent.origin, parent.blame.watch)
        suspects = yield from _convict_overdue(trial, suspects, loops, elapsed, judged_at)
        if suspects and not any(ready):
            Real.sleep(PAUSE)


def _while_renewing(trial: Trial, loops: Sequence[Loop] | None, elapsed: float) -> Iterator[None]:
    """Yield while a callback may be about to start something: for one burst, or on other threads for the grace."""
    start = Real.clock() - elapsed
    turns = 0
    while True:
        # Other threads are looked at first, since their move may be to give one of our loops a callback.
        graces = [blame.grace for blame in renewal.elsewhere(trial) if trial.is_due(blame)]
        if turns < _BURST and renewal.here(trial, loops or ()):
            turns += 1
        elif graces and Real.clock() - start <= max(graces) + _HANDOVER:
            Real.sleep(PAUSE)
        else:
            return
        yield


def _successors(trial: Trial, loops: Sequence[Loop] | None, elapsed: float) -> Generator[None, None, list[Suspect]]:
    """Nothing is alive. Return what callbacks go on to start."""
    for _ in _while_renewing(trial, loops, elapsed):
        yield
        if suspects := trial.suspects():
            return suspects
    return trial.suspects()


def _convict_overdue(
    trial: Trial, suspects: list[Suspect], loops: Sequence[Loop] | None, elapsed: float, judged_at: dict[Blame, int]
) -> Generator[None, None, list[Suspect]]:
    """Convict those whose grace is over, also any that are between two generations just now. Return the others."""
    leads = {suspect.blame.lead for suspect in suspects if suspect.blame.grace <= elapsed}
    waiting: dict[tuple[int, Blame], Suspect] = {}

    def is_undecided(suspect: Suspect) -> bool:
        blame = suspect.blame
        # It escaped: it ended just now and may have a successor, or it is a job that a worker has yet to pick up.
        escaped = not blame.lead.reported and blame in (suspect.origin.tag or ())
        return blame.grace + (_HANDOVER if escaped else 0) > elapsed

    def sort_out(suspects: list[Suspect]) -> None:
        overdue = [suspect for suspect in suspects if suspect.blame.grace <= elapsed]
        convict_with_heirs(trial, without_repeats(overdue, judged_at))
        if first := {suspect.blame for suspect in overdue} - judged_at.keys():
            judged_at.update(dict.fromkeys(first, max(suspect.origin.serial for suspect in overdue)))
        waiting.update(((each.origin.serial, each.blame), each) for each in suspects if is_undecided(each))

    if not leads:
        return suspects
    for lead in leads:
        lead.on_trial = True
    try:
        sort_out(suspects)
        for _ in _while_renewing(trial, loops, elapsed):
            yield
            sort_out(trial.suspects())
        if trial.loop is None and trial.watcher.loops.running_elsewhere():  # a callback there may just have ended
            sort_out(trial.suspects())
    finally:
        for lead in leads:
            lead.on_trial = False
    return list(waiting.values())


def _handing_over(trial: Trial, suspects: list[Suspect]) -> list[tuple[Suspect, Suspect]]:
    """Each thread that has only just started another, and that other. A timer that renews itself would count twice."""
    threads = {(each.origin.serial, each.blame): each for each in suspects if each.kind is trial.watcher.threads}
    young = [each for each in threads.values() if each.origin.detail.at > Real.clock() - _HANDOVER]
    return [(parent, heir) for heir in young if (parent := threads.get((heir.origin.parent, heir.blame)))]
