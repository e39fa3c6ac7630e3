"""Patches the methods of other projects' classes, in a way that their callers and introspection do not notice."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from leakguard._cpython import names
from leakguard._cpython.patches import Function, Patches

RAISED = object()
CallEnded = Callable[[Any], object]  # is given the call's result, or RAISED
CallHook = Callable[[Any, tuple[Any, ...], Mapping[str, Any]], CallEnded | None]  # instance, args, kwargs

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_METHODS = {"function", "method_descriptor", "wrapper_descriptor", "cython_function_or_method"}
_METHODS |= {"FunctionWrapper", "_Constructor"}  # wrapt's, and ours
_AnyFunction = TypeVar("_AnyFunction", bound=Function)


def is_compiled(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE)


def has_method(cls: type, name: str) -> bool:
    """False for a property, a static method or a mock, none of which can be wrapped as a method."""
    return type(inspect.getattr_static(cls, name, None)).__name__ in _METHODS


def find(name: str, module: types.ModuleType) -> type | None:
    found = functools.reduce(names.stored, name.removeprefix(f"{module.__name__}.").split("."), module)
    return found if names.is_a(found, type) else None  # type: ignore[return-value]


def _uncounted(function: _AnyFunction) -> _AnyFunction:
    """Keep a wrapper out of `stacklevel`, so that a warning or log record still names the caller's line.

    `warnings` and `logging` skip each frame whose file name contains "importlib" and "_bootstrap".
    """
    function.__code__ = function.__code__.replace(co_filename="<leakguard wrapper, skipped like importlib._bootstrap>")
    return function


class _Constructor:
    """Calls the wrapper, and shows the original's attributes. SQLAlchemy reads parameters from `__init__.__code__`."""

    def __init__(self, wrapper: Function, original: Function) -> None:
        vars(self).update(getattr(original, "__dict__", {}))
        self.__wrapper, self.__wrapped__ = wrapper, original
        self.__doc__, self.__module__ = original.__doc__, getattr(original, "__module__", "builtins")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__wrapped__.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__wrapped__.__qualname__  # pickled and copied by name, as a function is

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    @_uncounted
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        return self.__wrapper(*args, **kwargs)


class ClassPatches:
    """One method is patched once for one hook, however often that is asked for."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._hooks: weakref.WeakKeyDictionary[Function, set[object]] = weakref.WeakKeyDictionary()

    def when_defined(self, name: str, hook: Callable[[type], object], modules: list[str] | None = None) -> None:
        """Call `hook` with the class `module.Class`, once its module, or one of `modules`, is imported."""
        seen = None

        def imported(module: types.ModuleType) -> None:
            nonlocal seen
            if (cls := find(name, module)) is not None and cls is not seen:
                hook(seen := cls)

        for module in modules or [name.rpartition(".")[0]]:
            self._patches.when_imported(module, f"the resource {name}", imported)

    def with_subclasses(self, cls: type, hook: Callable[[type], object]) -> None:
        """Call `hook` with the class and with each of its subclasses, now and later."""
        patches = self._patches
        original = vars(cls).get("__init_subclass__")

        @_uncounted
        def init_subclass(subclass: Any, /, **kwargs: object) -> None:
            __tracebackhide__ = True
            (original.__get__(None, subclass) if original else super(cls, subclass).__init_subclass__)(**kwargs)  # type: ignore[arg-type]
            if patches.active:
                with patches:
                    hook(subclass)

        patches.put(cls, "__init_subclass__", classmethod(init_subclass))
        for each in _family(cls):
            if not is_compiled(each):
                hook(each)

    def on_call(self, cls: type, name: str, hook: CallHook) -> None:
        """Call `hook` as the method starts to run, and whatever that returns as the method ends.

        `__del__` is added if the class has none. Any other missing method raises AttributeError.
        """
        present: Any = getattr(cls, name, None) if name == "__del__" else getattr(cls, name)
        hooks = self._hooks.get(present, set()) if type(present) in (types.FunctionType, _Constructor) else set()
        if hook in hooks or (present is not None and not has_method(cls, name)):
            return
        original = present if present is not None and name in vars(cls) else _inherited(cls, name)
        wrapper = self._wrapper(original, hook, is_async=inspect.iscoroutinefunction(present))
        if name == "__init__" and present is not None:
            wrapper = _Constructor(wrapper, present)
        elif present is not None:
            functools.update_wrapper(wrapper, present)
        self._hooks[wrapper] = {*hooks, hook}
        self._patches.put(cls, name, wrapper)

    def _wrapper(self, original: Function, hook: CallHook, *, is_async: bool) -> Function:
        patches = self._patches

        def contained(function: Function | None, *args: object) -> Any:
            try:
                return function(*args) if function is not None and patches.active else None
            except Exception as error:
                return patches.fault(error)

        def wrapper(instance: object, /, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            ended, result = contained(hook, instance, args, kwargs), RAISED
            try:
                return (result := original(instance, *args, **kwargs))
            finally:
                contained(ended, result)

        async def async_wrapper(instance: object, /, *args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            ended, result = contained(hook, instance, args, kwargs), RAISED
            try:
                return (result := await original(instance, *args, **kwargs))
            finally:
                contained(ended, result)

        return _uncounted(async_wrapper if is_async else wrapper)


def _family(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _family(subclass)


def _has_own_new(cls: type) -> bool:
    return any("__new__" in vars(base) for base in cls.__mro__[:-1])


def _inherited(cls: type, name: str) -> Function:
    """Looks the method up on each call, since a subclass may put other bases behind `cls`."""

    @_uncounted
    def inherited(instance: Any, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        method = getattr(super(cls, instance), name, None)
        if getattr(method, "__objclass__", None) is object and _has_own_new(type(instance)):
            return None  # `object.__init__` refuses what was meant for `__new__`, once it is overridden
        return None if method is None else method(*args, **kwargs)

    return inherited
