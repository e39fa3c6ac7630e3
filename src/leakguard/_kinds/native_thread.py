"""Threads that the `threading` module did not start, such as an extension module's."""

from typing import Any

from leakguard._core.kind import Details, Kind
from leakguard._core.ledger import Origin
from leakguard._core.session import Session
from leakguard._cpython import names
from leakguard._cpython.real import OWN_THREADS, Real
from leakguard._kinds._census import Census
from leakguard._kinds.thread import hooks as threads

_TARGET = names.Target("<native thread>", True)


def kinds(session: Session) -> list[Kind[Any]]:
    return [NativeThreads(session)]


def _present() -> set[int]:
    import psutil

    system = {thread.id for thread in psutil.Process(Real.getpid()).threads()} - {*OWN_THREADS.values()}
    return system - {each.native_id for each in threads.everywhere() if not threads.is_foreign(each)}


class NativeThreads(Kind[Origin]):
    name = "native-thread"
    foreseeable = False

    def install(self) -> None:
        self._census = Census(self.table, _present)
        self.census = self._census.update

    def is_live(self, origin: Origin, thing: Any) -> bool:
        return self._census.has(thing)

    def target(self, origin: Origin, thing: Any) -> names.Target:
        return _TARGET

    def describe(self, origin: Origin, thing: Any) -> Details:
        return Details(_TARGET, f"thread {thing.key}")
