"""Nodes, pods, and the arithmetic of what fits where. Nothing here waits."""

import collections
import dataclasses
from collections.abc import Collection

from leakguard.samples import _checks
from leakguard.samples._queue_tree import lineage


@dataclasses.dataclass(frozen=True, slots=True)
class Pod:
    """Work that takes ``size`` units of one node. One that names its ``node`` is already running there."""

    name: str
    size: int = 1
    queue: str = "root.default"
    user: str | None = None
    node: str | None = None

    def __post_init__(self) -> None:
        _checks.text("name", self.name)
        _checks.whole("size", self.size)
        lineage(self.queue)
        if self.user is not None:
            _checks.text("user", self.user)
        if self.node is not None:
            _checks.text("node", self.node)


@dataclasses.dataclass(frozen=True, slots=True)
class QueueConfig:
    """The most units that a queue's own pods may take, and the groups that may submit to it (by default, anyone)."""

    limit: int | None = None
    groups: Collection[str] = ()

    def __post_init__(self) -> None:
        if self.limit is not None:
            _checks.whole("limit", self.limit, minimum=0)
        if isinstance(self.groups, str):
            raise TypeError(f"groups must be a collection of names, such as [{self.groups!r}], not one string")
        object.__setattr__(self, "groups", frozenset(self.groups))


class Cluster:
    """Usage is booked under a node's name, known or not, so a pod and its node may arrive in either order."""

    def __init__(self) -> None:
        self.capacity: dict[str, int] = {}
        self.pods: dict[str, Pod] = {}
        self.assigned: dict[str, str] = {}  # pod -> node
        self._node_usage: collections.Counter[str] = collections.Counter()
        self._queue_usage: collections.Counter[str] = collections.Counter()

    def free(self, node: str) -> int:
        return self.capacity[node] - self._node_usage[node]

    def pods_on(self, node: str) -> list[Pod]:
        return [self.pods[name] for name, place in self.assigned.items() if place == node]

    def pending(self) -> list[Pod]:
        return [pod for name, pod in self.pods.items() if name not in self.assigned]

    def choose_node(self, pod: Pod, limit: int | None) -> str | None:
        """Return the node with the most room, if the pod fits there and within its queue's ``limit``."""
        if limit is not None and self._queue_usage[pod.queue] + pod.size > limit:
            return None
        node = max(sorted(self.capacity), key=self.free, default=None)
        return node if node is not None and self.free(node) >= pod.size else None

    def assign(self, pod: Pod, node: str) -> None:
        self.assigned[pod.name] = node
        self._node_usage[node] += pod.size
        self._queue_usage[pod.queue] += pod.size

    def unassign(self, pod: Pod) -> None:
        if (node := self.assigned.pop(pod.name, None)) is not None:
            # Subtracting a Counter drops the names that reach zero.
            self._node_usage -= collections.Counter({node: pod.size})
            self._queue_usage -= collections.Counter({pod.queue: pod.size})
