"""Names the function behind a callable or coroutine, without running any of the user's code.

That rules out `isinstance` and `getattr` on users' objects: both can land in a property.
"""

import functools
import gc
import inspect
import sys
import types
from collections.abc import Iterator, Sequence
from contextvars import Context
from typing import Any, NamedTuple

from leakguard._cpython.peek import peek
from leakguard._cpython.places import USER, module_of, role, spell, variables

# Coroutines that only await another: where, among their variables, the real one is.
_WRAPPERS = {
    "anyio._core._tasks.TaskHandle._run_coro": ("self", "_coro"),
    "anyio._backends._asyncio.AsyncIOBackend.run.<locals>.wrapper": ("func",),
    "anyio.from_thread.BlockingPortal._call_func": ("func",),
    "asyncio.runners.Runner.run.<locals>._wrap_awaitable": ("awaitable",),
    "asyncio.tasks._wrap_awaitable": ("awaitable",),
    "asyncio.tasks.ensure_future.<locals>._wrap_awaitable": ("awaitable",),
    "leakguard.service._supervisor.Supervisor._run": ("self", "_coro"),
    "trio._core._run.Runner.spawn_impl.<locals>.python_wrapper": ("orig_coro",),
    "uvloop.run.<locals>.wrapper": ("main",),
}
_PREFIXES: dict[type, str] = {types.CoroutineType: "cr", types.GeneratorType: "gi", types.AsyncGeneratorType: "ag"}
_PLAIN_TEXTS = [vars(cls)["__str__"] for cls in (BaseException, KeyError, OSError)]
_OS_ERROR_PARTS = ("errno", "strerror", "filename", "filename2")
_STEPPERS = ("async_generator_asend", "async_generator_athrow", "anext_awaitable", "coroutine_wrapper")


class Target(NamedTuple):
    function: str
    generic: bool  # it says little about who leaked, as `asyncio.sleep` does
    bound_to: object = None


def is_a(thing: object, cls: type) -> bool:
    return issubclass(type(thing), cls)


def stored(thing: object, name: str) -> Any:
    """An attribute as it is stored, or None."""
    value = inspect.getattr_static(thing, name, None)
    if type(value) is types.MemberDescriptorType and not is_a(thing, type):  # a slot
        try:
            return value.__get__(thing)
        except AttributeError:
            return None
    return value


def class_name(cls: type) -> str:
    return spell(vars(type)["__module__"].__get__(cls), vars(type)["__qualname__"].__get__(cls))


def is_proxy(thing: object) -> bool:
    """Whether it is a function in one of wrapt's proxies, which OpenTelemetry uses."""
    return type(thing).__name__ in ("FunctionWrapper", "BoundFunctionWrapper") and "wrapt" in sys.modules


def is_wrapper(function: str) -> bool:
    return function in _WRAPPERS


def is_coroutine(thing: object) -> bool:
    return type(thing) in _PREFIXES


def unwrap(target: Any, args: Sequence[object] = ()) -> tuple[Any, Sequence[object], object]:
    """See through partials, methods, `functools.wraps` and `Context.run`. Last comes the object that it is bound to."""
    bound_to = None
    for _ in range(32):  # `__wrapped__` can be circular
        if is_a(target, functools.partial):
            target, args = target.func, (*target.args, *args)
        elif type(target) is types.MethodType:
            target, bound_to = target.__func__, target.__self__
        elif type(target) is types.BuiltinFunctionType and type(target.__self__) is Context and args:
            target, args = args[0], args[1:]
        elif is_a(target, staticmethod):
            target = target.__func__
        elif is_proxy(target):
            target = target.__wrapped__
        elif (wrapped := stored(target, "__wrapped__")) is not None and callable(wrapped):
            target = wrapped
        else:
            break
    return target, args, bound_to


def of_callable(target: Any, args: Sequence[object] = ()) -> Target:
    target, _, bound_to = unwrap(target, args)
    if type(target) is types.FunctionType:
        module = str(target.__module__)
        generic = role(target.__code__.co_filename, str(target.__globals__.get("__name__"))) != USER
        return Target(spell(module, target.__qualname__), generic, bound_to)
    if type(target) is types.BuiltinFunctionType and target.__module__:
        return Target(spell(target.__module__, target.__name__), True)
    if type(target) in (types.BuiltinFunctionType, types.MethodWrapperType):
        return Target(f"{class_name(type(target.__self__))}.{target.__name__}", True)
    if type(target) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return Target(f"{class_name(target.__objclass__)}.{target.__name__}", True)
    if type(target).__name__ == "cython_function_or_method":
        return Target(spell(str(target.__module__), target.__qualname__), False, bound_to)
    if is_a(target, type):
        return Target(class_name(target), False)
    return Target(f"{class_name(type(target))}.__call__", class_name(type(target)).startswith("unittest."), target)


def _is_plain(value: Any) -> bool:
    return type(value) in (str, bytes, float) or (type(value) is int and value.bit_length() < 1000)


def error_text(error: BaseException) -> str:
    """`Type: message`. The message is `str(error)` only where that runs none of the user's code."""
    args = vars(BaseException)["args"].__get__(error)
    parts = [vars(OSError)[name].__get__(error) for name in _OS_ERROR_PARTS] if is_a(error, OSError) else []
    if stored(type(error), "__str__") in _PLAIN_TEXTS and all(
        each is None or _is_plain(each) for each in (*args, *parts)
    ):
        text = str(error)
    else:
        text = ", ".join(str(arg) for arg in args if _is_plain(arg))
    name = class_name(type(error)).removeprefix("builtins.")
    return f"{name}: {text[:200]}" if text else name


def await_chain(awaitable: object) -> Iterator[Any]:
    """The coroutines and generators that `awaitable` is suspended in, outermost first."""
    while awaitable is not None:
        if type(awaitable).__name__ in _STEPPERS:  # these hide their generator from every attribute
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        elif prefix := _PREFIXES.get(type(awaitable)):
            yield awaitable
            awaitable = getattr(awaitable, "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await")
        else:
            return


def frame_of(coroutine: object) -> types.FrameType | None:
    frame: types.FrameType | None = peek(getattr, coroutine, f"{_PREFIXES[type(coroutine)]}_frame")
    return frame


def code_of(coroutine: object) -> types.CodeType:
    code: types.CodeType = getattr(coroutine, f"{_PREFIXES[type(coroutine)]}_code")
    return code


@functools.lru_cache(maxsize=256)
def module_of_file(file: str) -> str:
    """For a coroutine whose frame is gone."""
    return next(
        (name for name, module in sys.modules.copy().items() if stored(module, "__file__") == file), "<unknown>"
    )


def of_coroutine(awaitable: object) -> Target:
    coroutine = next(await_chain(awaitable), None)
    if coroutine is None:
        return Target(class_name(type(awaitable)), True)
    code, frame = code_of(coroutine), frame_of(coroutine)
    module = module_of_file(code.co_filename) if frame is None else module_of(frame)
    function = spell(module, coroutine.__qualname__)
    if frame is not None and function in _WRAPPERS:
        variable, *attributes = _WRAPPERS[function]
        inner = functools.reduce(stored, attributes, variables(frame).get(variable))
        if inner is not None:
            return of_callable(inner) if callable(inner) else of_coroutine(inner)
    if coroutine.__qualname__ != code.co_qualname and (wrapped := _find_wrapped(coroutine.__qualname__, code, frame)):
        return wrapped
    return Target(function, role(code.co_filename, module) != USER)


def _find_wrapped(qualname: str, code: types.CodeType, frame: types.FrameType | None) -> Target | None:
    """`functools.wraps` renames a coroutine, but its code and globals remain the decorator's."""
    candidates = [] if frame is None else [variables(frame).get(name) for name in code.co_freevars]
    for candidate in filter(callable, candidates):
        if (target := of_callable(candidate)).function.endswith(spell("", qualname)):
            return target
    return _find_decorated(qualname, code)


@functools.lru_cache(maxsize=256)
def _find_decorated(qualname: str, code: types.CodeType) -> Target | None:
    found: Iterator[Any] = (
        functools.reduce(stored, qualname.split("."), module) for module in sys.modules.copy().values()
    )
    targets = {of_callable(each) for each in found if type(each) is types.FunctionType and each.__code__ is code}
    return targets.pop() if len(targets) == 1 else None
