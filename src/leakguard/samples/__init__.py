"""Working services built on :class:`leakguard.service.Service`, modelled on a cluster scheduler's core.

``start`` and ``stop`` are safe from any thread. Every other method belongs on the loop that started the service.
"""

from leakguard.samples._cluster import Pod, QueueConfig
from leakguard.samples._event import Event
from leakguard.samples._event_system import EventSystem
from leakguard.samples._partition_manager import PartitionManager
from leakguard.samples._publisher import EventPublisher
from leakguard.samples._scheduler import Scheduler
from leakguard.samples._subscription import Subscription
from leakguard.samples._user_group_cache import UserGroupCache

__all__ = [
    "Event",
    "EventPublisher",
    "EventSystem",
    "PartitionManager",
    "Pod",
    "QueueConfig",
    "Scheduler",
    "Subscription",
    "UserGroupCache",
]
