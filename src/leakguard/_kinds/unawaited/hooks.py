"""Sees coroutines dropped before their first step, and finds those that have yet to take it."""

import functools
import gc
import itertools
import linecache
import opcode
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, CoroutineType, FrameType, FunctionType
from typing import Any, TypeVar

from leakguard._cpython import names
from leakguard._cpython.expectations import Expectations
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.peek import peek
from leakguard._cpython.places import Place
from leakguard._cpython.real import getframe

Note = TypeVar("Note", bound=tuple[object, ...])
_DEPTH = 1  # each further frame of origin would cost every coroutine more than all our notes on a task
_MOST_YOUNG = 10_000
_FROZEN_BY_PYTHON = 1000  # at most; Python 3.12 keeps its immortal objects there. The program's own must stay frozen.
_probed: list[bool] = []
_POP_TOP = opcode.opmap["POP_TOP"]


def hook_drops(patches: Patches, dropped: Callable[[Any, FrameType | None], None]) -> None:
    """Call `dropped` with the coroutine and the frame that is running, just before Python warns of it.

    A test that expects that warning has dropped it on purpose.
    """
    expectations = Expectations(patches)

    def make(original: Function) -> Function:
        def warn_unawaited(coroutine: Any) -> None:
            __tracebackhide__ = True
            if coroutine.cr_code is _probe.__code__:
                _probed.append(True)
                return
            message = _message(coroutine)
            with patches:
                if patches.active and not expectations.include(RuntimeWarning, message):
                    dropped(coroutine, getframe().f_back)
            # The original cannot be called: it would put its warning down to this frame, which filters match on.
            warnings.warn(message, RuntimeWarning, stacklevel=2, source=coroutine)

        return warn_unawaited

    patches.wrap(warnings, "_warn_unawaited_coroutine", make)


async def _probe() -> None: ...


def is_hooked() -> bool:
    """Drop a coroutine, and see whether the hook hears of it."""
    _probed.clear()
    _probe()  # type: ignore[unused-coroutine]
    return bool(_probed)


def hook_mocks(patches: Patches, made: Callable[[Any], None]) -> None:
    """Call `made` with the `cr_origin` of each `AsyncMock`'s coroutine, which names only a line of `unittest.mock`."""

    def called(result: object, args: object, kwargs: object) -> None:
        if type(result) is CoroutineType and result.cr_origin:
            made(result.cr_origin)

    patches.when_imported("unittest.mock", "mocks", lambda mock: patches.after(mock.AsyncMock, "_mock_call", called))


def _message(coroutine: Any) -> str:
    """Python's own. It shows the origin only if someone else asked for that, as asyncio's debug mode does."""
    message, origin = f"coroutine '{coroutine.__qualname__}' was never awaited", coroutine.cr_origin or ()
    if len(origin) <= _DEPTH:
        return message
    entries = [(file, line, name, linecache.getline(file, line)) for file, line, name in reversed(origin)]
    calls = "".join(traceback.format_list(entries)).rstrip("\n")
    return f"{message}\nCoroutine created at (most recent call last)\n{calls}"


def is_tracking() -> bool:
    """Whether Python notes, in `cr_origin`, the line at which this thread makes each coroutine."""
    return sys.get_coroutine_origin_tracking_depth() > 0


def track() -> bool:
    """Turn that on, and say whether it was off."""
    if was_off := not is_tracking():
        sys.set_coroutine_origin_tracking_depth(_DEPTH)
    return was_off


def untrack() -> None:
    if sys.get_coroutine_origin_tracking_depth() == _DEPTH:
        sys.set_coroutine_origin_tracking_depth(0)


def track_in_loops(patches: Patches, cls: type, is_wanted: Callable[[], bool]) -> None:
    """For the threads that run loops of this class, while they do."""

    def make(original: Function) -> Function:
        def run_forever(loop: object) -> object:
            __tracebackhide__ = True
            was_off = not is_tracking() and is_wanted() and track()
            try:
                return original(loop)
            finally:
                if was_off:
                    untrack()

        return run_forever

    patches.wrap(cls, "run_forever", make)


def is_discarding(frame: FrameType) -> bool:
    """Whether it is at the end of a statement whose value goes unused."""
    return frame.f_code.co_code[frame.f_lasti] == _POP_TOP


@functools.lru_cache(maxsize=1024)
def place_of(file: str, line: int, name: str) -> Place:
    """For an entry of `cr_origin`, which lacks the module and the class. Only the function itself has those."""
    found = (
        (code, str(function.__globals__.get("__name__")))
        for function in _instances(FunctionType, None)
        if function.__code__.co_filename == file
        for code in _nested(function.__code__)
        if code.co_name == name and any(number == line for _, _, number in code.co_lines())
    )
    code, module = next(found, None) or (
        compile("", file, "exec").replace(co_qualname=name),
        names.module_of_file(file),
    )
    return at_line(code, line, module)


def at_line(code: CodeType, line: int, module: str) -> Place:
    """No instruction has this offset, so reports show the first line of the code."""
    return Place(code.replace(co_firstlineno=line), -1, module)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


def _instances(cls: type, generation: int | None, then: Sequence[Function] = ()) -> list[Any]:
    everything: list[Any] = []
    matches = itertools.compress(everything, map(operator.is_, map(type, everything), itertools.repeat(cls)))
    fill = map(everything.extend, map(gc.get_objects, [generation]))
    # This is one call, so no other thread runs while we hold every object. One that was growing a tuple would fail.
    return [*itertools.chain(fill, matches, map(operator.call, [everything.clear, *then]))][1 : -1 - len(then)]


def any_newer_than(bookmark: object) -> bool:
    """Whether a young coroutine was made after that container. The collector lists its young objects in that order."""
    # Each of these yields one iterator, which is made and dropped inside the last call. `_instances` says why.
    backwards = map(reversed, map(gc.get_objects, [0]))
    newer = map(itertools.takewhile, [functools.partial(operator.is_not, bookmark)], backwards)
    matches = map(map, [operator.is_], map(map, [type], newer), [itertools.repeat(CoroutineType)])
    return next(map(any, matches))


def young_are_piling_up() -> bool:
    """Whether the program has turned the collector off, and we can promote its young objects in its place."""
    is_off = not (gc.isenabled() and gc.get_threshold()[0])
    return is_off and gc.get_count()[0] > _MOST_YOUNG and gc.get_freeze_count() < _FROZEN_BY_PYTHON


def unstarted(*, young: bool, promote: bool = False) -> Iterable[Any]:
    """The `cr_origin` of each that has yet to start: a tuple of its own, or None. It needs the GIL.

    With `young`, only of those made since the last collection. The coroutines themselves are not given, since one may
    be in its finaliser, and a weak reference that is made there is never cleared.
    With `promote`, no object is young afterwards. Unlike a collection, that runs nobody's finaliser.
    """
    then = (gc.freeze, gc.unfreeze) if promote else ()
    found: Iterable[Any] = _instances(CoroutineType, 0 if young else None, then)
    if not found:
        return ()
    # A recorded warning keeps its coroutine alive, though that has been dropped.
    for is_past_start in (operator.attrgetter("cr_suspended"), operator.attrgetter("cr_running"), gc.is_finalized):
        found = itertools.filterfalse(is_past_start, found)
    # Python 3.11 can collect while it builds a coroutine. That one has no frame yet, and to read its origin crashes.
    return map(operator.attrgetter("cr_origin"), peek(list, filter(operator.attrgetter("cr_frame"), found)))


def in_use(notes: dict[int, Note]) -> dict[int, Note]:
    """Those that begin with a `cr_origin` whose coroutine exists, and so holds it too."""
    return {key: note for key, note in notes.copy().items() if sys.getrefcount(note[0]) > 2}
