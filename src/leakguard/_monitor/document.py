"""The JSON that passes from a monitored process to `leakguard ps`, and that `--format json` prints."""

import dataclasses
import json
from typing import Any

from leakguard._model import Frame
from leakguard._monitor.site import Point, Process, Site

VERSION = 1


def as_data(process: Process) -> dict[str, Any]:
    data = {"version": VERSION, **process._asdict()}
    histories = zip(process.sites, data.pop("histories"), strict=True)
    data["sites"] = [{**dataclasses.asdict(site), "history": history} for site, history in histories]
    return data


def parse(text: bytes) -> Process:
    """Raises ValueError if it is no such document. Fields that a later release adds are passed over."""
    try:
        data = json.loads(text)
        if data["version"] != VERSION:
            raise ValueError(f"it has version {data['version']!r}, and this leakguard reads version {VERSION}")
        data["histories"] = [[Point(*point[:3]) for point in site["history"]] for site in data["sites"]]
        data["sites"] = [_site(site) for site in data["sites"]]
        return Process(*(data[name] for name in Process._fields))
    except (LookupError, TypeError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None


def _site(data: dict[str, Any]) -> Site:
    data |= {name: data[name] and _frame(data[name]) for name in ("created_by", "origin")}
    data |= {name: tuple(map(_frame, data[name])) for name in ("stack", "callers")}
    return Site(**{field.name: data[field.name] for field in dataclasses.fields(Site)})


def _frame(data: dict[str, Any]) -> Frame:
    return Frame(data["function"], data["file"], data["line"])
