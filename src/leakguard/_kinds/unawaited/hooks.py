"""Sees coroutines dropped before their first step, and the calls after which such a drop is not the code's fault."""

import concurrent.futures
import functools
import gc
import linecache
import opcode
import sys
import traceback
import warnings
from asyncio import all_tasks  # bound now, since tests mock the package's names
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CoroutineType, FrameType, FunctionType, MethodType
from typing import Any

from leakguard._cpython import anyio, futures, names, stacks
from leakguard._cpython.expectations import Expectations
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.peek import peek
from leakguard._cpython.places import variables
from leakguard._cpython.real import getframe
from leakguard._cpython.tasks import is_task

Report = Callable[[], None]
_DEPTH = 1  # of `cr_origin`. Each further frame would slow the making of every coroutine.
_POP_TOP = opcode.opmap["POP_TOP"]
_MOCK_MODULES = ("unittest.mock", "mock.mock")
_STUBS = (FunctionType, MethodType)
# By id, since hashing a class can run its metaclass's code.
_COLLECTIONS = frozenset(map(id, (tuple, list, set, frozenset, dict)))
_HOLDERS = _COLLECTIONS | {*map(id, (CoroutineType, CellType, FrameType, functools.partial))}
_LARGEST = 10_000  # of the collections that are searched for coroutines
_DEEPEST = 8
_probed: list[bool] = []


def hook_drops(patches: Patches, dropped: Callable[[Any, FrameType | None], Report | None]) -> None:
    """Call `dropped` with the coroutine and the running frame, just before Python warns of it.

    What that returns is called in turn, unless the test expects the warning.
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
                if patches.active and (report := dropped(coroutine, getframe().f_back)) is not None:
                    expectations.unless_expected(RuntimeWarning, message, report)
            # The original cannot be called: it would attribute its warning to this frame, which filters match on.
            warnings.warn(message, RuntimeWarning, stacklevel=2, source=coroutine)

        return warn_unawaited

    patches.wrap(warnings, "_warn_unawaited_coroutine", make)


async def _probe() -> None: ...


def is_hooked() -> bool:
    """Drop a coroutine, and see whether the hook is called."""
    _probed.clear()
    _probe()  # type: ignore[unused-coroutine]
    return bool(_probed)


def _message(coroutine: Any) -> str:
    """Python's own. It shows the origin only if someone else asked for that, as asyncio's debug mode does."""
    message, origin = f"coroutine '{coroutine.__qualname__}' was never awaited", coroutine.cr_origin or ()
    if len(origin) <= _DEPTH:
        return message
    entries = [(file, line, name, linecache.getline(file, line)) for file, line, name in reversed(origin)]
    calls = "".join(traceback.format_list(entries)).rstrip("\n")
    return f"{message}\nCoroutine created at (most recent call last)\n{calls}"


def hook_mocks(patches: Patches, given: Callable[[Iterable[object]], None], made: Callable[[Any], None]) -> None:
    """`given` hears of the values that a mock is given, and `made` of each coroutine from a mock that has a spec."""

    def called(result: object, args: tuple[Any, ...], kwargs: dict[str, object]) -> None:
        given((*args[1:], *kwargs.values()))

    def returned(result: object, args: tuple[Any, ...], kwargs: object) -> None:
        if type(result) is CoroutineType and _has_spec(args[0]):
            made(result)

    def apply(mock: Any) -> None:
        patches.after(mock.CallableMixin, "_increment_mock_call", called)
        patches.after(mock.CallableMixin, "__init__", called)  # `Mock(return_value=coroutine)`
        patches.after(mock, "_check_and_set_parent", called)  # `mock.return_value = coroutine`
        patches.after(mock.AsyncMock, "_mock_call", returned)

    for module in _MOCK_MODULES:
        patches.when_imported(module, "mocks", apply)


def hook_stubs(patches: Patches, replaced: Callable[[str], None]) -> None:
    """Call `replaced` with the name of each attribute that `monkeypatch` or `mock.patch` sets to a plain function."""

    def monkeypatched(result: None, args: tuple[Any, ...], kwargs: dict[str, object]) -> None:
        name, value = [*args, *(kwargs[key] for key in ("target", "name", "value") if key in kwargs)][:4][-2:]
        if type(name) is str and type(value) in _STUBS:
            replaced(name.rpartition(".")[2])

    def entered(patcher: Any) -> None:
        if type(patcher.new) in _STUBS:
            replaced(patcher.attribute)

    patches.when_imported(
        "_pytest.monkeypatch", "stubs", lambda module: patches.after(module.MonkeyPatch, "setattr", monkeypatched)
    )
    for module in _MOCK_MODULES:
        patches.when_imported(module, "stubs", lambda mock: patches.before(mock._patch, "__enter__", entered))


def is_from_mock_without_spec(coroutine: Any) -> bool:
    """Every method of such a mock is asynchronous, whatever the real one is."""
    if coroutine.cr_code.co_qualname != "AsyncMockMixin._execute_mock_call":
        return False
    frame = names.frame_of(coroutine)
    return frame is None or not _has_spec(variables(frame).get("self"))


def _has_spec(mock: object) -> bool:
    """Its own, or its parent's, which says that this method is asynchronous."""
    asynchronous = names.stored(names.stored(mock, "_mock_new_parent"), "_spec_asyncs") or ()
    return names.stored(mock, "_mock_methods") is not None or names.stored(mock, "_mock_new_name") in asynchronous


def hook_job_results(patches: Patches, made: Callable[[Any], None]) -> None:
    """Call `made`, in the worker's thread, with each coroutine that an executor's job returns."""

    def make(original: Function) -> Function:
        def set_result(future: object, result: object) -> object:
            __tracebackhide__ = True
            if type(result) is CoroutineType and patches.active:
                with patches:
                    made(result)
            return original(future, result)

        return set_result

    patches.wrap(concurrent.futures.Future, "set_result", make)


def hook_anyio_results(patches: Patches, made: Callable[[Any, Any], None]) -> None:
    """Call `made` with each coroutine that a job of `anyio.to_thread` returns, and the task that waits for it."""

    def reported(result: None, args: tuple[Any, ...], kwargs: object) -> None:
        for coroutine in (each for each in args if type(each) is CoroutineType):
            for task in all_tasks():
                future = anyio.job_awaited_in(stacks.of_coroutine(task.get_coro()))
                if future is not None and any(each is future for each in args):
                    made(coroutine, task)

    def apply(backend: Any) -> None:
        if hasattr(getattr(backend, "WorkerThread", None), "_report_result"):  # without it, only the line is lost
            patches.after(backend.WorkerThread, "_report_result", reported)

    patches.when_imported(anyio.BACKEND, "anyio's jobs", apply)


def hook_early_cancels(patches: Patches, cancelled: Callable[[Iterable[object]], None]) -> None:
    """Call `cancelled` with the coroutine of each task that is cancelled before its first step."""

    def make(original: Function) -> Function:
        def cancel(task: Any, /, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            if task._fut_waiter is None and patches.active:
                with patches:
                    if type(coroutine := task._coro) is CoroutineType and not (task.done() or _has_begun(coroutine)):
                        cancelled([coroutine])
            return original(task, *args, **kwargs)

        return cancel

    futures.wrap_tasks(patches, "cancel", make)


def hook_logged_tasks(patches: Patches, cls: type, logged: Callable[[Iterable[object]], None]) -> None:
    """Call `logged` with the coroutine and traceback of each task that a loop of this class complains of."""

    def make(original: Function) -> Function:
        def call_exception_handler(loop: object, context: Any) -> object:
            __tracebackhide__ = True
            with patches:
                task = context.get("task", context.get("future")) if type(context) is dict else None
                if patches.active and is_task(task):
                    logged(parts_of(task))
            return original(loop, context)

        return call_exception_handler

    patches.wrap(cls, "call_exception_handler", make)


def parts_of(task: Any) -> list[object]:
    """What holds its variables: its coroutine, or once it has failed, the frames of its traceback."""
    parts: list[object] = [task._coro]
    if (error := task._exception) is not None:
        parts += (frame for frame, _ in traceback.walk_tb(vars(BaseException)["__traceback__"].__get__(error)))
    return parts


def _has_begun(coroutine: Any) -> bool:
    return bool(coroutine.cr_suspended or coroutine.cr_running)


def unstarted_among(values: Iterable[object]) -> Iterator[Any]:
    """The coroutines that have yet to begin, also inside collections, closures and other coroutines' variables."""
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        holders = {id(value): value for value in values if id(type(value)) in _HOLDERS and id(value) not in seen}
        if not holders:
            break
        seen.update(holders)
        searched: list[Any] = [*holders.values()]
        yield from (each for each in searched if type(each) is CoroutineType and not _has_begun(each))
        small = [each for each in searched if id(type(each)) not in _COLLECTIONS or len(each) <= _LARGEST]
        values = peek(gc.get_referents, *small)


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
