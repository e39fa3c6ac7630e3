"""Where a worker process can be met as it begins."""

import os
import sys
from collections.abc import Callable

from leakguard._cpython.patches import Function, Patches


def hook_spawn(patches: Patches, function: Function, *args: object) -> None:
    """Call `function(*args)` in each process that multiprocessing spawns, or has its fork server make.

    A worker first unpickles its preparation data, and passes over the keys that it does not know.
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
