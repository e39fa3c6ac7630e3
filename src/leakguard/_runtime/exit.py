"""What the interpreter waits for as it exits."""

import atexit
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

_THREADING: dict[str, Any] = vars(threading)
exit_now = os._exit


class _Forgetful(set[object]):
    def add(self, element: object) -> None:
        pass


def replace_shutdown(replacement: Callable[[Callable[[], None]], None]) -> None:
    """At exit, call `replacement(begin)` in place of the join of all threads. `begin` does the rest of that step."""
    original, pid = _THREADING["_shutdown"], os.getpid()  # the interpreter looks it up by name as it exits

    def begin() -> None:
        _THREADING["_thread_shutdown"], _THREADING["_shutdown_locks"] = lambda: None, _Forgetful()
        original()

    _THREADING["_shutdown"] = lambda: replacement(begin) if os.getpid() == pid else original()


def forget_worker(thread: object) -> None:
    """Keep `concurrent.futures` from joining it."""
    getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {}).pop(thread, None)


def forget_process(process: object) -> None:
    """Keep `multiprocessing` from joining it."""
    vars(multiprocessing.process)["_children"].discard(process)


def run_exit_hooks() -> None:
    atexit._run_exitfuncs()
