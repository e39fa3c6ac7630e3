"""Validates the settings that flags, ini keys, markers and API arguments share."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence

from leakguard._model import KINDS, PRESETS, InputError


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}: {value!r} is not one of {', '.join(choices)}")
    return value


def seconds(name: str, value: object) -> float:
    try:
        number = float(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else math.nan
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{name}: {value!r} is not a number of seconds, 0 or more")
    return number


def threshold(name: str, value: object) -> float:
    """Seconds, but not 0, which every step of every task would pass."""
    with contextlib.suppress(InputError):
        if number := seconds(name, value):
            return number
    raise InputError(f"{name}: {value!r} is not a number of seconds above 0")


def whole_number(name: str, value: object) -> int:
    if not str(value).isdecimal():
        raise InputError(f"{name}: {value!r} is not a whole number, 0 or more")
    return int(str(value))


def patterns(name: str, value: object) -> tuple[str, ...]:
    """One string is one pattern, not a list of letters."""
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{name}: {value!r} is not a string or a list of strings")
    return items


def kinds(name: str, value: object) -> frozenset[str]:
    chosen = [choice(name, word, (*KINDS, *PRESETS)) for word in _words(name, value) or [""]]
    return frozenset(kind for word in chosen for kind in PRESETS.get(word, [word]))


def classes(name: str, value: object) -> tuple[str, ...]:
    words = _words(name, value)
    for word in words:
        if "." not in word or not all(part.isidentifier() or part == "<locals>" for part in word.split(".")):
            raise InputError(f"{name}: {word!r} is not a class spelled as module.qualname, such as shop.db.Pool")
    return tuple(dict.fromkeys(words))


def _words(name: str, value: object) -> list[str]:
    return re.findall(r"[^,\s]+", ",".join(patterns(name, value)))
