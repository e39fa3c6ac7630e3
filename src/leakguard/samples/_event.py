"""The event: deeply immutable, so that one task or thread can log it while another handles it."""

import dataclasses
import time
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from leakguard.samples import _checks


@dataclasses.dataclass(frozen=True, slots=True)
class Event:
    """Something of some ``kind`` that happened to a ``subject``.

    ``details`` is JSON-like data. It is copied, and its dicts and lists become read-only mappings and tuples.
    """

    kind: str
    subject: str
    message: str = ""
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    timestamp: float = dataclasses.field(default_factory=time.time)

    def __post_init__(self) -> None:
        _checks.text("kind", self.kind)
        _checks.text("subject", self.subject)
        _checks.instance("message", self.message, str)
        _checks.instance("details", self.details, Mapping)
        if not isinstance(self.timestamp, int | float):
            raise TypeError(f"timestamp must be seconds since the epoch, not {self.timestamp!r}")
        object.__setattr__(self, "details", _freeze(self.details, "details"))

    def as_dict(self) -> dict[str, Any]:
        """Return a copy made of plain dicts and lists, ready for ``json.dumps``."""
        return {field.name: _thaw(getattr(self, field.name)) for field in dataclasses.fields(self)}


def _freeze(value: object, where: str) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        for key in value:
            _checks.instance(f"each key of {where}", key, str)
        return MappingProxyType({key: _freeze(item, f"{where}[{key!r}]") for key, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(_freeze(item, f"{where}[{index}]") for index, item in enumerate(value))
    raise TypeError(f"{where} must be a string, number, boolean, None, list or mapping, not {value!r}")


def _thaw(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _thaw(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_thaw(item) for item in value]
    return value
