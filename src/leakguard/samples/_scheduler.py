"""Owns the other four services, and places pods on nodes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

from leakguard.samples import _callbacks, _checks
from leakguard.samples._cluster import Cluster, Pod, QueueConfig
from leakguard.samples._event import Event
from leakguard.samples._event_system import EventSystem
from leakguard.samples._partition_manager import PartitionManager
from leakguard.samples._publisher import EventPublisher
from leakguard.samples._user_group_cache import UserGroupCache
from leakguard.service import Service, State

_log = logging.getLogger("leakguard.samples")


class Scheduler(Service):
    """Runs an allocation cycle every ``interval`` seconds or, if that is None, when :meth:`schedule` is called.

    ``await bind(pod, node)``, if given, carries out each allocation. The services that it is given become its
    children, and it makes the others. Nodes and pods survive a restart.
    """

    def __init__(
        self,
        *,
        queues: Mapping[str, QueueConfig] | None = None,
        interval: float | None = 0.1,
        bind: Callable[[Pod, str], Awaitable[object]] | None = None,
        bind_timeout: float = 10.0,
        events: EventSystem | None = None,
        publisher: EventPublisher | None = None,
        partitions: PartitionManager | None = None,
        users: UserGroupCache | None = None,
    ) -> None:
        if publisher is None:
            publisher = EventPublisher(EventSystem() if events is None else events, _log_events)
        self.publisher = _checks.instance("publisher", publisher, EventPublisher)
        self.events = publisher.events
        if events is not None and events is not self.events:
            raise ValueError("publisher must publish the event system that is given as events")
        partitions = PartitionManager(events=self.events) if partitions is None else partitions
        self.partitions = _checks.instance("partitions", partitions, PartitionManager)
        self.users = _checks.instance("users", UserGroupCache() if users is None else users, UserGroupCache)
        self._interval = None if interval is None else _checks.seconds("interval", interval)
        self._bind = None if bind is None else _checks.function("bind", bind)
        self._bind_timeout = _checks.seconds("bind_timeout", bind_timeout)
        self._cluster = Cluster()
        self._cycle_lock = asyncio.Lock()
        self._configure({"root.default": QueueConfig()} if queues is None else queues)

    async def on_start(self) -> None:
        self._cycle_lock = asyncio.Lock()  # a lock belongs to one loop
        for child in (self.events, self.publisher, self.partitions, self.users):
            await self.start_child(child)
        if self._interval is not None:
            self.spawn(self._run_cycles(self._interval), name="allocation cycle")

    def _error_for_failed_child(self, child: Service, error: BaseException) -> BaseException:
        named = RuntimeError(f"the scheduler's {type(child).__name__} failed")
        named.__cause__ = error
        return named

    @property
    def nodes(self) -> dict[str, int]:
        """Each node's name and its free units."""
        return {node: self._cluster.free(node) for node in self._cluster.capacity}

    @property
    def placements(self) -> dict[str, str | None]:
        """Each pod's name and its node, or None while it waits for one."""
        cluster = self._cluster
        return {pod: node if (node := cluster.assigned.get(pod)) in cluster.capacity else None for pod in cluster.pods}

    def add_node(self, name: str, capacity: int) -> None:
        """Add a node, with any pods that were announced as running on it."""
        _checks.running(self)
        if _checks.text("name", name) in self._cluster.capacity:
            raise ValueError(f"there is already a node named {name!r}")
        self._cluster.capacity[name] = _checks.whole("capacity", capacity)
        self._emit("node.added", name, capacity=capacity)
        for pod in self._cluster.pods_on(name):
            self._emit("pod.recovered", pod.name, node=name)

    def remove_node(self, name: str) -> None:
        """Remove a node. Its pods wait to be allocated again."""
        _checks.running(self)
        if self._cluster.capacity.pop(name, None) is None:
            raise LookupError(f"no node is named {name!r}")
        self._emit("node.removed", name)
        for pod in self._cluster.pods_on(name):
            self._cluster.unassign(pod)
            self._emit("pod.displaced", pod.name, node=name)

    async def add_pod(self, pod: Pod) -> None:
        """Admit a pod to its queue, under the configuration that is in force when the call is made."""
        _checks.instance("pod", pod, Pod)
        _checks.running(self)
        # Read once: reconfigure() may replace it during the lookup, and a second read might not have the queue.
        queues = self._queues
        if pod.queue not in queues:
            raise LookupError(f"pod {pod.name!r} asks for the queue {pod.queue}, which is not among {sorted(queues)}")
        if allowed := queues[pod.queue].groups:
            groups = () if pod.user is None else await self.users.groups(pod.user)
            if not any(group in allowed for group in groups):
                raise PermissionError(f"{pod.queue} is for the groups {sorted(allowed)}, and {pod.user!r} is in none")
            _checks.running(self)
        if pod.name in self._cluster.pods:
            raise ValueError(f"there is already a pod named {pod.name!r}")
        self.partitions.add_application(pod.name, pod.queue)
        self._cluster.pods[pod.name] = pod
        self._emit("pod.added", pod.name, queue=pod.queue, size=pod.size)
        if pod.node is not None:
            # Booked even if the node is still unknown: otherwise a cycle could give the same room away.
            self._cluster.assign(pod, pod.node)
            if pod.node in self._cluster.capacity:
                self._emit("pod.recovered", pod.name, node=pod.node)

    def remove_pod(self, name: str) -> None:
        """Remove a pod, free its room and complete its application."""
        _checks.running(self)
        if name not in self._cluster.pods:
            raise LookupError(f"no pod is named {name!r}")
        self._cluster.unassign(self._cluster.pods.pop(name))
        self.partitions.complete_application(name)
        self._emit("pod.removed", name)

    async def reconfigure(self, queues: Mapping[str, QueueConfig]) -> None:
        """Replace the queues, after the cycle that is under way. A dropped queue keeps its pods, with no limit."""
        _checks.running(self)
        async with self._cycle_lock:
            self._configure(queues)
            self._emit("scheduler.reconfigured", "root", queues=sorted(queues))

    def _configure(self, queues: Mapping[str, QueueConfig]) -> None:
        for path, config in _checks.instance("queues", queues, Mapping).items():
            _checks.instance(f"queues[{path!r}]", config, QueueConfig)
        self.partitions.configure(queues)
        self._queues = dict(queues)  # replaced, never changed, so that a reference to it is a snapshot

    async def schedule(self) -> dict[str, str]:
        """Run one allocation cycle, oldest pod first, and return the node of each pod that it placed."""
        _checks.running(self)
        return await self._cycle()

    async def _run_cycles(self, interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            await self._cycle()

    async def _cycle(self) -> dict[str, str]:
        placed = {}
        lock = self._cycle_lock
        async with lock:
            for pod in self._cluster.pending():
                # A stop does not cancel a caller of schedule(), so its cycle has to notice.
                if self.state is not State.RUNNING or self._cycle_lock is not lock:
                    break
                if self._cluster.pods.get(pod.name) is not pod or pod.name in self._cluster.assigned:
                    continue  # removed or replaced while an earlier pod was being bound
                node = self._cluster.choose_node(pod, self._queues.get(pod.queue, QueueConfig()).limit)
                if node is not None and await self._allocate(pod, node):
                    placed[pod.name] = node
        return placed

    async def _allocate(self, pod: Pod, node: str) -> bool:
        self._cluster.assign(pod, node)  # before the wait, so that the room is held meanwhile
        try:
            if self._bind is not None:
                await _callbacks.call(self._bind, pod, node, timeout=self._bind_timeout)
        except BaseException as error:
            if self._still_assigned(pod, node):
                self._cluster.unassign(pod)
            if not isinstance(error, Exception):
                raise
            self._emit("pod.bind_failed", pod.name, repr(error), node=node)
            return False
        if not self._still_assigned(pod, node):
            return False
        self._emit("pod.allocated", pod.name, node=node)
        return True

    def _still_assigned(self, pod: Pod, node: str) -> bool:
        return self._cluster.pods.get(pod.name) is pod and self._cluster.assigned.get(pod.name) == node

    def _emit(self, kind: str, subject: str, message: str = "", **details: object) -> None:
        self.events.add(Event(kind, subject, message, details))


async def _log_events(events: list[Event]) -> None:
    for event in events:
        _log.debug("%s", event)
