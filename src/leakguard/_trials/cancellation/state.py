"""Reads counters, flags and containers as numbers that can be subtracted.

It runs none of the user's code: no property, `__len__`, `__hash__` or `__eq__`.
"""

import collections
import enum
import functools
import math
import operator
import threading
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from leakguard._trials.cancellation.reach import Namespace

_DEPTH, _MOST_ENTRIES = 2, 200
_CONTAINERS = (dict, list, set, collections.deque)
_LOCK = type(threading.Lock())

Sort = Literal["counter", "flag", "entry", "lock"]


class Slot(NamedTuple):
    """Where one number is kept."""

    owner: int  # the id of the object or namespace
    attribute: str
    sort: Sort
    entry: tuple[object, ...] = ()  # the keys that lead to it inside a container, and an element's token


class _Copy(NamedTuple):
    """Of a container. One that is too large is only counted."""

    size: int
    keys: tuple[Any, ...] = ()  # or elements
    values: tuple[Any, ...] | None = None


Reading = dict[tuple[int, str, Sort], Any]  # it keeps the containers' elements alive, so it is kept for one step only


class ReachedState:
    def __init__(self, namespaces: list[Namespace], labels: frozenset[str] | None) -> None:
        """With `labels`, it reads only the objects that may have those."""
        self._namespaces = {
            id(each.subject): each
            for each in namespaces
            if labels is None or any(label.startswith(each.prefix) for label in labels)
        }

    def label(self, slot: Slot) -> str:
        return self._namespaces[slot.owner].label(slot.attribute)

    def read(self) -> Reading:
        reading: Reading = {}
        for owner, namespace in self._namespaces.items():
            for name, value in namespace.attributes(namespace.subject).items():
                cls: type = type(value)
                if (sort := _sort_of(cls)) is not None and type(name) is str and name[:2] != "__":
                    reading[owner, name, sort] = _freeze(value, 0)
        return reading

    def number(self, slot: Slot) -> float:
        namespace = self._namespaces[slot.owner]
        value = namespace.attributes(namespace.subject).get(slot.attribute)
        return 0 if value is None else _numbers(_freeze(value, 0), ())[slot.entry]


def changes(before: Reading, after: Reading) -> Iterator[tuple[Slot, float, float]]:
    """Each number that differs, with its two values. What is missing, false or empty is zero."""
    for key in before.keys() | after.keys():
        if not _is_same(before.get(key), after.get(key)):
            old, new = (_numbers(each[key], ()) if key in each else _numbers(0, ()) for each in (before, after))
            differing = (entry for entry in old.keys() | new.keys() if old[entry] != new[entry])
            yield from ((Slot(*key, entry), old[entry], new[entry]) for entry in differing)


@functools.lru_cache(maxsize=4096)
def _sort_of(cls: type) -> Sort | None:
    if cls in (bool, str) or issubclass(cls, enum.Enum):
        return "flag"
    if cls in (int, float):
        return "counter"
    return "lock" if cls is _LOCK else "entry" if issubclass(cls, _CONTAINERS) else None


def _freeze(value: Any, depth: int) -> Any:
    cls = type(value)
    if not issubclass(cls, _CONTAINERS) or depth > _DEPTH:
        return value.locked() if cls is _LOCK else value
    base: Any = cls if cls in _CONTAINERS else next(each for each in _CONTAINERS if issubclass(cls, each))
    if (size := base.__len__(value)) > _MOST_ENTRIES:
        return _Copy(size)
    if base is not dict:
        return _Copy(0, tuple(base.__iter__(value)))
    items = list(dict.items(value))
    return _Copy(0, tuple([key for key, _ in items]), tuple([_freeze(each, depth + 1) for _, each in items]))


def _is_same(one: Any, other: Any) -> bool:
    """A quick test, which may say no wrongly."""
    if type(one) is not _Copy or type(other) is not _Copy:
        return one is other
    if one.size != other.size or len(one.keys) != len(other.keys) or not all(map(operator.is_, one.keys, other.keys)):
        return False
    return all(map(_is_same, one.values or (), other.values or ()))


def _numbers(frozen: Any, path: tuple[object, ...]) -> dict[tuple[object, ...], float]:
    numbers: dict[tuple[object, ...], float] = collections.defaultdict(int)
    if type(frozen) is not _Copy:
        numbers[path] = _amount(frozen)
    elif frozen.values is None:
        numbers[path] = frozen.size
        for element in frozen.keys:
            numbers[*path, _token(element)] += 1
    else:
        for key, value in zip(frozen.keys, frozen.values, strict=True):
            numbers |= _numbers(value, (*path, _token(key)))
    return numbers


def _amount(value: Any) -> float:
    """What is no number becomes one that differs for each value."""
    if type(value) in (int, bool) or (type(value) is float and math.isfinite(value)):
        return value  # type: ignore[no-any-return]
    return hash(value) if type(value) is str else id(value)


def _token(value: Any) -> object:
    """Equal for one key or element in two readings."""
    if type(value) is tuple:
        return tuple(map(_token, value))
    return (type(value), value) if type(value) in (str, int, bytes) else id(value)
