"""Finds the line that adds to a container, by tracing one round and checking its size after each line."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from leakguard._cpython.places import LOOP, USER, Place, role_of
from leakguard._cpython.real import get_ident

_tracers: list["Adders"] = []


class Adder(NamedTuple):
    place: Place  # the innermost line of own code
    files: frozenset[str]  # of all the own code on the stack
    is_direct: bool  # no library lies between that line and the container


class Adders:
    """`probes` give a number that rises when their container is added to. `on_call` is given each frame of own code."""

    def __init__(
        self,
        probes: Mapping[str, Callable[[], int]],
        is_own: Callable[[str], bool],
        on_call: Callable[[FrameType], None],
    ) -> None:
        self._probes, self._is_own, self._on_call = probes, is_own, on_call
        self._sizes = {key: probe() for key, probe in probes.items()}
        self._running: dict[int, Adder | None] = {}  # by thread
        self._added: dict[str, collections.Counter[object]] = {key: collections.Counter() for key in probes}
        self._adders: dict[object, Adder] = {}
        self._fault: Exception | None = None

    def of(self, key: str) -> Adder | None:
        """The line that added most."""
        return next((self._adders.get(line) for line, _ in self._added[key].most_common(1)), None)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """On this thread, on those that start meanwhile, and on those that began inside `tracing_new_threads`."""
        tracer = sys.gettrace()
        _tracers.append(self)
        try:
            with tracing_new_threads():
                sys.settrace(_on_call)
                yield
        finally:
            sys.settrace(tracer)
            _tracers.remove(self)
            self._probes = {}
        if self._fault is not None:
            raise self._fault

    def step(self, frame: FrameType, event: str, _: object) -> Any:
        if self not in _tracers:
            return None
        try:
            self._note(frame, event)
        except RecursionError:  # the user's code is near the limit
            return None
        except Exception as error:  # Python would raise it in the user's code
            self._fault = error
            return None
        return self.step

    def _note(self, frame: FrameType, event: str) -> None:
        """Each call and return is seen, and each line of own code."""
        adder = self._running.get(get_ident())
        for key, probe in self._probes.items():
            size, self._sizes[key] = self._sizes[key], probe()
            if self._sizes[key] > size:
                line = adder and (adder.place.code, adder.place.offset)
                self._added[key][line] += self._sizes[key] - size
                if adder is not None:
                    self._adders[line] = adder
        self._running[get_ident()] = self._locate(frame.f_back if event == "return" else frame)
        frame.f_trace_lines = is_own = self._is_own(frame.f_code.co_filename)
        if is_own and event == "call":
            self._on_call(frame)

    def _locate(self, frame: FrameType | None) -> Adder | None:
        """What lies beyond a loop's callback, or beyond pytest, has no part in this."""
        own, is_direct = [], True
        while frame is not None and (role := role_of(frame)) < LOOP:
            if self._is_own(frame.f_code.co_filename):
                own.append(frame)
            elif role == USER and not own:
                is_direct = False
            frame = frame.f_back
        if not own:
            return None
        return Adder(Place.of(own[0]), frozenset(each.f_code.co_filename for each in own), is_direct)


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    for tracer in _tracers[-1:]:
        return tracer.step(frame, event, argument)
    return None


@contextlib.contextmanager
def tracing_new_threads() -> Iterator[None]:
    """Python 3.11 can trace a thread only from its start. Until a round is traced, the function does nothing."""
    tracer = threading.gettrace()
    threading.settrace(_on_call)
    try:
        yield
    finally:
        threading.settrace(tracer)
