"""Sees files, sqlite3 connections and temporary paths being made, and being dropped while they are open.

Nothing here keeps one alive, since a program may rely on a dropped file being flushed and closed.
"""

import builtins
import contextlib
import functools
import gc
import io
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, Protocol

from leakguard._cpython import names
from leakguard._cpython.patches import Function, Patches
from leakguard._cpython.real import Real, getframe

_BUFFERS = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_TEXT, _RAW, _TEXT_ENCODING = io.TextIOWrapper, io.FileIO, io.text_encoding
_CACHE = type(functools.cache(len))


class FileListener(Protocol):
    def file_opened(self, raw: io.FileIO, caller: FrameType | None) -> None: ...
    def file_dropped(self, raw: io.FileIO) -> None: ...
    def path_made(self, path: str | bytes, descriptor: int | None, caller: FrameType | None) -> None: ...
    def path_dropped(self, path: str | bytes) -> None: ...
    def connected(self, connection: object, database: object, caller: FrameType | None) -> None: ...


class Disk:
    """The real file system. Kept in a class, and taken from `posix`, where fakes and guards do not reach."""

    lstat: Callable[[Any], os.stat_result] = sys.modules[os.name].lstat
    fstat: Callable[[int], os.stat_result] = sys.modules[os.name].fstat
    join = staticmethod(os.path.join)
    decode = staticmethod(os.fsdecode)

    @staticmethod
    def status(file: str | int) -> os.stat_result | None:
        try:
            return Disk.fstat(file) if isinstance(file, int) else Disk.lstat(file)
        except (OSError, ValueError):
            return None

    @staticmethod
    def absolute(path: str | bytes) -> str:
        with contextlib.suppress(OSError):  # the working folder has been removed
            return Disk.join(Real.getcwd(), Disk.decode(path))
        return Disk.decode(path)


class _WatchedBuiltin:
    """Stands in for a built-in function, and calls `hook(result, args, kwargs, caller)` after it.

    A Python function would not do. It would bind as a method when it is stored in a class, and a built-in does not.
    """

    def __init__(self, patches: Patches, original: Function, hook: Function) -> None:
        self._patches, self._hook = patches, hook
        self.__wrapped__, self.__module__, self.__doc__ = original, original.__module__, original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> object:
        try:
            if sys.flags.warn_default_encoding and self.__name__ == "open" and _lacks_encoding(*args[1:], **kwargs):
                kwargs["encoding"] = _TEXT_ENCODING(None, 2)  # so that its warning names the caller's line
            result = self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            BaseException.with_traceback(error, None if error.__traceback__ is None else error.__traceback__.tb_next)
            raise  # without our frame
        if self._patches.active:
            with self._patches:
                self._hook(result, args, kwargs, getframe().f_back)
        return result

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """pyfakefs replaces an imported `open` only if it is a function. Otherwise it would reach the real disk."""
        return BuiltinFunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> str:
        return self.__wrapped__.__name__

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _lacks_encoding(mode: object = "r", buffering: object = -1, /, *rest: object, **kwargs: object) -> bool:
    return not rest and kwargs.get("encoding") is None and "b" not in str(kwargs.get("mode", mode))


def _replace(patches: Patches, modules: list[ModuleType], name: str, hook: Function) -> None:
    """Each function gets one stand-in under all its names, so that `io.open is open` holds, and so it pickles."""
    stand_ins: dict[int, object] = {}
    for module in modules:
        original = getattr(module, name)
        if callable(original) and type(original).__module__ != "unittest.mock":
            patches.put(module, name, stand_ins.setdefault(id(original), _WatchedBuiltin(patches, original, hook)))


def install(patches: Patches, listener: FileListener) -> None:
    def opened(file: object, args: object, kwargs: object, caller: FrameType | None) -> None:
        if (raw := raw_of(file)) is not None and not raw.closed and raw.closefd:
            listener.file_opened(raw, caller)

    def connected(connection: object, args: Any, kwargs: Any, caller: FrameType | None) -> None:
        listener.connected(connection, args[0] if args else kwargs.get("database"), caller)

    def hook_sqlite(sqlite3: Any) -> None:
        if type(sqlite3.connect) is BuiltinFunctionType:
            _check_statement_cache(sqlite3.Connection)
        _replace(patches, [sqlite3, sqlite3.dbapi2, sys.modules["_sqlite3"]], "connect", connected)

    _replace(patches, [builtins, sys.modules["io"], sys.modules["_io"]], "open", opened)
    patches.when_imported("tempfile", "temporary files", functools.partial(_hook_tempfile, patches, listener))
    patches.when_imported("sqlite3", "sqlite3's connections", hook_sqlite)


def _hook_tempfile(patches: Patches, listener: FileListener, tempfile: Any) -> None:
    def dropping_file(closer: object) -> None:
        if (raw := raw_of(names.stored(closer, "file"))) is not None and not raw.closed:
            listener.file_dropped(raw)

    cleanup = vars(tempfile.TemporaryDirectory)["_cleanup"].__func__  # only its finaliser calls this

    @functools.wraps(cleanup)
    def dropping_folder(cls: type, name: str, /, *args: object, **kwargs: object) -> object:
        if patches.active and kwargs.get("delete", True):
            with patches:
                listener.path_dropped(name)
        return cleanup(cls, name, *args, **kwargs)

    patches.after(tempfile, "_mkstemp_inner", lambda made, *_: listener.path_made(made[1], made[0], getframe(1)))
    patches.after(tempfile, "mkdtemp", lambda path, *_: listener.path_made(path, None, getframe(1)))
    patches.before(tempfile._TemporaryFileCloser, "__del__", dropping_file)
    patches.put(tempfile.TemporaryDirectory, "_cleanup", classmethod(dropping_folder))


def raw_of(file: Any) -> io.FileIO | None:
    """The layer that has the descriptor. None for a fake or detached file."""
    with contextlib.suppress(ValueError):
        file = file.buffer if type(file) is _TEXT else file
        file = file.raw if type(file) in _BUFFERS else file
    return file if type(file) is _RAW else None


def on_drop(raw: io.FileIO, dropped: Callable[[], None]) -> None:
    """Call `dropped` if a finaliser is about to close the buffer around `raw`.

    Such a finaliser, and no other close, asks the raw file for its ResourceWarning. This gives the same warning.
    """

    def warn(file: object) -> None:
        dropped()
        try:
            warnings.warn(f"unclosed file {file!r}", ResourceWarning, stacklevel=2, source=file)
        except ResourceWarning:  # a filter has made it an error, which only the compiled method can report as usual
            if (raw := raw_of(file)) is not None:
                vars(_RAW)["_dealloc_warn"](raw, file)

    vars(raw)["_dealloc_warn"] = warn


class _CacheMarker:
    pass


def on_end(connection: object, ended: Callable[[bool], None]) -> object:
    """Call `ended(was_open)` as the connection is closed or collected. Keep the result, which is None for a fake.

    A connection cannot be weakly referenced, but its statement cache can, and `close` frees that. The two form a cycle,
    so an open connection is freed only by the collector. That clears all weak references before it calls any back,
    while a plain free calls back before it frees the cache's attributes. So an attribute shows which it was.
    """
    cache = next((each for each in gc.get_referents(connection) if type(each) is _CACHE), None)
    if cache is None:
        return None
    marker = weakref.ref(vars(cache).setdefault("leakguard", _CacheMarker()), id)  # a callback, or 3.15 clears it late
    return weakref.ref(cache, lambda _: ended(marker() is None))


def _check_statement_cache(cls: Any) -> None:
    endings: list[bool] = []
    with contextlib.closing(cls(":memory:")) as connection:
        _kept = on_end(connection, endings.append)
    if endings != [False]:
        raise AttributeError("closing a connection did not free its statement cache")


def logging_streams() -> Iterator[object]:
    """All that the logging handlers hold, and the standard streams."""
    yield from (sys.stdin, sys.stdout, sys.stderr)
    for reference in [*(names.stored(sys.modules.get("logging"), "_handlerList") or ())]:
        if (handler := reference()) is not None:
            yield from [*vars(handler).values()]
