"""Event loops: where they can be seen to run, sweep and close, and what they have yet to do."""

import asyncio
import collections
import gc
import inspect
import sys
from asyncio import BaseEventLoop, Handle  # bound now, since tests mock the package's names
from asyncio.selector_events import BaseSelectorEventLoop
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from leakguard._cpython import names, stacks
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import USER, module_of, role_of

Loop = asyncio.AbstractEventLoop
Callback = tuple[object, tuple[object, ...]]  # with its arguments
COMPILED = ("uvloop", "winloop")
RUNNER_SWEEP = "asyncio.runners._cancel_all_tasks"
_STEPS = ("builtin_function_or_method", "TaskStepMethWrapper")  # a task's next step, or such as `set.discard`


def hook_asyncio(patches: Patches, running: Function, closing: Function) -> None:
    # Not on their base: they close the loop's self-pipe before they call it, and then it cannot be run.
    patches.before(BaseSelectorEventLoop, "close", closing)
    if sys.platform == "win32":
        patches.before(asyncio.proactor_events.BaseProactorEventLoop, "close", closing)
    patches.before(BaseEventLoop, "_check_running", running)


def hook_runner(patches: Patches, sweep: Callable[[Function], Function]) -> None:
    patches.wrap(asyncio.runners, "_cancel_all_tasks", sweep)


def hook_other(patches: Patches, cls: type, running: Function, closing: Function) -> None:
    """For a loop class that is not asyncio's. A compiled loop has no frames, so this `run_forever` marks its place."""

    def make(original: Function) -> Function:
        def run_forever(loop: Loop) -> object:
            __tracebackhide__ = True
            with patches:
                running(loop)
            return original(loop)

        return run_forever

    patches.wrap(cls, "run_forever", make)
    patches.before(cls, "run_until_complete", running)
    patches.before(cls, "close", closing)


def hook_tornado(patches: Patches, sweep: Callable[[Loop, Callable[[], object]], None]) -> None:
    def make(original: Function) -> Function:
        def tear_down(case: Any) -> None:
            __tracebackhide__ = True
            loop = getattr(getattr(case, "io_loop", None), "asyncio_loop", None)
            if loop is None:
                original(case)
            else:
                sweep(loop, lambda: original(case))

        return tear_down

    patches.when_imported(
        "tornado.testing", "Tornado's tasks", lambda module: patches.wrap(module.AsyncTestCase, "tearDown", make)
    )


def hook_aiohttp(patches: Patches, sweep: Callable[[Function], Function]) -> None:
    patches.when_imported(
        "aiohttp.web", "aiohttp.web.run_app's tasks", lambda web: patches.wrap(web, "_cancel_tasks", sweep)
    )


def is_runners_close(frame: FrameType | None) -> bool:
    """Whether `asyncio.Runner` is closing its loop from about here, and so has just swept it."""
    while frame is not None and frame.f_code.co_name in ("close", "patched"):
        if frame.f_code is getattr(asyncio.Runner.close, "__code__", None):
            return True
        frame = frame.f_back
    return False


def is_idle(loop: Loop) -> bool:
    try:
        return not (loop.is_running() or loop.is_closed())
    except AttributeError:  # its constructor failed
        return False


def run_once(loop: Loop) -> bool:
    """Run one iteration of an idle loop. False if it cannot be run."""
    if not is_idle(loop):
        return False
    try:
        loop.stop()
        loop.run_forever()
    except SystemExit:
        pass  # a suspect ended by raising it, which is noted like any other exception
    except Exception:  # a loop that is only partly real, as tests of loops make
        return False
    return True


def runs_unseen(loop: Loop) -> bool:
    """Whether it can run without passing our hook, as under nest_asyncio."""
    return any("_check_running" in vars(cls) for cls in type(loop).__mro__ if cls is not BaseEventLoop)


def _queue(loop: Any) -> "collections.deque[Any] | None":
    if isinstance(loop, BaseEventLoop):
        return getattr(loop, "_ready", None)
    # uvloop shows its queue and its handles only to the collector.
    held = gc.get_referents(loop) if is_compiled(loop) else ()
    return next((each for each in held if type(each) is collections.deque), None)


def is_compiled(loop: object) -> bool:
    return not isinstance(loop, BaseEventLoop) and any(cls.__module__ in COMPILED for cls in type(loop).__mro__)


def is_busy(loop: object) -> bool | None:
    """Whether it has ready callbacks. None if it does not show."""
    queue = _queue(loop)
    return None if queue is None else bool(queue)


class Wrapper:
    """A base for what a kind schedules in place of a callback. Readers of a loop's queue see through it."""

    __slots__ = ()
    __wrapped__: Any


def parts_of(handle: object) -> list[Any]:
    """What one of uvloop's handles holds."""
    parts = gc.get_referents(handle)
    return [part.__wrapped__ if names.is_a(part, Wrapper) else part for part in parts]


def ready_callbacks(loop: object) -> Iterator[Callback]:
    """What the next iteration would run, apart from tasks' steps and built-ins."""
    for handle in list(_queue(loop) or ()):
        if names.is_a(handle, Handle):
            callback, args = handle._callback, handle._args
        else:  # uvloop's holds its loop, context, callback and arguments
            parts = [part for part in parts_of(handle) if part is not loop and not names.is_a(part, type)]
            callback, args = parts[1:3] if type(handle).__name__ == "Handle" and len(parts) > 2 else (len, ())
        if type(callback).__name__ not in _STEPS:
            yield callback, args if type(args) is tuple else ()


def waits_only_for_timers(loop: Any) -> bool:
    """Whether it watches no descriptor but the one by which other threads wake it. In doubt, no."""
    if is_compiled(loop):
        return _is_libuv_idle(loop)
    return names.is_a(loop, BaseSelectorEventLoop) and len(loop._selector.get_map()) == 1


def libuv_activity(loop: Any) -> int | None:
    """How many handles and requests can wake one of uvloop's loops. Each timer is one. None if it does not show."""
    pointer_of = getattr(sys.modules.get("uvloop.loop"), "libuv_get_loop_t_ptr", None)
    if pointer_of is None:
        return None
    import ctypes

    unpack = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = unpack(("PyCapsule_GetPointer", ctypes.pythonapi))(pointer_of(loop), None)
    word = ctypes.sizeof(ctypes.c_void_p)  # uv_loop_t begins: data, active_handles, two queue links, active_reqs
    return sum(ctypes.c_uint.from_address(address + offset * word).value for offset in (1, 4))


def _is_libuv_idle(loop: Any) -> bool:
    """Beside its timers, an idle loop has just the handle for other threads."""
    sets = (held for held in gc.get_referents(loop) if type(held) is set)
    timers = sum(type(each).__name__ == "TimerHandle" for held in sets for each in [*held])
    return not loop.is_running() and libuv_activity(loop) == 1 + timers


def callback_behind(callback: Any, args: tuple[Any, ...]) -> names.Target:
    """What a timer will call. Tornado passes each callback through trampolines of its own."""
    target = names.of_callable(callback, args)
    if target.function == "tornado.ioloop.IOLoop._run_callback" and args:
        target = names.of_callable(args[0])
    if target.function == "tornado.ioloop.PeriodicCallback._run":
        return names.of_callable(names.stored(target.bound_to, "callback"))
    return target


def is_scheduled(handle: Any, loop: Loop) -> bool:
    """Whether a timer that nobody has cancelled has yet to run."""
    return bool(handle._scheduled if hasattr(handle, "_scheduled") else handle.when() > loop.time())


def is_in_callback(ident: int) -> bool:
    """Whether the thread's loop is awake, and in no task."""
    inside = False
    for frame in reversed(stacks.of_thread(ident)):
        if frame.f_code.co_flags & inspect.CO_COROUTINE or module_of(frame) == "selectors":
            return False
        if frame.f_code.co_name == "_run_once":
            return True
        if module_of(frame) == __name__:  # uvloop is compiled, so our hook is its only frame
            break
        inside = inside or role_of(frame) == USER
    return inside


def makes_waker(frame: FrameType | None) -> bool:
    """Whether the socket that is being made here is one of a pair that wakes a loop, and is closed with it."""
    paired = False
    while frame is not None and module_of(frame) == "socket":  # Windows makes a pair through `accept`
        paired, frame = paired or "socketpair" in frame.f_code.co_name, frame.f_back
    makers = ("asyncio.selector_events", "asyncio.proactor_events", "trio._core._wakeup_socketpair")
    return paired and frame is not None and module_of(frame) in makers
