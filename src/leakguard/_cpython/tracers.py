"""Sees through tracers, which replace the functions that start things and wrap what those are given."""

import asyncio
import functools
import subprocess
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.places import USER, is_installed, role, variables

_ENTRIES: dict[object, tuple[str, ...]] = {
    asyncio: ("create_task", "ensure_future", "gather", "run_coroutine_threadsafe", "to_thread", "wait", "wait_for"),
    asyncio.BaseEventLoop: ("create_task", "run_in_executor"),
    asyncio.TaskGroup: ("create_task",),
    subprocess.Popen: ("__init__",),
}
_ENTRIES_BY_NAME = {
    ("threading", "Thread"): "start",
    ("threading", "Timer"): "start",
    ("concurrent.futures.thread", "ThreadPoolExecutor"): "submit",
    ("concurrent.futures.process", "ProcessPoolExecutor"): "submit",
    ("multiprocessing.process", "BaseProcess"): "start",
}
_LAYERS = range(8)


def entries(loop: Any = None) -> list[FunctionType]:
    """The functions through which things are started, with all that replace them now. A task factory is one too."""
    found = [vars(owner).get(name) for owner, attributes in _ENTRIES.items() for name in attributes]
    for (module, cls), name in _ENTRIES_BY_NAME.items():
        owner = getattr(sys.modules.get(module), "__dict__", {}).get(cls)
        found.append(vars(owner).get(name) if names.is_a(owner, type) else None)
    if names.is_a(loop, asyncio.AbstractEventLoop):
        found += _replacement_on(loop), _factory_of(loop)
    return [layer for each in found for layer in _layers(each) if not layer.__module__.startswith("leakguard.")]


def _replacement_on(loop: Any) -> object:
    """A `create_task` set on this one loop. To read its `__dict__` would slow it for good before Python 3.13."""
    method = loop.create_task
    return None if type(method) is MethodType and method.__func__ is type(loop).create_task else method


def _factory_of(loop: Any) -> object:
    try:
        return loop.get_task_factory()
    except (NotImplementedError, AttributeError):  # a loop that is only partly real, as tests of loops make
        return None


def _layers(function: Any) -> Iterator[FunctionType]:
    for _ in _LAYERS:
        if type(function) is functools.partial:
            function = function.func
        elif type(function) is MethodType:
            function = function.__func__
        elif names.is_proxy(function):
            yield from _layers(function._self_wrapper)
            function = function.__wrapped__
        elif type(function) is FunctionType:
            if type(function.__module__) is str:
                yield function
            function = vars(function).get("__wrapped__")
        elif function is not None and type(call := vars(type(function)).get("__call__")) is FunctionType:
            function = call
        else:
            return


def installed(loop: object = None) -> list[CodeType]:
    """The code of those `entries` that are tracers'."""
    codes = ((each.__code__, str(each.__globals__.get("__name__"))) for each in entries(loop))
    return [code for code, module in codes if role(code.co_filename, module) == USER]


def is_made_by(code: CodeType, tracers: Sequence[CodeType]) -> bool:
    return any(
        code.co_name in (*tracer.co_names, *tracer.co_freevars)
        or (code.co_filename == tracer.co_filename and (is_installed(code.co_filename) or _is_inside(code, tracer)))
        for tracer in tracers
    )


def _is_inside(code: CodeType, outer: CodeType) -> bool:
    return any(each is code or _is_inside(code, each) for each in outer.co_consts if type(each) is CodeType)


def coroutine_behind(coroutine: Any, loop: object, noted: list[CodeType]) -> Any:
    """The coroutine that the user passed, without those that tracers put around it.

    The tracers are those that are installed now, and those that were `noted` as it started.
    """
    for _ in _LAYERS:
        if (frame := next(map(names.frame_of, names.await_chain(coroutine)), None)) is None:
            break
        held = {id(each): each for each in variables(frame).values() if names.is_coroutine(each)}
        if len(held) != 1 or not is_made_by(frame.f_code, [*noted, *installed(loop)]):
            break
        (coroutine,) = held.values()
    return coroutine


def target_behind(function: Any, args: Sequence[object], tracers: Sequence[CodeType]) -> names.Target:
    """The same for what a thread or a pool was given to call."""
    for _ in _LAYERS if tracers else ():
        function, args, bound_to = names.unwrap(function, args)
        if bound_to is not None:
            function = MethodType(function, bound_to)
        if type(function) is not FunctionType or not is_made_by(function.__code__, tracers):
            break
        held: list[Any] = [each for each in _closed_over(function) if callable(each) and not names.is_a(each, type)]
        if not held and args and callable(args[0]):
            held, args = [args[0]], args[1:]
        if len(held) != 1:
            break
        (function,) = held
    return names.of_callable(function, args)


def _closed_over(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is empty
            continue


def target_of_runnable(thing: object, base: type, tracers: Sequence[CodeType]) -> names.Target:
    """A thread's or process's function: its own `run` if it has one, or else its target."""
    run = target_behind(names.stored(thing, "run"), (), tracers)
    inherited = (f"{names.class_name(base)}.run", names.of_callable(names.stored(base, "run")).function)
    if (function := names.stored(thing, "_target")) is None or run.function not in inherited:
        return run._replace(bound_to=thing)
    args = names.stored(thing, "_args")
    return target_behind(function, args if type(args) in (tuple, list) else (), tracers)
