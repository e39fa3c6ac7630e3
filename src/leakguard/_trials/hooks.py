"""What a trial process needs and Python has no public way to do."""

import atexit
import contextlib
import os
import subprocess
from collections.abc import Iterator

exit_now = os._exit


def interpreter_flags() -> list[str]:
    """The `-X`, `-W` and other flags that this Python was started with."""
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined, no-any-return]


@contextlib.contextmanager
def own_exit_hooks() -> Iterator[None]:
    """In a forked child: run the `atexit` hooks that the block registers, and leave the parent's to the parent."""
    atexit._clear()
    try:
        yield
    finally:
        atexit._run_exitfuncs()
