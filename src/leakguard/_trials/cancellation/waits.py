"""A task's wait: who is waiting with it, and whether a real timeout could cancel it there."""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from leakguard._cpython import stacks
from leakguard._cpython.places import USER, role_of
from leakguard._trials.cancellation import hooks
from leakguard._trials.cancellation.awaits import Await
from leakguard._trials.cancellation.tracing import ASYNC


class Wait(NamedTuple):
    tasks: list[Any]  # the task, the one that awaits it, and so on. The last is the one to cancel.
    frames: list[FrameType]  # of product code in all of them, innermost first
    own: list[FrameType]  # those of the first task
    is_shielded: bool
    is_cleanup: bool


def awaiting_frames(frame: FrameType | None) -> list[FrameType]:
    """A running coroutine's frame and those that await it, innermost first."""
    frames = []
    while frame is not None and frame.f_code.co_name != "_run_once":
        if frame.f_code.co_flags & ASYNC:
            frames.append(frame)
        elif frame.f_code.co_name not in ("__await__", "send", "throw"):
            break
        frame = frame.f_back
    return frames


def frames_of(task: Any) -> list[FrameType]:
    """Innermost first."""
    return stacks.of_coroutine(task.get_coro())[::-1]


def wait_of(task: Any, seen: list[FrameType], is_product: Callable[[str], bool]) -> Wait:
    """`seen` are frames from when it was running. They stand in if an awaitable of a library's hides them."""
    chains = [frames if seen[0] in (frames := frames_of(task)) else seen]
    tasks, in_group = [task], [False]
    while (awaiter := hooks.awaiter_of(tasks[-1])) is not None or (host := hooks.group_host_of(tasks[-1])) is not None:
        if (parent := awaiter or host) in tasks or parent.done():
            break
        tasks.append(parent)
        chains.append(frames_of(parent))
        in_group.append(awaiter is None)
    products = [[frame for frame in chain if is_product(frame.f_code.co_filename)] for chain in chains]
    is_shielded = any(hooks.is_shielded(each) or hooks.is_in_shielded_scope(each) for each in tasks)
    # A group with no product code above it belongs to a fixture or a test client, and no timeout would end that.
    count = next((index for index in range(len(tasks)) if in_group[index] and not any(products[index:])), len(tasks))
    return Wait(
        tasks[:count],
        [frame for frames in products[:count] for frame in frames],
        products[0],
        is_shielded,
        any(is_cleaning_up(chain, is_product) for chain in chains[:count]),
    )


def is_cleaning_up(frames: list[FrameType], is_product: Callable[[str], bool]) -> bool:
    """At the end of a task group's block the children are still at work, so that is no cleanup."""
    is_joining = False
    for frame in frames:
        if role_of(frame) == USER or is_product(frame.f_code.co_filename):
            if (Await.of(frame)._replace(is_exit=False) if is_joining else Await.of(frame)).is_cleanup:
                return True
            is_joining = False
        elif frame.f_code.co_qualname == "TaskGroup.__aexit__":
            is_joining = True
    return False
