"""Finds the objects that a call's arguments and module lead to. It runs none of the user's code."""

import functools
import gc
import sys
import threading
import types
from asyncio import AbstractEventLoop, Future
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import Context
from typing import Any, NamedTuple

from leakguard._cpython import names
from leakguard._cpython.places import USER, role
from leakguard._trials.cancellation import hooks

_DEPTH, _MOST_OBJECTS = 3, 80
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CodeType)
_NOT_FOLLOWED = (*_CODE, types.FrameType, types.CoroutineType, AbstractEventLoop, Context, threading.Thread, Future)
_LEAVES = {types.NoneType, bool, int, float, str, bytes, tuple, types.FunctionType, types.MethodType}

IsOwn = Callable[[str], bool]
Attributes = Callable[[Any], Mapping[str, Any]]


class Namespace(NamedTuple):
    """Something whose attributes may hold state."""

    subject: object
    prefix: str  # what comes before an attribute's name, such as `self.pool.`
    attributes: Attributes
    is_opaque: bool = False  # they are private to a library, so reports name only the object
    is_own: bool = True  # a library's object only leads to others: what it keeps is its own business

    def label(self, name: str) -> str:
        return self.prefix if self.is_opaque else f"{self.prefix}{name}"


class Reach:
    """It is fixed as the call begins."""

    def __init__(self, frame: types.FrameType, is_own: IsOwn) -> None:
        code, arguments = frame.f_code, dict(frame.f_locals)
        self.roots, self.module = list(arguments.values()), frame.f_globals
        self.labels: dict[int, str] = {}  # of every object that was seen, by its id
        self._is_own = is_own
        fixed = {name: value for name, value in arguments.items() if name not in code.co_freevars}
        found = [Namespace(fixed, "", dict.copy), Namespace(self.module, "", dict.copy)]
        if code.co_freevars:
            found.append(Namespace(frame, "", _closure))
        # The module's classes and imports count only if the function names them.
        everything = self.module.copy()
        level = [*arguments.items(), *((name, everything[name]) for name in code.co_names if name in everything)]
        level += [home for _, value in level if (home := _home_of(value)) is not None]
        level += [(name, value) for name, value in everything.items() if not issubclass(type(value), _CODE)]
        for _ in range(_DEPTH + 1):
            found += (new := list(self._namespaces(level))[: _MOST_OBJECTS - len(found)])
            pairs = ((each, pair) for each in new for pair in each.attributes(each.subject).items())
            level = [(each.label(name), value) for each, (name, value) in pairs if type(value) not in _LEAVES]
        self.namespaces = [each for each in found if each.is_own]

    def _namespaces(self, values: Iterable[tuple[str, Any]]) -> Iterator[Namespace]:
        for label, value in values:
            cls: Any = type(value)
            if cls in _LEAVES or id(value) in self.labels or label.startswith("__") or ".__" in label:
                continue
            self.labels[id(value)] = label
            if issubclass(cls, dict) and dict.__len__(value) <= _MOST_OBJECTS:
                plain = [each for each in list(dict.values(value)) if not names.is_a(each, dict)]
                yield from self._namespaces((f"{label}[…]", each) for each in plain)
            if issubclass(cls, type | types.ModuleType):
                if self._is_own(_file_of(value)) and vars(value) is not self.module:
                    yield Namespace(value if issubclass(cls, type) else vars(value), f"{label}.", _copy)
            elif (how := _how_to_read(cls, self._is_own)) is not None:
                yield how._replace(subject=value, prefix=label if how.is_opaque else f"{label}.")


def _home_of(function: Any) -> tuple[str, object] | None:
    """A helper's module, by name. A context manager, for one, keeps its count there."""
    name = function.__module__ if type(function) is types.FunctionType else None
    return (name.rpartition(".")[2], sys.modules.get(name)) if type(name) is str else None


def _closure(frame: types.FrameType) -> dict[str, Any]:
    known = frame.f_locals
    return {name: known.get(name) for name in frame.f_code.co_freevars}


def _copy(home: Any) -> dict[str, Any]:
    """Of a class, or of a module's globals."""
    return dict(home if type(home) is dict else vars(home))


def _file_of(home: Any) -> str:
    """Of a module or a class."""
    module = sys.modules.get(str(vars(home).get("__module__"))) if names.is_a(home, type) else home
    return str(vars(module).get("__file__")) if names.is_a(module, types.ModuleType) else "None"


def is_users(cls: type) -> bool:
    """Whether the project or a library has defined it, and not Python itself."""
    return (file := _file_of(cls)) != "None" and role(file, names.class_name(cls)) == USER


@functools.lru_cache(maxsize=4096)
def _how_to_read(cls: type, is_own: IsOwn) -> Namespace | None:
    """A template for its instances. None for mocks, and most of the standard library's classes."""
    for base in cls.__mro__:
        if (attribute := hooks.STATE_OF.get(names.class_name(base))) is not None:
            return Namespace(None, "", functools.partial(_only, attribute), is_opaque=True)
    is_read = cls is types.SimpleNamespace or is_own(_file_of(cls))
    if not (is_read or is_users(cls)) or any(base.__module__ == "enum" for base in cls.__mro__):
        return None
    return Namespace(None, "", _reader(cls, is_own), is_own=is_read)


def _only(attribute: str, subject: object) -> dict[str, Any]:
    return {attribute: names.stored(subject, attribute)}


def _reader(cls: type, is_own: IsOwn) -> Attributes:
    """Reads an instance's attributes, over its class's defaults."""
    members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    slots = {name: each for name, each in members.items() if type(each) is types.MemberDescriptorType}
    own_dict: Any = members.get("__dict__")
    own_bases = [vars(base) for base in reversed(cls.__mro__) if is_own(_file_of(base))]
    defaults = [
        (base, name)
        for base in own_bases
        for name, value in base.items()
        if not (name.startswith("__") or hasattr(type(value), "__get__"))
    ]
    # In a subclass of a library's class, a private attribute is the library's unless the subclass mentions it.
    methods = [each for base in own_bases for each in base.values() if type(each) is types.FunctionType]
    mentioned = {name for method in methods for name in method.__code__.co_names}
    is_mixed = bool(own_bases) and any(is_users(base) and not is_own(_file_of(base)) for base in cls.__mro__)

    def read(instance: Any) -> dict[str, Any]:
        found = {name: base.get(name) for base, name in defaults}
        if type(own_dict) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            found |= dict.copy(own_dict.__get__(instance))
        for name, slot in slots.items():
            try:
                found[name] = slot.__get__(instance)
            except AttributeError:
                continue
        if is_mixed:
            return {name: value for name, value in found.items() if name in mentioned or str(name)[:1] != "_"}
        return found

    return read


def held_by(roots: Iterable[object], depth: int, *, not_through: Iterable[object] = ()) -> dict[int, object]:
    """What the roots hold, by id. It follows data and results, and not code, loops or the inside of a task."""
    found = {id(each): each for each in roots}
    barred, level = set(map(id, not_through)), list(found.values())
    for _ in range(depth):
        onward = [each for each in level if id(each) not in barred and not issubclass(type(each), _NOT_FOLLOWED)]
        results = [hooks.result_of(each) for each in level if names.is_a(each, Future)]
        new = {id(each): each for each in (*gc.get_referents(*onward), *results) if id(each) not in found}
        found, level = found | new, list(new.values())
        if len(found) > 100_000:
            break
    return found
