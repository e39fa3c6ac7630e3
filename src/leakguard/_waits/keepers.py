"""Why a task that nothing can wake may not be stuck: another task may cancel it, or it keeps a server open."""

import asyncio
import collections
import gc
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from leakguard._cpython import names
from leakguard._cpython.places import variables
from leakguard._cpython.real import running_loop
from leakguard._cpython.tasks import current_task
from leakguard._waits import wait
from leakguard._waits.hooks import tasks
from leakguard._waits.hooks.frames import has_base, is_plumbing, values_of
from leakguard._waits.reach import Reach, attributes_of, is_boundary

_COLLECTIONS = (list, set, frozenset, dict, collections.deque)
_CONNECTIONS = ("BaseTransport", "UVBaseTransport", "BaseProtocol", "StreamReader", "StreamWriter")
_MOST_OBJECTS = 300  # near one task's variables
_MOST_REACHED = 5000


def kept_by(task: Any, candidates: Collection[int]) -> Iterator[int]:
    """The ids of the candidates that `task` waits for, or holds in a variable and not through a collection.

    An attribute of a variable counts if the task's code may cancel something.
    """
    if (loop := running_loop()) is not None and task is current_task(loop):
        return  # it is the one that asks, as at the end of a block
    chain = tasks.chain_of(task)
    if tasks.is_running(chain):  # the collector does not see the variables of a running frame
        frame = names.frame_of(chain[0])
        awaited, values = [], list(variables(frame).values()) if frame is not None else []
    else:
        awaited = list(tasks.wait_of(task, chain).awaited)
        values = [value for each in chain if not is_plumbing(names.code_of(each)) for value in values_of(each)]
    direct = [*awaited, *values, *(each for value in values for each in tasks.completing_in(value))]
    direct += [each for value in values if tasks.is_future(value) for each in tasks.wait_on_future(value).awaited]
    direct += [value.__self__ for value in values if type(value) is types.BuiltinFunctionType]  # `task.cancel`
    yield from (id(each) for each in direct if id(each) in candidates)
    near = [id(each) for each in _near(values, 3, lambda each: False) if id(each) in candidates]
    if near and Reach(_MOST_REACHED).add([*chain, *values]).cancels:
        yield from near


def is_serving(task: Any) -> bool:
    """Whether it waits for an event or a bare future, has an open server at hand, and handles no connection."""
    chain = tasks.chain_of(task)
    if tasks.wait_of(task, chain).primitive not in (wait.FUTURE, wait.EVENT):
        return False
    values = [value for each in chain for value in values_of(each)]
    values += [value.__self__ for value in values if type(value) is types.MethodType]  # `async with server`
    if any(map(_is_connection, values)):
        return False
    return any(map(_is_open_server, _near(values, 5, _is_connection, in_lists=True)))


def _is_connection(thing: object) -> bool:
    return has_base(thing, *_CONNECTIONS)


def _is_open_server(thing: Any) -> bool:
    module = str(type(thing).__module__).partition(".")[0]
    if names.is_a(thing, asyncio.Server) or (module in ("uvloop", "winloop") and has_base(thing, "Server")):
        return bool(thing.sockets)
    return module in ("grpc", "http", "socketserver") and has_base(thing, "Server", "BaseServer")


def _near(
    values: Iterable[Any], depth: int, is_closed: Callable[[object], bool], *, in_lists: bool = False
) -> Iterator[Any]:
    """The values and their attributes, so many steps deep."""
    level, seen = list(values), set()
    for _ in range(depth):
        following: list[Any] = []
        for each in level[:_MOST_OBJECTS]:
            if id(each) in seen:
                continue
            seen.add(id(each))
            yield each
            if type(each) is types.FunctionType:
                following += gc.get_referents(*each.__closure__ or ())
            elif type(each) in _COLLECTIONS:
                following += each if in_lists and type(each) is list else ()
            elif not (is_boundary(each) or names.is_coroutine(each) or is_closed(each)):
                following += _attribute_values(each)
        level = following


def _attribute_values(thing: object) -> list[Any]:
    """Read through the collector, since asking for `__dict__` slows the object. It shows the values, or that dict."""
    parts = gc.get_referents(thing)[:_MOST_OBJECTS]
    others = [part for part in parts if not names.is_a(part, type)]
    if len(others) == 1 and type(others[0]) is dict:  # either that, or its only attribute: the object will tell
        return [*attributes.values()] if (attributes := attributes_of(thing)) is not None else []
    return others
