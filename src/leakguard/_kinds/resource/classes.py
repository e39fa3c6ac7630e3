"""Patches classes so that their instances are seen to be made, closed and collected."""

import functools
import importlib.util
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.patches import Function, Patches

CLOSERS = ("aclose", "close", "stop", "shutdown", "__aexit__", "__exit__")
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_METHODS = ("function", "method_descriptor", "wrapper_descriptor", "cython_function_or_method", "FunctionWrapper")
Hook = Callable[[Any], object]


def is_compiled(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE)


def closers_of(cls: type) -> dict[str, Any]:
    found = {name: inspect.getattr_static(cls, name, None) for name in CLOSERS}
    return {name: method for name, method in found.items() if type(method).__name__ in _METHODS}


def closes_on_a_loop(cls: type) -> bool:
    return all(map(inspect.iscoroutinefunction, closers_of(cls).values()))


def modules_in(name: str) -> list[str]:
    """Where the module ends in `module.qualname` cannot be told from its spelling, so these are the candidates."""
    return [name.rsplit(".", cut)[0] for cut in range(name.count("."), 0, -1)]


def find(name: str, module: types.ModuleType) -> type | None:
    found = functools.reduce(names.stored, name.removeprefix(f"{module.__name__}.").split("."), module)
    return found if names.is_a(found, type) else None  # type: ignore[return-value]


def may_be_imported_later(name: str, root: str) -> bool:
    """Whether the class could be in a module that exists, and that nobody has imported. It imports nothing."""
    missing = next((module for module in modules_in(name) if module not in sys.modules), None)
    try:
        if missing is None or importlib.util.find_spec(missing) is not None:
            return missing is not None
    except ImportError:  # what comes before it is no package
        return False
    # pytest puts a folder on the path only as it collects it, which xdist's controller and a partial run do not.
    return "." not in missing and any(path.stem == missing for path in Path(root).rglob(f"{missing}*"))


class Classes:
    """Each hook is given the instance. One method is patched once for one hook, however often that is asked for."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._hooks: weakref.WeakKeyDictionary[Function, set[object]] = weakref.WeakKeyDictionary()
        self._fresh: list[tuple[weakref.ref[type], Callable[[type], object]]] = []

    def each(self, cls: type, hook: Callable[[type], object]) -> None:
        """Call `hook` with the class and with each of its subclasses, now and later."""
        patches = self._patches
        original = vars(cls).get("__init_subclass__")

        def init_subclass(subclass: Any, /, **kwargs: object) -> None:
            __tracebackhide__ = True
            (original.__get__(None, subclass) if original else super(cls, subclass).__init_subclass__)(**kwargs)  # type: ignore[arg-type]
            if patches.active:
                with patches:
                    hook(subclass)
                    self._fresh.append((weakref.ref(subclass), hook))

        patches.put(cls, "__init_subclass__", classmethod(init_subclass))
        for each in _family(cls):
            if not is_compiled(each):
                hook(each)

    def revisit(self) -> None:
        """Call the hooks again for new subclasses, to which a decorator such as `dataclass` may have added methods."""
        while self._fresh:
            reference, hook = self._fresh.pop()
            if (subclass := reference()) is not None:
                hook(subclass)

    def on_init(self, cls: type, begun: Callable[[Any], bool], ended: Callable[[Any, bool], object]) -> None:
        """If `begun` returns true, `ended` then hears whether the constructor succeeded."""
        patches = self._patches

        def make(original: Function) -> Function:
            def constructing(instance: object, /, *args: object, **kwargs: object) -> None:
                __tracebackhide__ = True
                is_new = succeeded = False
                with patches:
                    is_new = patches.active and begun(instance)
                try:
                    original(instance, *args, **kwargs)
                    succeeded = True
                finally:
                    if is_new:
                        with patches:
                            ended(instance, succeeded)

            return constructing

        self._wrap(cls, "__init__", begun, make)

    def on_close(self, cls: type, hook: Hook) -> None:
        for name, method in closers_of(cls).items():
            self._wrap(cls, name, hook, self._before(hook, is_async=inspect.iscoroutinefunction(method)))

    def on_collection(self, cls: type, hook: Hook) -> None:
        self._wrap(cls, "__del__", hook, self._before(hook, is_async=False))

    def _before(self, hook: Hook, *, is_async: bool) -> Callable[[Function], Function]:
        patches = self._patches

        def make(original: Function) -> Function:
            def patched(instance: object, /, *args: object, **kwargs: object) -> object:
                __tracebackhide__ = True
                if patches.active:
                    try:  # every loop's finaliser comes here, and `with patches` is dearer
                        hook(instance)
                    except Exception as error:
                        patches.fault(error)
                return original(instance, *args, **kwargs)

            async def patched_async(instance: object, /, *args: object, **kwargs: object) -> object:
                __tracebackhide__ = True
                if patches.active:
                    with patches:
                        hook(instance)
                return await original(instance, *args, **kwargs)

            return patched_async if is_async else patched

        return make

    def _wrap(self, cls: type, name: str, hook: object, make: Callable[[Function], Function]) -> None:
        present = getattr(cls, name, None)
        hooks = self._hooks.get(present, set()) if type(present) is types.FunctionType else set()
        if hook not in hooks:
            patched = make(present if present is not None and name in vars(cls) else _inherited(cls, name))
            if present is not None:
                functools.update_wrapper(patched, present)
            self._hooks[patched] = {*hooks, hook}
            self._patches.put(cls, name, patched)


def _family(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from _family(subclass)


def _has_own_new(cls: type) -> bool:
    return any("__new__" in vars(base) for base in cls.__mro__[:-1])


def _inherited(cls: type, name: str) -> Function:
    """Looks the method up on each call, since a subclass may put other bases behind `cls`."""

    def inherited(instance: Any, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        method = getattr(super(cls, instance), name, None)
        if getattr(method, "__objclass__", None) is object and _has_own_new(type(instance)):
            return None  # `object.__init__` refuses what was meant for `__new__`, once it is overridden
        return None if method is None else method(*args, **kwargs)

    return inherited
