"""The worker threads behind `anyio.to_thread` on asyncio.

Up to anyio 4.16 each loop had its own, and later releases share one pool. Both name a job's variables alike.
"""

from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.places import module_of, variables

BACKEND = "anyio._backends._asyncio"
WORKER = f"{BACKEND}.WorkerThread.run"
TO_THREAD = "AsyncIOBackend.run_sync_in_worker_thread"


def is_worker_frame(frame: FrameType) -> bool:
    return frame.f_code.co_qualname.startswith("WorkerThread.") and module_of(frame) == BACKEND


def is_busy(worker: object) -> bool:
    orders = names.stored(names.stored(worker, "queue"), "unfinished_tasks") or 0
    return orders > bool(names.stored(worker, "stopping"))  # the order to stop is in the queue too


def job_in(frames: Iterable[FrameType]) -> Mapping[str, Any]:
    """The `func`, `context` and `future` of the job that a worker is running. Empty if it has none."""
    scopes = (dict(variables(frame)) for frame in frames if is_worker_frame(frame))
    return next((scope for scope in scopes if "func" in scope), {})


def job_awaited_in(frames: Iterable[FrameType]) -> Any:
    """The future of the job that a task has handed to a worker, if any."""
    calls = (frame for frame in frames if frame.f_code.co_qualname == TO_THREAD)
    return next((variables(frame).get("future") for frame in calls), None)
