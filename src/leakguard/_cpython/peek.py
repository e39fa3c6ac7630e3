"""Reads frames that another thread may be running.

Python 3.11 can collect garbage while it makes a frame's object or its dict of variables. A finaliser then lets the
other thread run on, and Python writes to a frame that is gone. While it lists the threads, it can deadlock instead.
Later Pythons collect only between instructions.
"""

import functools
import gc
import itertools
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def _with_collector_off(function: Callable[..., Any], /, *args: object) -> Any:
    """`function` must be compiled. Then all this is one call, so no other thread finds the collector off."""
    results: list[Any] = []
    steps: list[Callable[[], Any]] = [gc.isenabled, gc.disable, functools.partial(function, *args)]
    enable_if_it_was = map(operator.call, itertools.compress([gc.enable], results))
    try:
        any(itertools.chain(map(results.append, map(operator.call, steps)), enable_if_it_was))
    except BaseException:
        if results and results[0]:
            gc.enable()
        raise
    return results[-1]


peek: Callable[..., Any] = operator.call if sys.version_info >= (3, 12) else _with_collector_off


def outwards(frame: FrameType | None) -> list[FrameType]:
    """It and its callers."""
    if frame is None:
        return []
    callers = itertools.accumulate(itertools.repeat("f_back"), getattr, initial=frame)
    frames: list[FrameType] = peek(list, itertools.takewhile(bool, callers))
    return frames
