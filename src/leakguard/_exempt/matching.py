"""Decides which entry a leak counts against."""

import datetime
from collections.abc import Sequence

from leakguard._model import Entry, Leak
from leakguard._patterns import fits


def is_expired(entry: Entry, today: datetime.date) -> bool:
    return entry.expires is not None and today > entry.expires


def is_under(file: str, path: str) -> bool:
    """Whether `file` is `path` or lies below it, by whole components."""
    if "*" in path:
        wanted, parts = path.split("/"), file.split("/")
        return len(parts) >= len(wanted) and all(map(fits, wanted, parts))
    if not path.strip("./"):  # the root, or a folder above it
        return True
    return file == path or file.startswith(path + "/")


def covers(entry: Entry, file: str | None) -> bool:
    return not entry.paths or (file is not None and any(is_under(file, path) for path in entry.paths))


def matches(key: str, wanted: str | bool, leak: Leak) -> bool:
    if isinstance(wanted, bool):
        return leak.daemon is wanted
    if key == "any_function":
        return fits(wanted, leak.function) or any(fits(wanted, frame.function) for frame in leak.stack)
    return fits(wanted, leak._creator if key == "created_by" else getattr(leak, key))


class Matcher:
    """Finds the first unexpired entry that matches. Leaks come in crowds, so each sort is looked up once."""

    def __init__(self, entries: Sequence[Entry], today: datetime.date) -> None:
        self._entries = [(index, entry) for index, entry in enumerate(entries) if not is_expired(entry, today)]
        self._candidates: dict[object, list[tuple[int, Entry]]] = {}

    def first(self, leak: Leak) -> int | None:
        if leak.allowed or not self._entries:
            return None
        stack = tuple(frame.function for frame in leak.stack)
        sort = leak.kind, leak.function, leak.top_function, leak._creator, leak.daemon, stack
        if sort not in self._candidates:
            self._candidates[sort] = [
                (index, entry)
                for index, entry in self._entries
                if all(matches(key, wanted, leak) for key, wanted in entry.matchers.items() if key != "name")
            ]
        for index, entry in self._candidates[sort]:
            name = entry.matchers.get("name")
            if (name is None or matches("name", name, leak)) and covers(entry, leak.test_file):
                return index
        return None
