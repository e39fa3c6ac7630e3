"""Decides which entry a leak counts against."""

import datetime
from collections.abc import Sequence

from leakguard._model import Entry, Leak
from leakguard._patterns import fits


def is_expired(entry: Entry, today: datetime.date) -> bool:
    return entry.expires is not None and today > entry.expires


def is_under(file: str, path: str) -> bool:
    """Whether `file` is `path` or lies below it, by whole components. `**` stands for any number of them."""
    if "*" in path:
        parts, reached = file.split("/"), {0}  # how many of the parts the components so far can have taken
        for wanted in path.split("/"):
            if wanted == "**" and reached:
                reached = set(range(min(reached), len(parts) + 1))
            else:
                reached = {taken + 1 for taken in reached if taken < len(parts) and fits(wanted, parts[taken])}
        return bool(reached)
    if not path.strip("./"):  # the root, or a folder above it
        return True
    return file == path or file.startswith(path + "/")


def covers(entry: Entry, file: str | None) -> bool:
    return not entry.paths or (file is not None and any(is_under(file, path) for path in entry.paths))


def compared_with(key: str, leak: Leak) -> str | None:
    """The text that the matcher `key` is compared with."""
    if key in ("created_by", "origin"):
        frame = getattr(leak, key)
        return frame.function if frame else None
    text: str | None = getattr(leak, "function" if key == "any_function" else key)
    return text


def matches(key: str, wanted: str | bool, leak: Leak) -> bool:
    """Spaces around a matcher are ignored."""
    if isinstance(wanted, bool):
        return leak.daemon is wanted
    wanted, text = wanted.strip(), compared_with(key, leak)
    if text is not None and fits(wanted, text.strip()):
        return True
    return key == "any_function" and any(fits(wanted, frame.function.strip()) for frame in leak.stack)


def signature_of(leak: Leak) -> tuple[object, ...]:
    """The fields that matchers compare, except the name and the stack."""
    origin = leak.origin and leak.origin.function
    return leak.kind, leak.function, leak.top_function, leak._creator, origin, leak.daemon


class Matcher:
    """Finds the first unexpired entry that matches. Candidates are cached by the leak's signature."""

    def __init__(self, entries: Sequence[Entry], today: datetime.date) -> None:
        self._entries = entries
        self._by_function: dict[str | None, list[int]] = {}  # under None, those that name no single function
        for index, entry in enumerate(entries):
            if not is_expired(entry, today):
                function = str(entry.matchers.get("function", "*")).strip()
                self._by_function.setdefault(None if "*" in function else function, []).append(index)
        self._reads_stacks = any("any_function" in entry.matchers for entry in entries)
        self._candidates: dict[object, list[int]] = {}

    def first(self, leak: Leak) -> int | None:
        if leak.allowed or not self._by_function:
            return None
        key = signature_of(leak), self._reads_stacks and tuple(frame.function for frame in leak.stack)
        if (candidates := self._candidates.get(key)) is None:
            candidates = self._candidates[key] = self._look_up(leak)
        for index in candidates:
            entry = self._entries[index]
            name = entry.matchers.get("name")
            if (name is None or matches("name", name, leak)) and covers(entry, leak.test_file):
                return index
        return None

    def _look_up(self, leak: Leak) -> list[int]:
        return [
            index
            for index in sorted([*self._by_function.get(leak.function.strip(), ()), *self._by_function.get(None, ())])
            if all(matches(key, wanted, leak) for key, wanted in self._entries[index].matchers.items() if key != "name")
        ]
