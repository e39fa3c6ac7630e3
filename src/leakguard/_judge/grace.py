"""The wait in which suspects may finish on their own, as a state machine.

It never sleeps and runs no loop. Its driver calls `step`, pauses for as long as that says, runs one iteration of each
loop, and calls it again. So its races can be tested with fakes.
"""

import enum
from collections.abc import Callable

from leakguard._core.ledger import Owner
from leakguard._judge.schedulers import Schedulers
from leakguard._judge.suspects import RETRIES, Docket, Suspect

PAUSE = 0.001
HANDOVER = 0.05  # seconds past the grace for a thread that is starting a successor
BURST = 20  # iterations between two listings of the suspects: enough for a cancellation to unwind


class Stage(enum.Enum):
    WAITING = "some suspects are alive, and have time left"
    BETWEEN = "none is alive, but a callback may be about to start the next"
    CLOSING = "an owner's time is up, and it may have leaks that are between two generations"
    OVER = "every suspect is acquitted or convicted"


class Grace:
    def __init__(
        self, docket: Docket, schedulers: Schedulers, clock: Callable[[], float], suspects: list[Suspect]
    ) -> None:
        self._docket, self._schedulers, self._clock = docket, schedulers, clock
        self._start = clock()
        self._open: dict[tuple[int, Owner], Suspect] = {}  # the undecided, by serial and owner
        self._iterations = 0  # in this stage, or since the last listing
        self._collected = self._has_waited = False
        self._judged_at: dict[Owner, int] = {}  # the newest serial that its first verdict took in
        self._closing_at = 0.0  # the time by which CLOSING tells who is overdue
        self._being_judged: set[Owner] = set()
        self._keep(suspects)
        self.stage = Stage.WAITING if suspects else Stage.BETWEEN

    def step(self) -> float | None:
        """Call it after each iteration. Returns the seconds to pause before the next, or None at the end."""
        self._iterations += 1
        pause = {Stage.WAITING: self._wait, Stage.BETWEEN: self._between, Stage.CLOSING: self._close}[self.stage]()
        return None if self.stage is Stage.OVER else pause

    def end(self) -> None:
        """Call it however the driver stops."""
        self._enter(Stage.OVER)

    @property
    def _elapsed(self) -> float:
        return self._clock() - self._start

    def _enter(self, stage: Stage) -> float:
        self.stage, self._iterations = stage, 0
        while self._being_judged:
            self._being_judged.pop().is_being_judged = False
        return 0

    def _keep(self, suspects: list[Suspect]) -> None:
        earlier, self._open = self._open, {(each.origin.serial, each.owner): each for each in suspects}
        for key, suspect in earlier.items():
            if key not in self._open and not suspect.is_released:
                self._docket.acquit(suspect)

    def _relist(self) -> list[Suspect]:
        self._keep(suspects := self._docket.suspects())  # listed anew, since suspects start successors
        return suspects

    def _wait(self) -> float:
        busy = self._schedulers.is_busy()
        if busy is not False and self._iterations < BURST:
            return 0
        self._iterations, self._has_waited = 0, True
        left = max(owner.grace for _, owner in self._open) - self._elapsed
        # Asked before the suspects are listed: if all is quiet now, none of them can end after that.
        quiet_for = left if left > 0 and self._schedulers.is_quiet(left, [*self._open.values()]) else None
        known = self._open.keys()
        if not (suspects := self._relist()):
            return self._enter(Stage.BETWEEN)
        return self._decide(suspects, quiet_for if self._open.keys() <= known else None, busy)

    def _between(self) -> float:
        if not (suspects := self._relist()) and (pause := self._while_renewing()) is not None:
            return pause
        if not (suspects := suspects or self._relist()):
            return self._enter(Stage.OVER)
        self._enter(Stage.WAITING)
        # A chain could be between two generations at the end of every burst, so its time is checked here too.
        return self._decide(suspects, None, True) if self._has_waited else 0

    def _decide(self, suspects: list[Suspect], quiet_for: float | None, busy: bool | None) -> float:
        elapsed, owners = self._elapsed, {each.owner for each in suspects}
        left = max(owner.grace for owner in owners) - elapsed
        quiet = quiet_for is not None and quiet_for >= left
        if not self._docket.convicts:
            return self._enter(Stage.OVER) if quiet or left <= 0 else 0 if busy else PAUSE
        if (
            not self._collected
            and (quiet or elapsed >= min(left, HANDOVER))
            and any(each.loop is None for each in suspects)
        ):
            self._schedulers.collect_garbage()  # it is slow, so it comes late, and its time does not count
            self._collected, self._start = True, self._clock() - elapsed
            return 0
        if quiet:
            self._convict(suspects)
            return self._enter(Stage.OVER)
        self._closing_at = self._allow_for_handover(suspects, elapsed)
        if overdue := {owner.lead for owner in owners if owner.grace <= self._closing_at}:
            self._enter(Stage.CLOSING)
            for lead in overdue:
                lead.is_being_judged = True
            self._being_judged = overdue
            return self._close(suspects)
        return 0 if busy else PAUSE

    def _close(self, suspects: list[Suspect] | None = None) -> float:
        self._convict_overdue(self._relist() if suspects is None else suspects)
        if (pause := self._while_renewing()) is not None:
            return pause
        self._convict_overdue(self._relist())  # another thread's callback may have ended just now
        self._open = {key: suspect for key, suspect in self._open.items() if self._is_undecided(suspect)}
        self._enter(Stage.WAITING if self._open else Stage.OVER)
        return 0 if self._schedulers.is_busy() else PAUSE

    def _while_renewing(self) -> float | None:
        """The pause, if a callback may be about to start something: here for one burst, elsewhere for the grace."""
        # Other threads are asked first, since their move may be to give one of our loops a callback.
        graces = [owner.grace for owner in self._schedulers.renewing_elsewhere()]
        if self._iterations <= BURST and self._schedulers.renewing_here():
            return 0
        if graces and self._elapsed <= max(graces) + HANDOVER:
            self._iterations -= 1  # waiting for them does not use up the burst
            return PAUSE
        return None

    def _is_undecided(self, suspect: Suspect) -> bool:
        # It escaped: it ended just now and may have a successor, or it is a job that a worker has yet to pick up.
        escaped = not suspect.owner.lead.reported
        return not suspect.is_released and suspect.owner.grace + HANDOVER * escaped > self._closing_at

    def _allow_for_handover(self, suspects: list[Suspect], elapsed: float) -> float:
        """A thread that has only just started its successor gets a moment to end, or the two would count twice."""
        running = {(each.origin.serial, each.owner): each for each in suspects if each.origin.running_since is not None}
        young = [each for each in running.values() if (each.origin.running_since or 0) > self._clock() - HANDOVER]
        pairs = [(parent, heir) for heir in young if (parent := running.get((heir.origin.parent, heir.owner)))]
        elapsed = max(elapsed - HANDOVER, 0) if pairs else elapsed
        for parent, heir in pairs:
            if heir.owner.grace <= elapsed and parent.function == heir.function:
                parent.release()
        return elapsed

    def _convict_overdue(self, suspects: list[Suspect]) -> None:
        overdue = [each for each in suspects if each.owner.grace <= self._closing_at]
        owners = {each.owner for each in overdue}
        for owner in owners & self._judged_at.keys():
            # What began after its owner's verdict, and runs a function that is reported, is the same leak again.
            reported, judged_at = self._docket.reported(owner), self._judged_at[owner]
            for each in overdue:
                if each.owner is owner and each.origin.serial > judged_at and each.function in reported:
                    each.release()
        if first := owners - self._judged_at.keys():
            self._judged_at |= dict.fromkeys(first, max(each.origin.serial for each in overdue))
        self._convict(overdue)

    def _convict(self, suspects: list[Suspect]) -> None:
        """Threads run on while they are described. Whether one then ends or not, it and its successor are one leak."""
        for _ in range(RETRIES):
            if not suspects:
                return
            self._docket.convict(suspects)
            if not (newcomers := self._docket.suspects(max(each.origin.serial for each in suspects))):
                return
            reported = {(each.origin.serial, each.owner) for each in suspects if each.is_released}
            escaped = {each.owner for each in suspects if not each.is_released}
            suspects = []
            for each in sorted(newcomers, key=lambda each: each.origin.serial):
                if (each.origin.parent, each.owner) in reported:
                    reported.add((each.origin.serial, each.owner))
                    each.release()
                elif each.owner in escaped:
                    suspects.append(each)
