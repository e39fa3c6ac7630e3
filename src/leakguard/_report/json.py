"""The JSON report, and the way back from it. Records travel from xdist workers in the same encoding."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from leakguard._model import InputError, Leak, Record, Standing

VERSION = 1


def dumps(record: Record, standings: Sequence[Standing] = ()) -> str:
    """ASCII, because names can hold lone surrogates. One leak to a line."""
    run = _encode(record)
    leaks = run.pop("leaks")
    exemptions = [
        {"index": number - 1, "matched": matched, "status": status, "doubt": doubt}
        for number, _, matched, status, doubt in standings
    ]

    def rows(items: list[Any]) -> str:
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in items) + "\n  ]" if items else "[]"

    parts = {"version": VERSION, "leaks": rows(leaks), "exemptions": rows(exemptions), "run": json.dumps(run)}
    return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in parts.items()) + "\n}\n"


def read(path: Path) -> Record:
    try:
        return loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot read the report: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def loads(text: str | bytes) -> Record:
    try:
        report = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON, so the report is truncated or damaged: {error}") from None
    if not isinstance(report, dict) or type(version := report.get("version")) is not int:
        raise InputError("not a leakguard report: it has no version")
    if version != VERSION:
        advice = "a newer leakguard wrote it, so upgrade" if version > VERSION else "no leakguard writes that"
        raise InputError(f"the report has version {version}, and this leakguard reads version {VERSION}; {advice}")
    if not isinstance(run := report.get("run", {}), dict):
        raise InputError("the report's 'run' is not an object")
    record: Record = _decoder(Record)({**run, "leaks": report.get("leaks")}, "the report")
    return record


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if names := _field_names(type(value)):  # type: ignore[arg-type]
        return {name: _encode(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    return [_encode(item) for item in (sorted(value, key=str) if isinstance(value, frozenset) else value)]


@functools.cache
def _field_names(cls: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", ())


Decoder = Callable[[Any, str], Any]


@functools.cache
def _decoder(hint: Any) -> Decoder:
    """Builds values of the model's type `hint`, and says where a report does not fit it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        present = _decoder(arguments[0])
        return lambda value, where: None if value is None else present(value, where)
    if origin is typing.Literal:
        return lambda value, where: _checked(value, value in arguments, where)
    if origin in (tuple, frozenset):
        item = _decoder(arguments[0])
        return lambda value, where: origin(item(each, where) for each in _checked(value, type(value) is list, where))
    if origin is Mapping:
        item = _decoder(arguments[1])
        return lambda value, where: {
            key: item(each, where) for key, each in _checked(value, type(value) is dict, where).items()
        }
    if _field_names(hint):
        return _object_decoder(hint)
    return lambda value, where: _checked(value, type(value) is hint, where)


def _object_decoder(cls: type) -> Decoder:
    fields = {name: _decoder(hint) for name, hint in typing.get_type_hints(cls).items()}

    def decode(value: Any, where: str) -> Any:
        _checked(value, type(value) is dict, where)
        # Fields may be added within a version, so unknown ones are passed over.
        known = {name: field(value[name], f"'{name}'") for name, field in fields.items() if name in value}
        if cls is Leak and known.get("test") and "test_file" not in known:
            known["test_file"] = known["test"].partition("::")[0]
        try:
            return cls(**known)
        except TypeError:
            missing = ", ".join(name for name in fields if name not in known)
            raise InputError(f"the report is damaged: an object in {where} lacks one of: {missing}") from None

    return decode


def _checked(value: Any, fits: bool, where: str) -> Any:
    if not fits:
        raise InputError(f"the report is damaged: {where} cannot be {value!r:.60}")
    return value
