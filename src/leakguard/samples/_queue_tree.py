"""The tree of queues, each named by its dotted path from ``root``."""

import dataclasses
from collections.abc import Iterable

from leakguard.samples import _checks


def lineage(path: str) -> list[str]:
    """Return the paths from ``root`` down to ``path``."""
    parts = _checks.text("a queue's path", path).split(".")
    if parts[0] != "root" or not all(parts):
        raise ValueError(f"a queue's path must be dotted and start at root, like 'root.batch', not {path!r}")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


@dataclasses.dataclass
class _Queue:
    status: str = "unmanaged"
    applications: set[str] = dataclasses.field(default_factory=set)


class QueueTree:
    """A queue is *managed* while it is configured, *draining* afterwards, and *unmanaged* if made on demand."""

    def __init__(self) -> None:
        self._queues = {"root": _Queue("managed")}

    def statuses(self) -> dict[str, str]:
        return {path: queue.status for path, queue in sorted(self._queues.items())}

    def configure(self, paths: Iterable[str]) -> None:
        managed = {"root"}.union(*map(lineage, paths))  # a bad path raises before anything has changed
        for path, queue in self._queues.items():
            if queue.status == "managed" and path not in managed:
                queue.status = "draining"
        for path in managed:
            self._queues.setdefault(path, _Queue()).status = "managed"

    def enter(self, path: str, application: str) -> None:
        for step in lineage(path):
            self._queues.setdefault(step, _Queue())
        self._queues[path].applications.add(application)

    def leave(self, path: str, application: str) -> None:
        self._queues[path].applications.remove(application)

    def remove_empty(self) -> list[str]:
        """Remove what is not managed and has neither applications nor children. Return the paths in that order."""
        removed = []
        parents = set()
        # Deepest first, so that one pass also takes a parent whose last child it has just taken.
        for path in sorted(self._queues, key=lambda path: (-path.count("."), path)):
            queue = self._queues[path]
            if queue.status == "managed" or queue.applications or path in parents:
                parents.add(path.rpartition(".")[0])
            else:
                del self._queues[path]
                removed.append(path)
        return removed
