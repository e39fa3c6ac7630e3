"""Applies and undoes every patch, and keeps our own bugs out of users' calls."""

import functools
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

_ABSENT = object()
Function = Callable[..., Any]


class Patches:
    """A set of patches. As a context manager, it swallows an exception and reports it as our fault."""

    def __init__(self, report_fault: Callable[[str], None]) -> None:
        self.active = True
        self._report_fault = report_fault
        self._applied: list[tuple[object, str, object, object]] = []

    def put(self, owner: object, name: str, value: object) -> None:
        self._applied.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, make: Callable[[Function], Function]) -> None:
        """Replace a function by `make(original)`, which must pass straight through once we are inactive."""
        original = getattr(owner, name)
        self.put(owner, name, functools.update_wrapper(make(original), original))

    def before(self, owner: object, name: str, hook: Function) -> None:
        """Call `hook` with the first argument of each call, before the call."""

        def make(original: Function) -> Function:
            def patched(subject: object, /, *args: object, **kwargs: object) -> object:
                __tracebackhide__ = True
                if self.active:
                    try:
                        hook(subject)
                    except Exception as error:
                        self.fault(error)
                return original(subject, *args, **kwargs)

            return patched

        self.wrap(owner, name, make)

    def after(self, owner: object, name: str, hook: Function) -> None:
        """Call `hook(result, args, kwargs)` after each call that returns."""

        def make(original: Function) -> Function:
            def patched(*args: object, **kwargs: object) -> object:
                __tracebackhide__ = True
                result = original(*args, **kwargs)
                if self.active:
                    with self:
                        hook(result, args, kwargs)
                return result

            return patched

        self.wrap(owner, name, make)

    def each_subclass(self, base: type, hook: Callable[[type], None]) -> None:
        """Call `hook` with the direct subclasses of `base`, now and as they are defined.

        This catches an optional module as it is imported, without an import hook.
        """

        def defined(cls: type, /, **kwargs: object) -> None:
            super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
            if self.active and base in cls.__bases__:
                with self:
                    hook(cls)

        existing: list[type] = base.__subclasses__()
        for cls in existing:
            hook(cls)
        self.put(base, "__init_subclass__", classmethod(defined))

    def undo(self) -> None:
        """Restore the originals. A patch that someone else has since covered stays, and does nothing."""
        self.active = False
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
