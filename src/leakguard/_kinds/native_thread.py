"""Threads that the `threading` module did not start, such as an extension module's."""

from collections.abc import Callable
from typing import Any

from leakguard._core.kind import Details, Kind, Living, Waker
from leakguard._core.ledger import Origin, Owners
from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._cpython.real import OWN_THREADS, Real
from leakguard._kinds._census import Census
from leakguard._kinds.thread import hooks as threads

_TARGET = names.Target("<native thread>", True)


def kinds(session: Session) -> list[Kind]:
    return [NativeThreads(session)]


def _present() -> set[int]:
    import psutil

    listed = {thread.id for thread in psutil.Process(Real.getpid()).threads()}
    known = {*OWN_THREADS.values(), *(each.native_id for each in threads.everywhere() if not threads.is_foreign(each))}
    if threads.MAIN.native_id in listed:
        return listed - known
    return set(range(1, 1 + len(listed) - len(known)))  # on macOS psutil only numbers them, so they are counted


class NativeThreads(Living[Origin], Waker):
    name = "native-thread"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._census = Census(self.table, _present)

    def switching(self, owners: Owners) -> None:
        self._census.update(owners)

    def is_live(self, origin: Origin, thing: Any) -> bool:
        return self._census.has(thing)

    def asleep(self, deadline: float, since: int) -> Callable[[], bool] | None:
        """Nothing here shows what a native thread will do next."""
        return None if any(origin.owners for origin in self.since(since)) else lambda: True

    def target(self, origin: Origin, thing: Any) -> names.Target:
        return _TARGET

    def describe(self, origin: Origin, thing: Any) -> Details:
        return Details(_TARGET, f"thread {thing.key}")
