"""What one task or thread is waiting on."""

from typing import Any, NamedTuple


class Primitive(NamedTuple):
    """A sort of thing that can be waited on."""

    words: str  # they follow "waits for"
    wakers: frozenset[str] = frozenset()  # the methods that may end the wait
    is_held: bool = False  # someone takes it and gives it back


LOCK = Primitive("the lock", frozenset({"release"}), is_held=True)
PERMIT = Primitive("a permit", frozenset({"release", "release_on_behalf_of", "total_tokens"}), is_held=True)
EVENT = Primitive("an event", frozenset({"set"}))
CONDITION = Primitive("a condition", frozenset({"notify", "notify_all"}))
BARRIER = Primitive("a barrier", frozenset({"wait", "abort", "reset"}))
_CLOSE = {"shutdown", "close", "aclose"}
ITEM = Primitive("an item from a queue", frozenset({"put", "put_nowait", "send", "send_nowait", *_CLOSE}))
ROOM = Primitive("room in a queue", frozenset({"get", "get_nowait", "receive", "receive_nowait", *_CLOSE}))
DRAINED = Primitive("a queue to be drained", frozenset({"task_done", "shutdown"}))
FUTURE = Primitive("a future", frozenset({"set_result", "set_exception", "cancel"}))
OTHERS = Primitive("other tasks")  # see `CurrentWait.awaited`
SLEEP = Primitive("a timer")
DATA = Primitive("data from a connection")
JOB = Primitive("a job")  # an idle worker of a pool
POLL = Primitive("its event loop")
UNKNOWN = Primitive("")


class CurrentWait(NamedTuple):
    """It holds live objects, so do not keep it."""

    primitive: Primitive
    on: Any = None  # the lock, queue, future or loop
    token: Any = None  # an object that is the same for as long as this one wait lasts
    awaited: tuple[Any, ...] = ()  # the tasks, threads and futures whose end it waits for
    is_blocked: bool = False  # it is known to be parked, and the call that parked it has no timeout
