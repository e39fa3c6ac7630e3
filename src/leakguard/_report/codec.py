"""Converts typed records to JSON data and back. Their annotations are the schema."""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
_Decoder = Callable[[Any, str], Any]  # takes the data, and a name for it in error messages


class DecodeError(ValueError):
    """The data does not fit its type. The message names the field."""


def encode(value: Any) -> Any:
    """Dataclasses and named tuples become objects. Sets are sorted, so that the output is reproducible."""
    if value is None or isinstance(value, str | int | float):
        return value
    if names := field_names(type(value)):  # type: ignore[arg-type]
        return {name: encode(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    return [encode(item) for item in (sorted(value, key=str) if isinstance(value, frozenset) else value)]


def decode(cls: type[T], data: object, name: str) -> T:
    """Build a `cls` from parsed JSON. Unknown fields are ignored, and missing ones take their defaults.

    A named tuple may also be given as an array.
    """
    value: T = _decoder(cls)(data, name)  # type: ignore[arg-type]
    return value


@functools.cache
def field_names(cls: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", ())


@functools.cache
def _decoder(hint: Any) -> _Decoder:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # only `X | None`
        present = _decoder(arguments[0])
        return lambda value, name: None if value is None else present(value, name)
    if origin is typing.Literal:
        return lambda value, name: _checked(value, value in arguments, name)
    if origin in (tuple, list, frozenset):
        item = _decoder(arguments[0])
        return lambda value, name: origin(item(each, name) for each in _checked(value, type(value) is list, name))
    if origin in (Mapping, dict):
        item = _decoder(arguments[1])
        return lambda value, name: {
            key: item(each, name) for key, each in _checked(value, type(value) is dict, name).items()
        }
    if field_names(hint):
        return _object_decoder(hint)
    allowed = (int, float) if hint is float else (hint,)  # other programs write 2.0 as 2
    return lambda value, name: value if type(value) in allowed else _checked(value, False, name)


def _object_decoder(cls: type) -> _Decoder:
    fields = {key: (_decoder(hint), repr(key)) for key, hint in typing.get_type_hints(cls).items()}

    def decode_object(value: Any, name: str) -> Any:
        if type(value) is list and issubclass(cls, tuple):
            value = dict(zip(fields, value, strict=False))
        _checked(value, type(value) is dict, name)
        known = {key: field(value[key], label) for key, (field, label) in fields.items() if key in value}
        try:
            return cls(**known)
        except TypeError:
            required = (each.name for each in inspect.signature(cls).parameters.values() if each.default is each.empty)
            missing = ", ".join(repr(key) for key in required if key not in known)
            raise DecodeError(f"an object in {name} lacks {missing}") from None

    return decode_object


def _checked(value: Any, fits: bool, name: str) -> Any:
    if not fits:
        raise DecodeError(f"{name} cannot be {value!r:.60}")
    return value
