"""Checks that turn a bad call into an error which names the cause."""

from typing import TypeVar

from leakguard.service import Service, State

_T = TypeVar("_T")


def seconds(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not value > 0:  # also rejects NaN
        raise ValueError(f"{name} must be more than 0 seconds, not {value!r}")
    return value


def whole(name: str, value: int, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}")
    return value


def text(name: str, value: str) -> str:
    if not instance(name, value, str):
        raise ValueError(f"{name} must not be empty")
    return value


def instance(name: str, value: _T, kind: type) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r}")
    return value


def function(name: str, value: _T) -> _T:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")
    return value


def running(service: Service) -> None:
    if (state := service.state) is not State.RUNNING:
        raise RuntimeError(f"{type(service).__name__} is {state.value}: start it first")
