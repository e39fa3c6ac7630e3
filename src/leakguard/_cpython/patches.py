"""Applies and undoes every patch, and keeps our own bugs out of users' calls."""

import contextlib
import functools
import importlib.util
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, FunctionType, ModuleType, TracebackType
from typing import Any

_ABSENT = object()
Function = Callable[..., Any]


class Patches:
    """A set of patches. As a context manager, it swallows an exception and reports it as our fault."""

    def __init__(self, report_fault: Callable[[str], None], report_blind: Callable[[str], None]) -> None:
        self.active = True
        self.blind = report_blind  # takes what cannot be watched, and why
        self._report_fault = report_fault
        self._awaited: dict[str, list[tuple[str, Callable[[Any], object]]]] = {}  # by module name
        self._finding: set[str] = set()
        self._applied: list[tuple[object, str, object, object]] = []

    def put(self, owner: object, name: str, value: object) -> None:
        self._applied.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, make: Callable[[Function], Function]) -> None:
        """Replace a function by `make(original)`, which must pass straight through once we are inactive."""
        self.put(owner, name, make_patch(owner, name, make))

    def before(self, owner: object, name: str, hook: Function) -> None:
        """Call `hook` with the first argument of each call, before the call."""

        def make(original: Function) -> Function:
            def patched(*args: object, **kwargs: object) -> object:
                __tracebackhide__ = True
                if self.active and args:
                    try:
                        hook(args[0])
                    except Exception as error:
                        self.fault(error)
                return original(*args, **kwargs)

            return patched

        self.wrap(owner, name, make)

    def after(self, owner: object, name: str, hook: Function) -> None:
        """Call `hook(result, args, kwargs)` after each call that returns."""

        def make(original: Function) -> Function:
            def patched(*args: object, **kwargs: object) -> object:
                __tracebackhide__ = True
                result = original(*args, **kwargs)
                if self.active:
                    try:
                        hook(result, args, kwargs)
                    except Exception as error:
                        self.fault(error)
                return result

            return patched

        self.wrap(owner, name, make)

    @contextlib.contextmanager
    def hooking(self, what: str) -> Iterator[None]:
        """Around the patches that `what` needs. If a hook point is missing, the watches are marked as blind."""
        try:
            yield
        except (AttributeError, ImportError, LookupError, TypeError) as error:
            self.blind(f"{what}, since a hook point is missing ({type(error).__name__}: {error})")

    def when_imported(self, name: str, what: str, hook: Callable[[Any], object]) -> None:
        """Call `hook` with the module, now if it is imported and whenever it is later. See `hooking` for `what`."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        self._awaited.setdefault(name, []).append((what, hook))
        if type(module := sys.modules.get(name)) is ModuleType:
            with self.hooking(what):
                hook(module)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """The import hook. The module keeps the loader that it would have had."""
        if name not in self._awaited or name in self._finding or name in sys.modules:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, module: ModuleType) -> None:
        for what, hook in self._awaited.get(module.__name__, ()) if self.active else ():
            with self, self.hooking(what):
                hook(module)

    def undo(self) -> None:
        """Restore the originals. A patch that someone else has since covered stays, and does nothing."""
        self.active = False
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        while self._applied:
            owner, name, original, ours = self._applied.pop()
            if vars(owner).get(name) is not ours:
                continue
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def fault(self, error: BaseException) -> None:
        self._report_fault("".join(traceback.format_exception(error, chain=False)))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self.fault(error)
        return True


def make_patch(owner: object, name: str, make: Callable[[Function], Function]) -> Any:
    """`make(original)`, to be stored in the original's place. It binds as that does.

    A library may change a private function in any release. If the user's calls would then fail, this raises TypeError.
    """
    original = getattr(owner, name)
    stored = inspect.getattr_static(owner, name) if isinstance(owner, type) else original
    if type(stored) in (staticmethod, classmethod):
        original = stored.__func__
    patched = make(original)
    if not _takes_the_calls_of(original, patched):
        raise TypeError(f"{getattr(owner, '__name__', '')}.{name} has changed")
    functools.update_wrapper(patched, original)
    if type(stored) in (staticmethod, classmethod):
        return type(stored)(patched)
    return _BuiltIn(patched) if type(original) is BuiltinFunctionType else patched


def _takes_the_calls_of(original: Function, patched: Function) -> bool:
    if type(original) is not FunctionType:  # compiled, or a test's mock
        return callable(original)
    if patched.__code__.co_flags & inspect.CO_VARKEYWORDS:  # it passes on whatever it is given
        return True
    theirs = inspect.signature(original).parameters.values()
    positional = [each for each in theirs if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    keywords = {each.name: None for each in theirs if each.kind is each.KEYWORD_ONLY}
    ours = inspect.signature(patched)
    bind = ours.bind_partial if any(each.kind is each.VAR_POSITIONAL for each in theirs) else ours.bind
    try:
        bind(*positional, **keywords)
    except TypeError:
        return False
    return True


class _BuiltIn(staticmethod):  # type: ignore[type-arg]
    """The patch of a built-in function. Like that, it does not bind as a method, and it can be pickled."""

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.__func__.__module__}:{self.__func__.__name__}",)


class _Loader:
    def __init__(self, loader: Any, imported: Callable[[ModuleType], None]) -> None:
        self._loader, self._imported = loader, imported

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        __tracebackhide__ = True
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._imported(module)
