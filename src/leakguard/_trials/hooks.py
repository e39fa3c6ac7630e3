"""What a trial process needs and Python has no public way to do."""

import atexit
import os
import subprocess
import sys
from typing import NoReturn


def interpreter_flags() -> list[str]:
    """The `-X`, `-W` and other flags that this Python was started with."""
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined, no-any-return]


def forget_exit_hooks() -> None:
    """In a forked child: leave the parent's `atexit` hooks to the parent."""
    atexit._clear()


def exit_now(status: int) -> NoReturn:
    """Run the `atexit` hooks, and wait for no thread that a trial has left."""
    try:
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
    finally:
        os._exit(status)
