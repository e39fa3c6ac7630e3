"""Sees coroutines dropped before their first step, and finds those that have yet to take it."""

import gc
import inspect
import itertools
import linecache
import operator
import opcode
import sys
import traceback
import warnings
from collections.abc import Callable
from types import CoroutineType, FrameType
from typing import Any

from leakguard._observe.patches import Function, Patches

HAS_GENERATIONS = "t" not in getattr(sys, "abiflags", "")
DEPTH = 1  # each further frame of origin would cost every coroutine more than all our notes on a task
_POP_TOP = opcode.opmap["POP_TOP"]


def watch_drops(patches: Patches, dropped: Callable[[Any, FrameType | None], None]) -> None:
    """Call `dropped` with the coroutine and the frame that is running, just before Python warns of it."""

    def make(original: Function) -> Function:
        def warn_unawaited(coroutine: Any) -> None:
            __tracebackhide__ = True
            if patches.active:
                with patches:
                    dropped(coroutine, sys._getframe().f_back)
            # The original cannot be called: it would put its warning down to this frame, which filters match on.
            warnings.warn(_message(coroutine), RuntimeWarning, stacklevel=2, source=coroutine)

        return warn_unawaited

    patches.wrap(warnings, "_warn_unawaited_coroutine", make)


def _message(coroutine: Any) -> str:
    """Python's own. It shows the origin only if someone else asked for that, as asyncio's debug mode does."""
    message, origin = f"coroutine '{coroutine.__qualname__}' was never awaited", coroutine.cr_origin or ()
    if len(origin) <= DEPTH:
        return message
    entries = [(file, line, name, linecache.getline(file, line)) for file, line, name in reversed(origin)]
    calls = "".join(traceback.format_list(entries)).rstrip("\n")
    return f"{message}\nCoroutine created at (most recent call last)\n{calls}"


def is_discarding(frame: FrameType) -> bool:
    """Whether it is at the end of a statement whose value goes unused."""
    return frame.f_code.co_code[frame.f_lasti] == _POP_TOP


def unstarted(*, everywhere: bool = False) -> list[Any]:
    """Those made since the last collection, or all of them where the collector has no generations."""
    # No other thread runs while the objects are listed. One that is growing a tuple fails if we hold that too.
    ones, twos = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, [None if everywhere else 0])))
    found = [*itertools.compress(ones, map(operator.is_, map(type, twos), itertools.repeat(CoroutineType)))]
    del ones, twos
    return [each for each in found if not each.cr_suspended and is_unstarted(each)]


def is_unstarted(coroutine: Any) -> bool:
    return inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED
