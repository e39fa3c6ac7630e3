"""The JSON report, and the way back from it. Records travel from xdist workers in the same encoding."""

import dataclasses
import functools
import json
import operator
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from leakguard._files import read_at_most
from leakguard._model import InputError, Leak, Record, Standing

VERSION = 1
SIZE_LIMIT = 256 * 1024**2  # some 200,000 leaks
_OPENING = re.compile(rb'\s*\{\s*"version":\s*\d+,\s*"leaks":')


def dumps(record: Record, standings: Sequence[Standing] = ()) -> str:
    """ASCII, because names can hold lone surrogates. One leak to a line."""
    run = _encode(record._replace(leaks=()))
    del run["leaks"]
    # A run can have many thousand leaks, so these go straight to the C encoder, and each frame is encoded once.
    names = _field_names(Leak)
    values_of = operator.attrgetter(*names)
    encode = json.JSONEncoder(default=functools.cache(_encode), check_circular=False).encode
    leaks = (dict(zip(names, values_of(leak), strict=True)) for leak in record.leaks)
    exemptions = [
        {"index": number - 1, "matched": matched, "status": status, "doubt": doubt}
        for number, _, matched, status, doubt, _ in standings
    ]

    def rows(items: Iterable[Any]) -> str:
        text = ",\n    ".join(map(encode, items))
        return f"[\n    {text}\n  ]" if text else "[]"

    parts = {"version": VERSION, "leaks": rows(leaks), "exemptions": rows(exemptions), "run": json.dumps(run)}
    return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in parts.items()) + "\n}\n"


def is_report(path: Path) -> bool:
    """Whether leakguard wrote the file, even if it has since been cut short or reformatted."""
    with path.open("rb") as file:
        if _OPENING.match(file.read(100)):
            return True
    try:
        read(path)
    except InputError:
        return False
    return True


def read(path: Path, shard: str | None = None) -> Record:
    """`shard` marks its leaks, so that they can be told from those of other reports once they are merged."""
    try:
        if (data := read_at_most(path, SIZE_LIMIT)) is None:
            raise InputError(f"too large: a report may hold {SIZE_LIMIT // 1024**2} MiB at most; use more shards")
        return loads(data, shard)
    except OSError as error:
        raise InputError(f"{path}: cannot read the report: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def loads(text: str | bytes, shard: str | None = None) -> Record:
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
    leaks: Any = report.get("leaks")
    for leak in leaks if shard is not None and isinstance(leaks, list) else ():
        if isinstance(leak, dict):
            leak["shard"] = f"{shard}: {leak['shard']}" if leak.get("shard") else shard
    record: Record = _decoder(Record)({**run, "leaks": leaks}, "the report")
    return record


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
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
    allowed = (int, float) if hint is float else (hint,)  # other programs write 2.0 as 2
    return lambda value, where: value if type(value) in allowed else _checked(value, False, where)


def _object_decoder(cls: type) -> Decoder:
    fields = [(name, _decoder(hint), f"'{name}'") for name, hint in typing.get_type_hints(cls).items()]

    def decode(value: Any, where: str) -> Any:
        _checked(value, type(value) is dict, where)
        # Fields may be added within a version, so unknown ones are passed over.
        known = {name: field(value[name], label) for name, field, label in fields if name in value}
        if cls is Leak and known.get("test") and "test_file" not in known:
            known["test_file"] = known["test"].partition("::")[0]
        try:
            return cls(**known)
        except TypeError:
            missing = ", ".join(name for name, _, _ in fields if name not in known)
            raise InputError(f"the report is damaged: an object in {where} lacks one of: {missing}") from None

    return decode


def _checked(value: Any, fits: bool, where: str) -> Any:
    if not fits:
        raise InputError(f"the report is damaged: {where} cannot be {value!r:.60}")
    return value
