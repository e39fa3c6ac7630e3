"""Files, sqlite3 connections and temporary files and folders that product code opened or made, and left."""

import functools
import io
import os
import weakref
from types import FrameType
from typing import Any

from leakguard._core.kind import Details, Kind, Living
from leakguard._core.ledger import Origin, Watch
from leakguard._core.session import Session
from leakguard._core.sites import mentions
from leakguard._cpython import names
from leakguard._cpython.places import USER, module_of, role_of
from leakguard._kinds.file import hooks
from leakguard._kinds.file.hooks import Disk

# These open files for their caller. What any other module opens is its own, as a logging handler's file is.
_OPENERS = {"bz2", "codecs", "gzip", "leakguard", "lzma", "os", "pathlib", "tarfile", "tempfile", "wave", "zipfile"}
_DROPPED = "when it was garbage-collected unclosed"


def kinds(session: Session) -> list[Kind]:
    return [Files(session)]


class OpenedFile:
    """What one call opened or made. A named temporary file has both a path to remove and a file to close."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.origin: Origin
        self.identity: os.stat_result | None = None  # of the file on disk, since paths and descriptors are reused
        self.path: str | None = None  # if it is temporary
        self.descriptor: int | None = None  # from `mkstemp`, until a file object takes it over
        self.raw: weakref.ref[io.FileIO] | None = None
        self.connection: object = None  # set while it is open
        self.was_dropped = False

    def is_at(self, file: str | int | None) -> bool:
        status = None if file is None else Disk.status(file)
        return status is not None and self.identity is not None and _inode(status) == _inode(self.identity)

    def is_open(self) -> bool:
        if self.raw is not None:
            return (raw := self.raw()) is not None and not raw.closed
        # While the file has a name, its descriptor may have been closed and the number reused for the same file.
        status = Disk.status(self.descriptor) if self.descriptor is not None and self.is_at(self.descriptor) else None
        return self.connection is not None or (status is not None and status.st_nlink == 0)

    def is_left(self) -> bool:
        return self.was_dropped or self.is_open() or self.is_at(self.path)


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


class Files(Living[Origin]):
    """The things in its table are `OpenedFile`s."""

    name = "file"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._kept: dict[int, OpenedFile] = {}  # by serial. Nothing else keeps them alive.
        self._limit = 256
        self._by_descriptor: dict[int, OpenedFile] = {}  # until the number is used again
        self._by_path: weakref.WeakValueDictionary[str | bytes, OpenedFile] = weakref.WeakValueDictionary()

    def install(self) -> None:
        hooks.install(self.session.patches, self)

    def file_opened(self, raw: io.FileIO, caller: FrameType | None) -> None:
        earlier = self._by_descriptor.pop(descriptor := raw.fileno(), None)
        is_taken_over = earlier is not None and earlier.descriptor is not None and earlier.is_at(descriptor)
        if earlier is not None:
            earlier.descriptor = None
        if (opener := self._opener(caller)) is None:
            return
        if earlier is not None and is_taken_over and earlier.origin.lines[0].code is opener.f_code:
            opened: OpenedFile | None = earlier
        else:
            opened = self._note(opener, _text(raw.name))
        if opened is not None:
            opened.identity, self._by_descriptor[descriptor] = Disk.status(descriptor), opened
            opened.raw = weakref.ref(raw, functools.partial(self._collected, descriptor))
            hooks.on_drop(raw, functools.partial(self._dropped, weakref.ref(opened)))

    def path_made(self, path: str | bytes, descriptor: int | None, caller: FrameType | None) -> None:
        if descriptor is not None and (earlier := self._by_descriptor.pop(descriptor, None)) is not None:
            earlier.descriptor = None
        if (opener := self._opener(caller)) is None or (identity := Disk.status(whole := Disk.absolute(path))) is None:
            return  # with no identity, it is on a fake file system
        if (opened := self._note(opener, whole)) is not None:
            opened.path, opened.identity, opened.descriptor = whole, identity, descriptor
            self._by_path[whole] = opened
            if descriptor is not None:
                self._by_descriptor[descriptor] = opened

    def connected(self, connection: object, database: object, caller: FrameType | None) -> None:
        if (opener := self._opener(caller)) is not None and (opened := self._note(opener, _text(database))) is not None:
            opened.connection = hooks.on_end(connection, functools.partial(self._disconnected, weakref.ref(opened)))

    def _opener(self, frame: FrameType | None) -> FrameType | None:
        """The frame of product code for which this call is made, if there is one."""
        while frame is not None and role_of(frame) != USER:
            if module_of(frame).partition(".")[0] not in _OPENERS:
                return None
            frame = frame.f_back
        watches = self.session.wanting(self.name)
        if frame is None or not any(watch.own.is_product(frame.f_code.co_filename) for watch in watches):
            return None
        return None if _is_cleaned_up_later(frame) else frame

    def _note(self, opener: FrameType, name: str | None) -> OpenedFile | None:
        opened = OpenedFile(name)
        opened.origin = origin = self.session.origins.trace(Origin, opened, opener)
        if any(line.code.co_name == "<module>" and line.module != "__main__" for line in origin.lines):
            return None  # an import keeps it, whichever test came first
        origin.owners = tuple(owner for owner in origin.owners or () if owner.test or not _is_suite(owner.watch))
        if not (origin.owners and origin.lines):
            return None
        if len(self._kept) > self._limit:
            self._forget_closed()
        self._kept[origin.serial] = opened
        self.table.add(id(opened), origin)
        return opened

    def _forget_closed(self) -> None:
        for serial, opened in self._kept.copy().items():
            if not (opened.origin.owners and opened.is_left()):
                self._kept.pop(serial, None)
        self._limit = 2 * len(self._kept) + 256

    def file_dropped(self, raw: io.FileIO) -> None:
        if (opened := self._by_descriptor.get(raw.fileno())) is not None and opened.raw and opened.raw() is raw:
            self._dropped(weakref.ref(opened))

    def path_dropped(self, path: str | bytes) -> None:
        if (opened := self._by_path.get(Disk.absolute(path))) is not None and opened.is_left():
            self._dropped(weakref.ref(opened))

    def _collected(self, descriptor: int, raw: object) -> None:
        """The collector calls this before any finaliser, so a file in a cycle still has its descriptor."""
        if (opened := self._by_descriptor.get(descriptor)) is not None and opened.raw is raw:
            self._by_descriptor.pop(descriptor, None)
            if opened.is_at(descriptor):
                self._dropped(weakref.ref(opened))

    def _disconnected(self, reference: weakref.ref[OpenedFile], was_open: bool) -> None:
        if was_open:
            self._dropped(reference)
        if (opened := reference()) is not None:
            opened.connection = None

    def _dropped(self, reference: weakref.ref[OpenedFile]) -> None:
        if (opened := reference()) is not None and self.session.patches.active:
            with self.session.contain:
                opened.was_dropped = True
                self.session.judge.collected(self, opened.origin, opened, _DROPPED)

    def is_live(self, origin: Origin, thing: OpenedFile) -> bool:
        if thing.raw is not None and (raw := thing.raw()) is not None and not raw.closed and not thing.was_dropped:
            return all(hooks.raw_of(stream) is not raw for stream in hooks.logging_streams())
        return thing.is_left()

    def target(self, origin: Origin, thing: OpenedFile) -> names.Target:
        return names.Target(origin.lines[0].function, False)

    def describe(self, origin: Origin, thing: OpenedFile) -> Details:
        return Details(self.target(origin, thing), thing.name)


def _is_suite(watch: Watch) -> bool:
    return watch.is_machinery is not None


def _text(name: Any) -> str | None:
    """A path as text, where that runs none of the user's code."""
    is_plain = type(name) in (str, bytes) or names.class_name(type(name)).startswith("pathlib.")
    return Disk.decode(name) if is_plain else None


def _is_cleaned_up_later(frame: FrameType) -> bool:
    """Whether the function belongs to a logging handler, or leaves the cleanup to a finaliser or to `atexit`."""
    code = frame.f_code
    outermost, *inner = code.co_qualname.split(".")
    cls = functools.reduce(names.stored, inner[:-1], frame.f_globals.get(outermost))
    if names.is_a(cls, type):
        bases = vars(type)["__mro__"].__get__(cls)
        if any("__del__" in vars(base) or names.class_name(base) == "logging.Handler" for base in bases):
            return True
    return mentions(code, "atexit") or (mentions(code, "weakref") and mentions(code, "finalize"))
