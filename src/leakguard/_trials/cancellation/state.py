"""Reads the counters, flags and containers that a call can reach, as numbers that can be subtracted.

It runs none of the user's code: no property, `__len__`, `__hash__` or `__eq__`.
"""

import collections
import enum
import functools
import gc
import sys
import threading
import types
from asyncio import AbstractEventLoop, Future
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import Context
from typing import Any, Literal, NamedTuple

from leakguard._cpython import names
from leakguard._cpython.places import USER, role, variables
from leakguard._trials.cancellation import hooks

_DEPTH, _MOST_OBJECTS, _MOST_ENTRIES = 2, 80, 200
_SEQUENCES = (list, set, collections.deque)
_CONTAINERS = (dict, *_SEQUENCES)
_LOCK = type(threading.Lock())
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CodeType)
_NOT_FOLLOWED = (*_CODE, types.FrameType, types.CoroutineType, AbstractEventLoop, Context, threading.Thread)

Sort = Literal["counter", "flag", "entry", "lock"]


class Slot(NamedTuple):
    """Where one number is kept."""

    owner: int  # the id of the object or namespace
    attribute: str
    sort: Sort
    entry: tuple[object, ...] = ()  # the keys that lead to it inside a container, and an element's token


class _Namespace(NamedTuple):
    subject: object
    label: str  # what comes before an attribute's name, such as `self.pool.`
    read: Callable[[], Mapping[str, Any]]
    is_opaque: bool = False  # its attributes are private to a library, so reports name only the object
    is_read: bool = True  # a library's object only leads to others: what it keeps is its own business


class Reach:
    """The objects that a call's arguments and module lead to, as it begins."""

    def __init__(self, frame: types.FrameType, is_own: Callable[[str], bool], wanted: frozenset[str] | None) -> None:
        """With `wanted`, it reads only the attributes that have those labels."""
        code, known = frame.f_code, dict(variables(frame))
        self.roots = list(known.values())
        self.module = frame.f_globals
        self.labels: dict[int, str] = {}  # of every object that was seen, by its id
        self._is_own = is_own
        containers = {name: value for name, value in known.items() if _is_among(value, (*_CONTAINERS, _LOCK))}
        found = [_Namespace(containers, "", lambda: containers), _Namespace(self.module, "", self.module.copy)]
        if code.co_freevars:
            found.append(_Namespace(frame, "", lambda: {name: variables(frame).get(name) for name in code.co_freevars}))
        level = [*known.items(), *sorted(self.module.copy().items(), key=lambda item: item[0] not in code.co_names)]
        for _ in range(_DEPTH + 1):
            new = list(self._namespaces(level))[: _MOST_OBJECTS - len(found)]
            found += new
            level = [(_label(each, name), value) for each in new for name, value in each.read().items()]
        self.labels |= {id(value): label for label, value in level if id(value) not in self.labels}
        if wanted is not None:
            found = [each for each in found if any(label.startswith(each.label.rstrip(".")) for label in wanted)]
        self._namespace_of = {id(each.subject): each for each in found if each.is_read}
        self._wanted = wanted

    def _namespaces(self, values: Iterable[tuple[str, Any]]) -> Iterator[_Namespace]:
        for label, value in values:
            if id(value) in self.labels or label.rpartition(".")[2].startswith("__") or value is None:
                continue
            self.labels[id(value)] = label
            cls: type = type(value)
            if names.is_a(value, dict) and dict.__len__(value) <= _MOST_OBJECTS:
                plain = [each for each in list(dict.values(value)) if not names.is_a(each, dict)]
                yield from self._namespaces((f"{label}[…]", each) for each in plain)
            if _is_among(value, (types.ModuleType, type)):
                if self._is_own(_file_of(value)) and vars(value) is not self.module:
                    subject = value if names.is_a(value, type) else vars(value)
                    yield _Namespace(subject, f"{label}.", vars(value).copy)
            elif (attribute := _state_attribute(cls)) is not None:
                yield _Namespace(value, label, functools.partial(_only, value, attribute), is_opaque=True)
            elif (reader := _reader(cls, self._is_own)) is not None:
                is_read = cls is types.SimpleNamespace or self._is_own(_file_of(cls))
                yield _Namespace(value, f"{label}.", functools.partial(reader, value), is_read=is_read)

    def label(self, slot: Slot) -> str:
        return _label(self._namespace_of[slot.owner], slot.attribute)

    def read(self) -> dict[Slot, float]:
        """What is zero, false or empty is left out."""
        numbers: dict[Slot, float] = {}
        for owner, namespace in self._namespace_of.items():
            for name, value in namespace.read().items():
                cls: type = type(value)
                sort = _sort_of(cls)
                if sort is None or type(name) is not str or name.startswith("__"):
                    continue
                if self._wanted is not None and _label(namespace, name) not in self._wanted:
                    continue
                if sort == "entry":
                    for entry, amount in _entries(value, ()):
                        slot = Slot(owner, name, sort, entry)
                        numbers[slot] = numbers.get(slot, 0) + amount
                elif amount := _amount(value):
                    numbers[Slot(owner, name, sort)] = amount
        return numbers


def _label(namespace: _Namespace, name: str) -> str:
    return namespace.label if namespace.is_opaque else f"{namespace.label}{name}"


def _is_among(value: object, classes: tuple[type, ...]) -> bool:
    return issubclass(type(value), classes)


def _only(subject: object, attribute: str) -> dict[str, Any]:
    return {attribute: names.stored(subject, attribute)}


def _file_of(home: Any) -> str:
    """Of a module or a class."""
    module = sys.modules.get(str(vars(home).get("__module__"))) if names.is_a(home, type) else home
    return str(names.stored(module, "__file__"))


@functools.lru_cache(maxsize=4096)
def _sort_of(cls: type) -> Sort | None:
    if cls in (bool, str) or issubclass(cls, enum.Enum):
        return "flag"
    if cls in (int, float):
        return "counter"
    return "lock" if cls is _LOCK else "entry" if issubclass(cls, _CONTAINERS) else None


@functools.lru_cache(maxsize=4096)
def _state_attribute(cls: type) -> str | None:
    return next(filter(None, (hooks.STATE_OF.get(names.class_name(base)) for base in cls.__mro__)), None)


@functools.lru_cache(maxsize=4096)
def _reader(cls: type, is_own: Callable[[str], bool]) -> Callable[[Any], dict[str, Any]] | None:
    """Reads an instance's attributes, over its class's defaults. None for mocks and the standard library's classes."""
    file = _file_of(cls)
    if _sort_of(cls) == "flag" or not (cls is types.SimpleNamespace or is_own(file) or is_users(cls)):
        return None
    members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    slots = {name: each for name, each in members.items() if type(each) is types.MemberDescriptorType}
    own_dict: Any = members.get("__dict__")
    defaults = [vars(base) for base in reversed(cls.__mro__) if is_own(_file_of(base))]
    # In a subclass of a library's class, a private attribute is the library's unless the subclass mentions it.
    methods = [each for members in defaults for each in members.values() if type(each) is types.FunctionType]
    mentioned = {name for method in methods for name in method.__code__.co_names}
    is_mixed = bool(defaults) and any(is_users(base) and not is_own(_file_of(base)) for base in cls.__mro__)

    def read(instance: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for each in defaults:
            found |= each
        if type(own_dict) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            found |= dict.copy(own_dict.__get__(instance))
        for name, slot in slots.items():
            try:
                found[name] = slot.__get__(instance)
            except AttributeError:
                found.pop(name, None)
        if is_mixed:
            return {name: value for name, value in found.items() if name in mentioned or str(name)[:1] != "_"}
        return found

    return read


def is_users(cls: type) -> bool:
    """Whether the project or a library has defined it, and not Python itself."""
    return (file := _file_of(cls)) != "None" and role(file, names.class_name(cls)) == USER


def _amount(value: Any) -> float:
    """A flag becomes a number that differs for each of its values."""
    if type(value) in (int, bool) or (type(value) is float and abs(value) < float("inf")):
        return value  # type: ignore[no-any-return]
    if type(value) is _LOCK:
        return value.locked()
    return hash(value) if type(value) is str else 1 if value is None else id(value)


def token(value: Any) -> object:
    """Equal for one key or element in two readings."""
    if type(value) is tuple:
        return tuple(map(token, value))
    return (type(value), value) if type(value) in (str, int, bytes) else id(value)


def _entries(container: Any, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], float]]:
    base: Any = next(base for base in _CONTAINERS if names.is_a(container, base))
    if (size := base.__len__(container)) > _MOST_ENTRIES:
        yield path, size
    elif base is not dict:
        yield from (((*path, token(each)), 1) for each in list(base.__iter__(container)))
    else:
        for key, value in list(dict.items(container)):
            if _is_among(value, _CONTAINERS) and len(path) < _DEPTH:
                yield from _entries(value, (*path, token(key)))
            elif amount := _amount(value):
                yield (*path, token(key)), amount


def reachable(roots: Iterable[object], depth: int, *, not_through: Iterable[object] = ()) -> dict[int, object]:
    """What the roots hold, by id. It follows data, and not code, loops or the inside of a task."""
    found = {id(each): each for each in roots}
    barred, level = set(map(id, not_through)), list(found.values())
    for _ in range(depth):
        onward = [each for each in level if id(each) not in barred and not _is_among(each, (*_NOT_FOLLOWED, Future))]
        results = [hooks.result_of(each) for each in level if names.is_a(each, Future)]
        level = list(
            {id(each): each for each in (*gc.get_referents(*onward), *results) if id(each) not in found}.values()
        )
        found |= {id(each): each for each in level}
        if len(found) > 100_000:
            break
    return found
