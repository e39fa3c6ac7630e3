"""Lists what an object refers to, and how Python spells each reference, without running any of the user's code.

That rules out `isinstance`, `getattr`, `len` and hashing, on objects and on their classes. Only the methods and
descriptors of built-in types are called.
"""

import asyncio
import collections
import functools
import gc
import itertools
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any, NamedTuple

from leakguard._cpython.names import class_name, is_a, stored

LOCALS = ".<locals>."
ATOMS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes, types.CodeType, types.ModuleType)))
"""The ids of the types that are never followed. A module is reached only as a root."""

# Test runners, mocks and logging keep a record of each call on purpose.
TOOLS = frozenset(
    {"_pytest", "pytest", "py", "pluggy", "xdist", "execnet", "coverage", "hypothesis", "freezegun", "pyfakefs"}
    | {"unittest", "mock", "logging", "loguru", "structlog", "warnings"}
)
# The standard library's own caches and tables. Each has a bound, or grows only with the program's code.
BOOKKEEPING = frozenset(
    {"builtins", "sys", "re", "linecache", "typing", "copyreg", "encodings", "inspect", "_strptime", "gc"}
    | {"importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"}
)
# These list the tasks, threads and children that have not ended. Whatever is left running is another kind's leak.
SCHEDULERS = frozenset({"asyncio", "threading", "subprocess", "multiprocessing", "concurrent"})

_BOUND = re.compile(r"(?:max_?(?:size|buffer_size|len|length|entries|items)|capacity)$", re.IGNORECASE)
_LRU_CACHE = type(functools.cache(print))
_FINALIZERS = vars(weakref.finalize)["_registry"]
_MRO, _NAMESPACE, _FLAGS, _QUALNAME = (
    vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__flags__", "__qualname__")
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_SEQUENCES = (list, tuple, collections.deque)
_FRAMES = (types.FrameType, types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)
_LEAVES = (
    *(types.ModuleType, types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType, weakref.WeakSet, weakref.WeakValueDictionary),
    *(weakref.ref, weakref.ProxyType, weakref.CallableProxyType),
)
# Attributes that are computed in C and allocate nothing, with their spellings.
_GETTERS: dict[type, dict[str, str]] = {
    BaseException: {name: f".{name}" for name in ("args", "__traceback__", "__cause__", "__context__")},
    types.TracebackType: {"tb_next": ".tb_next"},
    types.BuiltinFunctionType: {"__self__": ".__self__"},
    asyncio.Future: {"_result": ".result()", "_exception": ".exception()", "_loop": ".get_loop()"},
    asyncio.Task: {"_coro": ".get_coro()", "_fut_waiter": "._fut_waiter"},
}
_METADATA = {"__annotations__", "__orig_bases__", "__parameters__", "__slots__", "__dataclass_fields__"}
# Web frameworks keep an application's state in a dict called `_state`. These spell its keys as their users do.
_STATES = {"starlette.datastructures.State": ".{}", "aiohttp.web_app.Application": "[{!r}]"}
_LOOP_ATTRIBUTES = ("_scheduled", "_ready", "_selector", "_signal_handlers", "_default_executor")

Named = list[tuple[str, object]]


class Items(NamedTuple):
    """The contents of a container."""

    size: int
    things: Iterator[object]  # the newest first, where there is an order. It may raise RuntimeError on a change.
    is_bounded: bool = False


class References(NamedTuple):
    named: Named
    items: Items | None = None
    weak_entries: list[tuple[object, object]] | None = None  # values, each kept for as long as its key lives


Reader = Callable[[Any], References]


def reader_for(cls: type) -> Reader | None:
    """How to read the instances of `cls`. None if they keep nothing alive."""
    if inherits(cls, *_LEAVES):
        return None
    if cls is types.FunctionType:
        return _read_function
    if issubclass(cls, _FRAMES):
        return _read_frame
    if issubclass(cls, type):
        return lambda thing: References(_attributes(_NAMESPACE(thing).copy()))
    if inherits(cls, weakref.WeakKeyDictionary):
        return _read_weak_dictionary
    if inherits(cls, asyncio.BaseEventLoop):
        return _read_loop
    if cls is Context:
        return lambda context: References([(f"[{variable.name}]", value) for variable, value in context.items()])
    if cls is _LRU_CACHE:
        return _read_cache
    if cls is dict:
        return _read_dictionary
    return _Layout(cls).read


def inherits(cls: type, *bases: type) -> bool:
    """Like `issubclass`, which for an abstract base would hash `cls` and call the user's hooks."""
    return not set(map(id, bases)).isdisjoint(map(id, _MRO(cls)))


def bases_of(cls: type) -> tuple[type, ...]:
    """With itself."""
    bases: tuple[type, ...] = _MRO(cls)
    return bases


def modules_of(cls: type) -> Iterator[str]:
    """The modules that define it and its bases."""
    return map(module_of_class, _MRO(cls))


def module_of_class(cls: type) -> str:
    module = _NAMESPACE(cls).get("__module__") if _FLAGS(cls) & _HEAP_TYPE else class_name(cls).rpartition(".")[0]
    return module if type(module) is str else "builtins"


def namespace_of(module: types.ModuleType) -> dict[str, Any]:
    """Unlike `vars`, it does not load a lazy module."""
    namespace: dict[str, Any] = vars(types.ModuleType)["__dict__"].__get__(module)
    return namespace


def global_variable(module: str, name: str) -> object:
    found: Any = sys.modules.get(module)
    return namespace_of(found).get(name) if is_a(found, types.ModuleType) else None


def file_of_class(cls: type) -> str:
    file = global_variable(module_of_class(cls), "__file__")
    return file if type(file) is str else ""


def is_cache(thing: object) -> bool:
    return type(thing) is _LRU_CACHE


def declared_bound(named: Named) -> int:
    """The `maxsize` or the like among an object's attributes or a closure's variables, or 0."""
    return max([value for label, value in named if type(value) is int and _BOUND.search(label)] or [0])


def sizer(container: Any) -> Callable[[], int] | None:
    """A cheap way to read again how many items it has, if that can change."""
    for base in (dict, list, set, collections.deque):
        if is_a(container, base):
            return types.MethodType(base.__len__, container)
    if is_cache(container):
        return lambda: int(_LRU_CACHE.cache_info(container).currsize)
    if inherits(type(container), weakref.WeakKeyDictionary):
        return sizer(object.__getattribute__(container, "data"))
    return None


def registries() -> Named:
    """The standard library's lists of the threads and child processes that have not ended."""
    names = (("threading", "_active"), ("subprocess", "_active"), ("multiprocessing.process", "_children"))
    return [(f"{module}.{name}", stored(sys.modules.get(module), name)) for module, name in names]


def _attributes(namespace: dict[Any, object]) -> Named:
    return [("." + name, value) for name, value in namespace.items() if type(name) is str and name not in _METADATA]


def _state_entries(named: Named, label: str) -> Named:
    state = dict(named).get("._state")
    entries = list(itertools.islice(state.items(), 100)) if type(state) is dict else []
    names = (key if type(key) is str else stored(key, "_name") for key, _ in entries)  # aiohttp's `AppKey`
    return [(label.format(name), value) for name, (_, value) in zip(names, entries, strict=True) if type(name) is str]


def _entries(mapping: dict[object, object]) -> Iterator[object]:
    for key, value in reversed(dict.items(mapping)):
        yield value
        yield key


def _read_dictionary(mapping: dict[Any, Any]) -> References:
    if mapping is _FINALIZERS:
        return References([], None, [(entry.weakref(), entry) for entry in [*mapping.values()]])
    return References([], Items(len(mapping), _entries(mapping)))


def _read_weak_dictionary(mapping: object) -> References:
    entries = list(object.__getattribute__(mapping, "data").items())
    return References([], None, [(key(), value) for key, value in entries])


def is_plain_function(function: Any) -> bool:
    """Whether it holds nothing that can grow. Most objects in a module are such, so they get no path."""
    if function.__closure__:
        return False
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return ATOMS.issuperset(map(id, map(type, defaults))) and not _namespace_of_function(function)


def _namespace_of_function(function: Any) -> dict[str, object]:
    """Reading `__dict__` would make one for each function that has none."""
    for each in gc.get_referents(function):
        if type(each) is dict and each is not function.__globals__ and each is not function.__builtins__:
            return dict.copy(function.__dict__)
    return {}


def _read_function(function: types.FunctionType) -> References:
    named: Named = [(".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        named += [(LOCALS + name, value) for value in gc.get_referents(cell)]
    return References(named + _attributes(_namespace_of_function(function)))


def _read_frame(frame: object) -> References:
    """Variables are numbered, not named: up to Python 3.12, `f_locals` makes a copy that keeps their values alive."""
    values = [each for each in gc.get_referents(frame) if type(each) is not types.FrameType]
    values = [next(iter(gc.get_referents(each)), None) if type(each) is types.CellType else each for each in values]
    start = next((index + 1 for index, each in enumerate(values) if type(each) is types.FunctionType), 0)
    copy = values[start - 2] if start > 1 and type(values[start - 2]) is dict else None  # made by `f_locals`
    return References([(f"{LOCALS}{index}", each) for index, each in enumerate(values[start:]) if each is not copy])


def _read_loop(loop: object) -> References:
    """Up to Python 3.12, reading a loop's `__dict__` slows every later use of its attributes."""
    named: Named = []
    for name in _LOOP_ATTRIBUTES:
        try:
            named.append((f".{name}", object.__getattribute__(loop, name)))
        except AttributeError:
            continue
    return References(named)


def _read_cache(cache: Any) -> References:
    info, namespace = _LRU_CACHE.cache_info(cache), cache.__dict__
    named = _attributes(namespace.copy())
    inner = [each for each in gc.get_referents(cache) if each is not namespace]
    table = next(each for each in reversed(inner) if type(each) is dict)
    if info.maxsize is None:
        return References(named, Items(info.currsize, _entries(table)))
    # A bounded cache's table holds only links. The cache itself refers to each key and result.
    entries = (each for each in inner if each is not table and not is_a(each, type))
    return References(named, Items(info.currsize, entries, is_bounded=True))


class _Layout:
    """Reads any other object: its attributes, its slots, and the items of a built-in container that it extends."""

    def __init__(self, cls: type) -> None:
        self._getters: list[tuple[str, Callable[[Any], object]]] = []
        self._namespace: Callable[[Any], Any] | None = None
        self._container = next((base for base in (dict, set, frozenset, *_SEQUENCES) if issubclass(cls, base)), None)
        self._is_compiled = False
        self._unnamed = "._callbacks" if issubclass(cls, asyncio.Future) else None
        self._state_label: str | None = None
        for base in _MRO(cls)[:-1]:
            self._add(base)

    def _add(self, base: type) -> None:
        namespace = _NAMESPACE(base).copy()
        self._is_compiled |= _FLAGS(base) & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        self._state_label = self._state_label or _STATES.get(f"{module_of_class(base)}.{_QUALNAME(base)}")
        spellings = next((spelled for known, spelled in _GETTERS.items() if known is base), {})
        for name, descriptor in namespace.items():
            if type(descriptor) is types.MemberDescriptorType and name not in ("__dict__", "__weakref__"):
                self._getters.append((f".{name}", descriptor.__get__))
            elif type(descriptor) is types.GetSetDescriptorType and name in spellings:
                self._getters.append((spellings[name], descriptor.__get__))
        descriptor = namespace.get("__dict__")
        if self._namespace is None and issubclass(type(descriptor), _DESCRIPTORS):
            # A compiled proxy, such as wrapt's, forwards `__dict__` to the user's object.
            is_plain = str(descriptor.__doc__).startswith("dictionary for instance variables")
            if is_plain or module_of_class(base) in sys.stdlib_module_names:
                self._namespace = descriptor.__get__

    def read(self, thing: Any) -> References:
        namespace = self._namespace(thing) if self._namespace else None
        named = _attributes(dict.copy(namespace)) if type(namespace) is dict else []
        for label, getter in self._getters:
            try:
                named.append((label, getter(thing)))
            except (AttributeError, RuntimeError):  # an empty slot, or a future that was never initialised
                continue
        if self._state_label is not None:
            named = _state_entries(named, self._state_label) + named
        if self._container is not None:
            return References(named, self._items(self._container, thing))
        if not self._is_compiled:
            return References(named)
        known = {id(namespace), id(type(thing)), *(id(value) for _, value in named)}
        others = [each for each in gc.get_referents(thing) if id(each) not in known]
        if self._unnamed is not None:
            labels = (".get_context()" if type(each) is Context else self._unnamed for each in others)
            return References([*named, *zip(labels, others, strict=True)])
        return References(named, Items(len(others), reversed(others)) if others else None)

    @staticmethod
    def _items(base: Any, container: Any) -> Items:
        size = base.__len__(container)
        if base is dict:
            return Items(size, _entries(container))
        if base is list or base is collections.deque:
            is_bounded = base is not list and vars(base)["maxlen"].__get__(container) is not None
            return Items(size, base.__reversed__(container), is_bounded)
        return Items(size, base.__iter__(container))


_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
