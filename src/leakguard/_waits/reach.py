"""Estimates what some code could touch if it ran on: the objects that it can name, and the methods that it names.

It starts from variables and callbacks. On the objects of users and libraries it follows only the attributes and
methods whose names some reached code uses. On containers and the standard library's objects it follows everything.
"""

import asyncio
import collections
import contextvars
import gc
import logging
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from leakguard._cpython import loops, names
from leakguard._cpython.places import USER, role
from leakguard._waits.hooks import tasks
from leakguard._waits.hooks.frames import bases_of, values_of

_ATOMS = (str, bytes, int, float, bool, types.NoneType, types.CodeType, types.FrameType, types.TracebackType)
_SHARED = (asyncio.AbstractEventLoop, logging.Logger, logging.Handler, types.ModuleType, type)
_FUNCTIONS = (types.MethodType, types.BuiltinFunctionType, types.MethodDescriptorType)
# Python or a loop calls these, though no code names them.
_IMPLICIT = {f"__{name}__" for name in ("call", "enter", "exit", "aenter", "aexit", "await", "iter", "next", "aiter")}
_IMPLICIT |= {f"__{name}__" for name in ("anext", "init", "getattr", "getitem", "setitem", "delitem", "wrapped")}
_IMPLICIT |= {"data_received", "datagram_received", "eof_received", "connection_made", "connection_lost"}
_IMPLICIT |= {"buffer_updated", "pipe_data_received", "process_exited", "resume_writing"}


def is_boundary(thing: object) -> bool:
    """Whether a walk stops at it: to hold a task, a future or a loop is not to hold all that it refers to."""
    cls = type(thing)
    return cls in _ATOMS or issubclass(cls, (*_SHARED, contextvars.Context)) or _is_handle(thing)


def _is_handle(thing: object) -> bool:
    return tasks.is_future(thing) or tasks.is_trios(thing)


class CodeReach:
    """`objects` is by id. `verbs` are the names that the reached code of users and libraries uses."""

    def __init__(self, limit: int, pause: Callable[[], None] = lambda: None, closed: Collection[int] = ()) -> None:
        """The objects whose ids are in `closed` are noted, but not entered."""
        self._closed = closed
        self.objects: dict[int, Any] = {}
        self.verbs: set[str] = set()
        self.stops_a_loop = False
        self.is_complete = True  # False if it stopped at the limit
        self._limit, self._pause = limit, pause
        self._queue: collections.deque[Any] = collections.deque()
        self._unnamed: dict[str, list[Any]] = collections.defaultdict(list)  # attributes, until code names them
        self._classes: dict[int, bool] = {}  # by id: whether it is a user's or a library's

    @property
    def cancels(self) -> bool:
        return any("cancel" in verb.lower().replace("cancelled", "") for verb in self.verbs) or not (
            self.verbs.isdisjoint({"reschedule", "deadline", "relative_deadline"})
        )

    def add(self, values: Iterable[Any], frames: Iterable[types.FrameType] = ()) -> "CodeReach":
        """Only the code and globals of `frames` are read."""
        for frame in frames:
            self._read_code(frame.f_code, frame.f_globals)
        self._queue += values
        while self._queue:
            thing = self._queue.popleft()
            if type(thing) in _ATOMS or id(thing) in self.objects:
                continue
            if len(self.objects) >= self._limit:
                self.is_complete = False
                self._queue.clear()
                break
            self.objects[id(thing)] = thing
            if len(self.objects) % 64 == 0:
                self._pause()
            if id(thing) not in self._closed:
                self._visit(thing)
        return self

    def _visit(self, thing: Any) -> None:
        cls = type(thing)
        if cls is types.FunctionType:
            self._offer(thing.__dict__)
            if not self._read_code(thing.__code__, thing.__globals__):
                self._name([thing.__name__])  # it was passed as a callback, as `Lock.release` may be
            if not _is_ours(thing.__globals__.get("__name__")):
                self._queue += (thing.__closure__, thing.__defaults__, thing.__kwdefaults__)
        elif cls in _FUNCTIONS:
            name, bound_to = getattr(thing, "__name__", None), getattr(thing, "__self__", None)
            self._name([name] if type(name) is str else [])
            self.stops_a_loop |= name == "stop" and names.is_a(bound_to, loops.Loop)
            self._queue += (bound_to, getattr(thing, "__func__", None))
        elif names.is_coroutine(thing):
            if (frame := names.frame_of(thing)) is not None:
                self._read_code(frame.f_code, frame.f_globals)
            self._queue += values_of(thing)
        elif issubclass(cls, weakref.ref):
            self._queue += (weakref.ref.__call__(thing), *gc.get_referents(thing))
        elif issubclass(cls, types.ModuleType):
            if self._is_users_module(names.stored(thing, "__name__")):
                self._offer(attributes_of(thing))
        elif issubclass(cls, type):
            for base in bases_of(thing):
                self._is_users_class(base)
        elif tasks.is_future(thing) and thing.done():
            self._queue += gc.get_referents(thing)  # its result
        elif tasks.is_future(thing) and not tasks.is_task(thing):
            self._queue += (each for each in tasks.callbacks_of(thing) if not tasks.is_wakeup(each))
        elif names.is_a(thing, loops.Wrapper):
            self._queue.append(thing.__wrapped__)
        elif not (is_boundary(thing) or _is_ours(vars(cls).get("__module__"))):
            self._visit_instance(thing)

    def _visit_instance(self, thing: Any) -> None:
        bases = bases_of(type(thing))[:-1]
        are_users = [self._is_users_class(base) for base in bases]
        is_simple = bases and all(are_users) and not any({"__slots__", "__getattr__"} & vars(b).keys() for b in bases)
        if is_simple and (attributes := attributes_of(thing)) is not None:
            self._offer(attributes)
        else:
            self._queue += gc.get_referents(thing)[: self._limit + 1]

    def _is_users_class(self, cls: type) -> bool:
        """The first question about such a class also offers its methods."""
        if id(cls) not in self._classes:
            self._classes[id(cls)] = is_users = self._is_users_module(vars(cls).get("__module__"))
            if is_users:
                self._offer(vars(cls))
        return self._classes[id(cls)]

    @staticmethod
    def _is_users_module(name: object) -> bool:
        if type(name) is not str or name in sys.builtin_module_names:
            return False
        file = names.stored(sys.modules.get(name), "__file__")
        return type(file) is not str or _is_users(file, name)

    def _offer(self, namespace: Any) -> None:
        for name, value in list(namespace.items()) if type(namespace) in (dict, types.MappingProxyType) else ():
            if name in self.verbs or name in _IMPLICIT:
                self._queue.append(value)
            elif type(value) not in _ATOMS:
                self._unnamed[name].append(value)

    def _read_code(self, code: types.CodeType, its_globals: dict[str, Any]) -> bool:
        """False if it is plumbing, whose names say nothing about its caller."""
        if not _is_users(code.co_filename, str(its_globals.get("__name__"))):
            return False
        used = list(_names_in(code))
        if "stop" in used:
            self.stops_a_loop |= any("loop" in name.lower() for name in (*used, *code.co_varnames, *code.co_freevars))
        self._name(used)
        self._queue += map(its_globals.get, used)
        self._queue += map(sys.modules.get, used)  # it may import them itself
        return True

    def _name(self, used: Iterable[str]) -> None:
        for name in used:
            if name not in self.verbs:
                self.verbs.add(name)
                self._queue += self._unnamed.pop(name, ())


def _is_users(file: str, module: str) -> bool:
    return role(file, module) == USER or module.startswith("leakguard.service")


def _is_ours(module: object) -> bool:
    """Our patches and records refer to the whole session, and act on nothing of the user's."""
    return type(module) is str and module.startswith("leakguard._")


def attributes_of(thing: object) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if type(found) is dict else None


def _names_in(code: types.CodeType) -> Iterable[str]:
    """With its strings, which it may pass to `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _names_in(constant)
        elif type(constant) is str and constant.isidentifier():
            yield constant
