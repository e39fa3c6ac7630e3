"""Find the asyncio tasks, threads and child processes that nobody stopped.

Importing this package patches nothing and imports no pytest.

PYTEST_DONT_REWRITE: without this word, `-p leakguard` warns if the package is already imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from leakguard._frontends.blocks import LeakError, find_leaks, no_leaks
    from leakguard._frontends.snapshots import snapshot
    from leakguard._frontends.wait_report import explain
    from leakguard._model import Leak
    from leakguard._monitor.monitor import Monitor
    from leakguard._monitor.site import Site

__all__ = ["Leak", "LeakError", "Monitor", "Site", "explain", "find_leaks", "no_leaks", "snapshot"]

# Makes `-p leakguard` work even where pytest's autoloading is off.
pytest_plugins = ["leakguard._frontends.pytest.options"]

_HOMES = {
    "Leak": "_model",
    "LeakError": "_frontends.blocks",
    "Monitor": "_monitor.monitor",
    "Site": "_monitor.site",
    "explain": "_frontends.wait_report",
    "find_leaks": "_frontends.blocks",
    "no_leaks": "_frontends.blocks",
    "snapshot": "_frontends.snapshots",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("metrics", "samples", "service", "testing"):
            return import_module(f"leakguard.{name}")
        if name in _HOMES:
            return getattr(import_module(f"leakguard.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'leakguard' has no attribute {name!r}")
