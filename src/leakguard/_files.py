"""Reads and writes files so that a failure loses nothing."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

_LOCK_TIMEOUT = 120
_LOCKED = ".leakguard-"  # the prefix of temporary files that are written inside `locked`
# Refused by name, since such a file may be empty or not there yet.
CODE = (".py", ".pyi", ".pyx", ".ipynb", ".ini", ".cfg", ".yaml", ".yml")


def is_code(path: Path, suffixes: tuple[str, ...] = CODE) -> bool:
    """Whether its name, or that of what it links to, is a source or configuration file's, or a node id."""
    names = (os.fspath(path), os.path.realpath(path))
    return any(name.partition("::")[0].lower().endswith(suffixes) for name in names)


def read_at_most(path: Path, limit: int) -> bytes | None:
    """The file's bytes, or None if it holds more than `limit`."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            return None
        data = file.read(limit + 1)  # a pipe has no size
    return data if len(data) <= limit else None


def is_stream(path: Path) -> bool:
    """A pipe, a device, or one of this process's descriptors, which a shell may have pointed at any file."""
    is_descriptor = path.as_posix() in ("/dev/stdout", "/dev/stderr") or path.parent.as_posix() == "/dev/fd"
    return is_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


def check_folder(path: Path) -> None:
    """Raise OSError unless a file can be made at `path`. It makes one, since modes miss ACLs and read-only mounts."""
    import tempfile

    tempfile.TemporaryFile(dir=next(parent for parent in _real(path).parents if parent.exists())).close()


def replace_file(
    path: Path, data: bytes, last_check: Callable[[], None] = lambda: None, *, prefix: str = _LOCKED
) -> None:
    """Replace `path` in one step, keeping its owner, its mode and any link to it.

    The old file stays whole if the write fails, or if `last_check` raises just before that step.
    A caller that is not inside `locked` gives the temporary file a `prefix` of its own.
    """
    if is_stream(path):
        with path.open("ab") as file:
            file.write(data)
        return
    path = _real(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{prefix}{os.urandom(8).hex()}.tmp")  # containers share pids
    try:
        with temporary.open("xb") as file:
            if path.exists():
                _copy_owner(path, temporary)
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        last_check()
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _copy_owner(source: Path, target: Path) -> None:
    """Only root may give a file away, but anyone may pass it to a group of theirs."""
    if hasattr(os, "chown"):
        status = source.stat()
        for user, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(target, user, group)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep this user's other leakguard processes from rewriting a file in `path`'s folder.

    Any temporary file there is then from a killed rewrite, and is removed. The lock lies outside the project.
    """
    import hashlib
    import tempfile

    import filelock

    user = os.getuid() if hasattr(os, "getuid") else ""  # one user cannot open another's lock
    folder = _real(path).parent
    name = f"leakguard-{user}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.lock"
    with filelock.FileLock(Path(tempfile.gettempdir(), name), timeout=_LOCK_TIMEOUT):
        for leftover in folder.glob(f"{_LOCKED}{'[0-9a-f]' * 16}.tmp"):
            with contextlib.suppress(OSError):
                leftover.unlink()
        yield


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
