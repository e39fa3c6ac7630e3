"""Counts what a service is running."""

import asyncio
from collections.abc import Collection

from leakguard._judge import grace
from leakguard._judge.blocks import Block
from leakguard._judge.quiet import has_ready_callbacks, is_quiet
from leakguard._model import DEFAULT_GRACE
from leakguard._observe.originals import Real

_GLANCE = 0.05  # long enough for a worker that exits at once to have done so


class Workers:
    def __init__(self, block: Block, callers: Collection[object]) -> None:
        self._block, self._callers = block, callers
        # A forgotten task is often garbage. Once collected it could be neither counted nor cancelled.
        block.blame.held = set()

    async def settled(self, expected: int | None) -> list[tuple[str, str]]:
        """Each worker's kind and function, once short-lived helpers have gone or the number is as expected."""
        loop, start = asyncio.get_running_loop(), Real.clock()
        fewest: list[tuple[str, str]] | None = None
        while True:
            await grace.checkpoint()
            elapsed = Real.clock() - start
            quiet = is_quiet(self._block.watcher, [loop], DEFAULT_GRACE - elapsed)
            now = self._now()
            if quiet or (elapsed > _GLANCE and len(now) == expected):
                return now
            if elapsed > DEFAULT_GRACE / 2:  # a busy service starts and ends helpers all the time
                fewest = now if fewest is None else min(fewest, now, key=len)
                if elapsed > DEFAULT_GRACE:
                    return fewest
            if not has_ready_callbacks(loop):
                Real.sleep(grace.PAUSE)

    def _now(self) -> list[tuple[str, str]]:
        return [
            (kind.name, kind.target(origin, thing).function)
            for kind, origin, thing, _ in self._block.trial().suspects()
            if kind.name != "task" or thing not in self._callers
        ]

    async def cancel_tasks(self) -> None:
        """What a failed sequence left has been reported by its error. Threads cannot be ended, but tasks can."""
        blame = self._block.blame
        reported = {finding.serial for finding in blame.watch.findings}
        origins = self._block.watcher.tasks.table.since(blame.since)
        ours = {origin() for origin in origins if blame in (origin.tag or ()) or origin.serial in reported}
        for task in asyncio.all_tasks():
            if task in ours:
                task.cancel()
        blame.held = None
        await grace.checkpoint()
