"""The wait in which suspects may finish on their own.

Loops are turned one iteration at a time, with real sleeps between. That needs no task and no timer,
so tests cannot see it and a frozen clock cannot stall it.
"""

import gc
import sys
import types
from _thread import get_ident
from collections.abc import Generator, Iterable, Iterator, Sequence

from leakguard._judge.quiet import has_ready_callbacks, is_quiet
from leakguard._judge.suspects import Suspect, Trial, acquit, convict, convict_with_heirs
from leakguard._model import DEFAULT_GRACE
from leakguard._observe.lineage import running_loop
from leakguard._observe.loops import Loop, is_idle
from leakguard._observe.originals import Real

PAUSE = 0.001
_HANDOVER = 0.05  # seconds past the grace for a thread that has just started another
_BURST = 20  # turns between two looks, and all that a grace of 0 allows: enough for a cancellation to unwind


def judge(trial: Trial) -> None:
    """Wait out the grace on this thread, and convict the survivors."""
    suspects = trial.suspects()
    if not suspects:
        return
    _hurry(suspect for suspect in suspects if suspect.blame.watch.interrupted)
    watcher, blocked = trial.watcher, running_loop()
    if blocked is not None:  # we are inside it, so neither it nor any other loop can turn here
        convict([each for each in suspects if each.kind.loop_of(each.origin, each.thing) is blocked], trial.when)
        loops = []
    elif trial.loop is None:
        loops = watcher.loops.idle(max(each.origin.serial if each.kind is watcher.threads else 0 for each in suspects))
    else:
        loops = [trial.loop]
    acting = watcher.lineage.acting
    outer = acting.get(get_ident())
    # Otherwise what a suspect's callbacks start would be blamed on the fixture that is closing the loop.
    acting[get_ident()] = suspects[0].origin.tag or ()
    try:
        for _ in _steps(trial, suspects, loops):
            loops[:] = [loop for loop in loops if (turn(loop) if trial.loop else watcher.loops.borrow(loop, turn))]
    except KeyboardInterrupt:
        _hurry(suspects)  # they are judged again as the run ends
        raise
    finally:
        del acting[get_ident()]
        if outer is not None:
            acting[get_ident()] = outer


def _hurry(suspects: Iterable[Suspect]) -> None:
    """Whoever has pressed Ctrl-C is tired of waiting."""
    for suspect in suspects:
        suspect.blame.grace = min(suspect.blame.grace, DEFAULT_GRACE)


async def judge_async(trial: Trial) -> None:
    """The same from inside a running loop, which turns whenever we yield to it."""
    if suspects := trial.suspects():
        loop = running_loop()
        for _ in _steps(trial, suspects, None if loop is None else [loop]):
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
            suspects = trial.suspects()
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
        if _is_handing_over(trial, suspects):
            elapsed = max(elapsed - _HANDOVER, 0)
        convict_with_heirs(trial, [suspect for suspect in suspects if suspect.blame.grace <= elapsed])
        suspects = [suspect for suspect in suspects if suspect.blame.grace > elapsed]
        if suspects and not any(ready):
            Real.sleep(PAUSE)


def _is_handing_over(trial: Trial, suspects: list[Suspect]) -> bool:
    """A timer that renews itself lives beside its successor for a moment, and would count twice."""
    threads = [suspect.origin for suspect in suspects if suspect.kind is trial.watcher.threads]
    parents = {origin.parent for origin in threads if origin.detail.at > Real.clock() - _HANDOVER}
    return any(origin.serial in parents for origin in threads)
