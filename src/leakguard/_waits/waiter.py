"""One task or thread, as it was when it was read."""

from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

from leakguard._cpython import names
from leakguard._cpython.places import Place
from leakguard._waits.hooks import tasks
from leakguard._waits.hooks.frames import entered_by_coroutine, entered_by_frame
from leakguard._waits.wait import CurrentWait

T = TypeVar("T")


class Cached(Generic[T]):
    """Like `functools.cached_property`, which on Python 3.11 makes all instances and threads share one lock."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: object) -> T:
        vars(instance)[self._compute.__name__] = value = self._compute(instance)
        return value


class Waiter:
    """A task or thread at one moment."""

    def __init__(
        self, subject: Any, its_wait: CurrentWait, chain: list[Any], stack: list[FrameType] | None = None
    ) -> None:
        self.subject, self.wait = subject, its_wait
        self.chain = chain  # a suspended task's coroutines
        self.stack = stack  # the frames of a thread, or of the task that a thread is running
        self.is_task = tasks.is_task(subject)

    @property
    def frames(self) -> list[FrameType]:
        """Outermost first."""
        return self.stack or [frame for each in self.chain if (frame := names.frame_of(each)) is not None]

    @property
    def children(self) -> list[Any]:
        """The tasks of the task groups that it is inside."""
        return [child for manager, _ in self.entered for child in tasks.children_of(manager)] if self.is_task else []

    @property
    def entered(self) -> list[tuple[Any, Place | None]]:
        """The context managers that it is inside, each with the place of its `with`."""
        if self.stack is not None:
            return [found for frame in self.stack for found in entered_by_frame(frame)]
        return [found for coroutine in self.chain for found in entered_by_coroutine(coroutine)]


def paced(things: Iterable[T], pause: Callable[[], None]) -> Iterator[T]:
    """For a long scan, during which other threads should get to run."""
    for index, thing in enumerate(things):
        if index % 32 == 31:
            pause()
        yield thing
