"""The built-in list: threads that a library starts once in a process, and means to keep until it exits."""

import functools
from pathlib import Path

from leakguard._model import Entry

LISTED_KINDS = ("thread", "resource")  # a run that leaks no other kind never reads the list


@functools.cache
def library_entries() -> list[Entry]:
    import pkgutil

    from leakguard._exempt.document import Document
    from leakguard._exempt.entries import parse

    # Read as a module would be, so that it works while a test fakes the file system or forbids blocking calls.
    data = pkgutil.get_data("leakguard._exempt", "libraries.toml") or b""
    return parse(Document(Path("libraries.toml"), data.decode()))
