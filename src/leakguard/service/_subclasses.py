"""Leaves a subclass its own ``wait``, ``supervise``, ``start_child`` or ``on_drain``.

Subclasses written before ``Service`` had these members may use the names for something else.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine
from typing import Any

_FORWARDREF = 3  # annotationlib.Format.FORWARDREF


def keep_own_members(subclass: type, base: type) -> None:
    """Keep ``base`` from hiding a later base class's member, or from becoming a dataclass field's default."""
    for name in ("on_drain", "start_child", "supervise", "wait"):
        first, *others = (owner for owner in subclass.__mro__ if name in vars(owner))
        if first is base and others:
            setattr(subclass, name, vars(others[0])[name])
        elif first is base and name in _annotations(subclass):
            setattr(subclass, name, _Absent(name))


def drain_hook(service: object) -> Callable[[Any], Coroutine[Any, Any, object]] | None:
    """The class's ``on_drain``, if it is an override of the form ``async def on_drain(self)``, decorated or not."""
    method = inspect.getattr_static(type(service), "on_drain")
    if not inspect.isfunction(method) or method.__module__ == f"{__package__}._base":
        return None
    kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
    only_self = kinds and set(kinds[1:]) <= {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
    is_async = inspect.iscoroutinefunction(inspect.unwrap(method, stop=inspect.iscoroutinefunction))
    return method if only_self and is_async else None


def _annotations(owner: type) -> dict[str, object]:
    try:
        return inspect.get_annotations(owner)
    except Exception:  # a deferred annotation (PEP 649) names something that is not defined yet
        return inspect.get_annotations(owner, format=_FORWARDREF)  # type: ignore[call-arg, unused-ignore]


class _Absent:
    """Hides an inherited attribute. An instance can still set its own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> None:
        raise AttributeError(f"{owner.__name__} has no attribute {self._name!r}")
