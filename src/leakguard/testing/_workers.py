"""Counts what a service is running."""

from collections.abc import Collection

from leakguard._judge import waiting
from leakguard._judge.blocks import Block
from leakguard._judge.schedulers import checkpoint, running_loop
from leakguard._judge.suspects import Docket, Suspect
from leakguard._model import DEFAULT_GRACE

_GLANCE = 0.05  # long enough for a worker that exits at once to have done so
_GLANCES = round(DEFAULT_GRACE / _GLANCE)


class Workers:
    def __init__(self, block: Block, callers: Collection[object]) -> None:
        self._block, self._callers = block, callers
        # A forgotten task is often garbage. Once collected it could be neither counted nor cancelled.
        block.owner.held = set()

    async def settled(self, expected: int | None) -> list[tuple[str, str]]:
        """Each worker's kind and function, once short-lived helpers have gone or the number is as expected."""
        counts: list[list[tuple[str, str]]] = []
        self._block.owner.grace = _GLANCE
        try:
            for _ in range(_GLANCES):
                await waiting.wait_only_async(self._block.docket())
                counts.append([(each.kind.name, each.function) for each in self._workers(self._block.docket())])
                if len(counts[-1]) == expected:
                    return counts[-1]
        finally:
            self._block.owner.grace = DEFAULT_GRACE
        return min(counts[_GLANCES // 2 :], key=len)  # a busy service starts and ends helpers all the time

    def _workers(self, trial: Docket) -> list[Suspect]:
        return [each for each in trial.suspects() if each.kind.name != "task" or each.thing not in self._callers]

    async def cancel_tasks(self) -> None:
        """What a failed sequence left has been reported by its error. Threads cannot be ended, but tasks can."""
        held, self._block.owner.held = self._block.owner.held, None
        for task in held or ():
            if not task.done() and task.get_loop() is running_loop():
                task.cancel()
        await checkpoint()
