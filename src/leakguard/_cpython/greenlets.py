"""Under gevent's patches a thread is a greenlet. It shows no frame, and runs only while this one yields."""

import sys

from leakguard._cpython.real import Real


def are_threads() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def pause(seconds: float) -> None:
    """Let the other threads run."""
    if seconds and are_threads():
        sys.modules["gevent"].sleep(seconds)
    else:
        Real.sleep(seconds)
