"""The last moments at which a test's waits can be read, before a timeout or Ctrl-C unwinds them."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import pytest

from leakguard._core.session import Session
from leakguard._cpython import own_threads, stacks
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.peek import outwards
from leakguard._waits.hooks.threads import is_in_debugger

cpu_time = functools.partial(time.thread_time)  # a partial, which freezegun's scan of modules passes over


def hook_timeouts(patches: Patches, timed_out: Callable[[], None]) -> None:
    """Both of pytest-timeout's methods dump the stacks, once they have found that no debugger is attached."""

    def make(original: Function) -> Function:
        def dump_stacks(*args: object, **kwargs: object) -> object:
            with patches:
                timed_out()
            with own_threads.absent():  # their stacks would only distract
                return original(*args, **kwargs)

        return dump_stacks

    def apply(module: Any) -> None:
        if hasattr(module, "dump_stacks"):
            patches.wrap(module, "dump_stacks", make)

    patches.when_imported("pytest_timeout", "timeouts", apply)


def hook_ctrl_c(session: Session, interrupted: Callable[[], None]) -> None:
    """Runners answer Ctrl-C by cancelling their tasks, so pytest hears of it only when those are gone."""
    patches = session.patches

    def if_handling_ctrl_c(subject: object) -> None:
        if type(sys.exception()) is KeyboardInterrupt:
            interrupted()

    _before(patches, "asyncio.runners", "Runner._on_sigint", lambda _: interrupted())
    _before(patches, "trio._core._run", "Runner.deliver_ki", lambda _: interrupted())
    _before(patches, "anyio.from_thread", "BlockingPortal.call", if_handling_ctrl_c)

    def hook_loop(cls: type) -> None:
        """anyio's test runner runs its loop once more."""
        name = "_check_running" if hasattr(cls, "_check_running") else "run_until_complete"
        patches.before(cls, name, if_handling_ctrl_c)

    session.loops.each_class(hook_loop)


def _before(patches: Patches, module: str, path: str, hook: Callable[[Any], None]) -> None:
    """If the function has been renamed, the report only comes later and says less."""

    def apply(owner: Any) -> None:
        *classes, name = path.split(".")
        owner = getattr(owner, classes[0], None) if classes else owner
        if hasattr(owner, name):
            patches.before(owner, name, hook)

    patches.when_imported(module, "hangs", apply)


def hook_lost_errors(patches: Patches, loop_class: type, lost: Callable[[BaseException], None]) -> None:
    """A crashed task that nobody holds is freed at once, and only tells its loop."""

    def handled(result: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        context = args[1] if len(args) > 1 else kwargs.get("context")
        if type(context) is dict and isinstance(error := context.get("exception"), Exception):
            lost(error)

    patches.after(loop_class, "call_exception_handler", handled)


def is_debugging() -> bool:
    return any(is_in_debugger(outwards(frame)) for frame in stacks.of_other_threads().values())


def spare_threads(config: pytest.Config) -> int:
    """`faulthandler_timeout` keeps a native thread, which only prints."""
    try:
        return int(float(config.getini("faulthandler_timeout") or 0) > 0)
    except ValueError:  # that plugin is off
        return 0
