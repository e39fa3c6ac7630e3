"""Lists the objects that a callback has at hand, without running any of the user's code."""

import contextvars
import gc
import types
from asyncio import AbstractEventLoop, Future  # bound now, since tests mock the package's names
from collections.abc import Iterable, Iterator
from typing import Any

# Through any of these, nearly everything can be reached.
_OPAQUE: tuple[type, ...] = (type, types.ModuleType, types.CodeType, types.FrameType, types.CoroutineType)
_OPAQUE += (contextvars.Context, AbstractEventLoop, Future)
_MOST = 200  # at each distance


def objects_near(start: Iterable[object], *, depth: int, with_globals: bool = False) -> Iterator[Any]:
    """Nearest first. `with_globals` also follows the globals that a function names."""
    level: list[Any] = [*start]
    for _ in range(depth):
        following: list[Any] = []
        for each in level[:_MOST]:
            yield each
            if type(each) is types.FunctionType:
                following += each.__closure__ or ()
                following += map(each.__globals__.get, each.__code__.co_names) if with_globals else ()
            elif not issubclass(type(each), _OPAQUE):
                following += gc.get_referents(each)
        level = [each for each in following if gc.is_tracked(each)]
