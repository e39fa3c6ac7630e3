"""The kinds that are off by default."""

from collections.abc import Callable

from leakguard._observe.kinds.base import Kind
from leakguard._observe.kinds.native_threads import NativeThreads
from leakguard._observe.kinds.sockets import Sockets
from leakguard._observe.kinds.timers import Timers
from leakguard._observe.lineage import Lineage
from leakguard._observe.loops import Loops
from leakguard._observe.patches import Patches

OPTIONAL: dict[str, Callable[[Patches, Lineage, Loops], Kind]] = {
    "timer": Timers,
    "socket": Sockets,
    "native-thread": NativeThreads,
}
