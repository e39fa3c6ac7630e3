"""The JSON that passes from a monitored process to `leakguard ps`, and that `--format json` prints."""

import json
from typing import Any

from leakguard._monitor.site import Overview
from leakguard._report import codec

VERSION = 1


def as_data(overview: Overview) -> dict[str, Any]:
    """Points in time are arrays, which are a third the size of objects."""
    data = {"version": VERSION, **codec.encode(overview._replace(histories=[])), "usage": overview.usage}
    del data["histories"]
    for site, history in zip(data["sites"], overview.histories, strict=False):
        site["history"] = history
    return data


def dumps(overview: Overview) -> bytes:
    """One line."""
    return json.dumps(as_data(overview)).encode() + b"\n"


def parse(text: bytes) -> Overview:
    """Raises ValueError if it is no such document. Fields that a later release adds are ignored."""
    try:
        data = json.loads(text)
        if data["version"] != VERSION:
            raise ValueError(f"it has version {data['version']!r}, and this leakguard reads version {VERSION}")
        histories = [site.get("history", []) for site in data["sites"]]
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    return codec.decode(Overview, {**data, "histories": histories}, "the answer")
