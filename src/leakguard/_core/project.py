"""Which files are the project's own code."""

import contextlib
import importlib.metadata
import os
from pathlib import Path

from leakguard._core.frames import OwnCode


def own_code(root: Path) -> OwnCode:
    """What lies under `root`, and the distribution that its pyproject.toml names, wherever that is installed."""
    files: frozenset[str] = frozenset()
    # A project need not have the file, name a distribution in it, or be installed.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, importlib.metadata.PackageNotFoundError):
        text = (root / "pyproject.toml").read_text("utf-8-sig")
        import tomllib

        settings = tomllib.loads(text)
        name = settings.get("project", {}).get("name") or settings["tool"]["poetry"]["name"]
        files = frozenset(os.path.abspath(file.locate()) for file in importlib.metadata.files(name) or ())
    return OwnCode(str(root), files)
