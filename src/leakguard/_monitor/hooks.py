"""The monitor's uses of private names: where a worker process begins, how a task failed, and what a loop runs next."""

import collections
import gc
import os
import sys
from asyncio import BaseEventLoop
from collections.abc import Callable
from typing import Any

from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.places import Place, module_of
from leakguard._cpython.tasks import is_task

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC in Linux's sched.h


def hook_spawn(patches: Patches, function: Function, *args: object) -> None:
    """Call `function(*args)` in each process that multiprocessing spawns, or has its fork server make.

    A worker first unpickles its preparation data, and ignores the keys that it does not know.
    """

    class Call:
        def __reduce__(self) -> tuple[object, ...]:
            return function, args

    def hook(spawn: object) -> None:
        patches.after(spawn, "get_preparation_data", lambda data, args, kwargs: data.update(leakguard=Call()))

    patches.when_imported("multiprocessing.spawn", "spawned workers", hook)


def hook_fork(function: Callable[[], None]) -> None:
    """Call `function` in each forked child, for good.

    `subprocess` with a `preexec_fn`, and uvloop, also run the fork handlers just before an `exec`. Those are left out.
    """

    def forked() -> None:
        forker = sys._getframe().f_back
        used = forker.f_code.co_names if forker else ()
        if "fork" in used or not any(name.startswith(("subprocess_", "_fork_exec")) for name in used):
            function()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=forked)


def is_plain_fork(pid: int) -> bool:
    """Whether Linux says that the process has run no `exec` since its fork. psutil does not give these flags."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return bool(int(stat.read().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False


def unretrieved_error(future: Any) -> Exception | None:
    """Reading it here does not count as retrieving it."""
    error = future._exception if future._log_traceback else None
    return error if issubclass(type(error), Exception) else None  # SystemExit comes out of the loop instead


def traceback_of(error: BaseException) -> list[Place]:
    """Outermost first. An exception's class may override the attribute."""
    trace, places = vars(BaseException)["__traceback__"].__get__(error), []
    while trace is not None:
        places.append(Place(trace.tb_frame.f_code, trace.tb_lasti, module_of(trace.tb_frame)))
        trace = trace.tb_next
    return places


def hook_unretrieved(patches: Patches, cls: type, destroyed: Callable[[Any, Exception], None]) -> None:
    """Call `destroyed(task, error)` when a loop of this class is told that nobody retrieved a task's exception."""

    def make(original: Function) -> Function:
        def call_exception_handler(loop: object, context: Any) -> object:
            __tracebackhide__ = True
            with patches:
                if patches.active and type(context) is dict and type(message := context.get("message")) is str:
                    task, error = context.get("future"), context.get("exception")
                    if message.endswith("exception was never retrieved") and issubclass(type(error), Exception):
                        while task is not None and not is_task(task):  # `gather` passes on its child's exception
                            children = getattr(task, "_children", ())
                            task = next((each for each in children if each._exception is error), None)
                        if task is not None:
                            destroyed(task, error)  # type: ignore[arg-type]
            return original(loop, context)

        return call_exception_handler

    patches.wrap(cls, "call_exception_handler", make)


def hook_trio_spawns(patches: Patches, spawning: Callable[[Any], None]) -> None:
    """Call `spawning` with the runner whenever trio starts a task, the first of a run included."""
    patches.when_imported(
        "trio._core._run", "steps that hold trio's loop", lambda run: patches.before(run.Runner, "spawn_impl", spawning)
    )


def next_callback_id(loop: Any) -> int:
    """The id of the first handle in the loop's ready queue, or 0. uvloop shows that queue only to the collector."""
    held = [getattr(loop, "_ready", None)] if isinstance(loop, BaseEventLoop) else gc.get_referents(loop)
    queue = next((each for each in held if type(each) is collections.deque), ())
    try:
        return id(queue[0])  # type: ignore[misc]
    except IndexError:
        return 0


def thread_running(loop: object) -> int | None:
    """uvloop does not say."""
    return getattr(loop, "_thread_id", None)
