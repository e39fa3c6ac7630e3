"""Threads that the `threading` module did not start, such as an extension module's."""

from typing import Any

from leakguard._observe import names
from leakguard._observe.kinds import threads
from leakguard._observe.kinds.base import Kind, Sighting
from leakguard._observe.kinds.census import Census
from leakguard._observe.ledger import Origin, Table, Tag
from leakguard._observe.lineage import Lineage
from leakguard._observe.loops import Loops
from leakguard._observe.originals import Real
from leakguard._observe.patches import Patches

TARGET = names.Target("<native thread>", True)


def _present() -> set[int]:
    import psutil

    system = {thread.id for thread in psutil.Process(Real.getpid()).threads()}
    return system - {each.native_id for each in threads.everywhere() if type(each).__name__ != "_DummyThread"}


class NativeThreads(Kind):
    name = "native-thread"
    foreseeable = False

    def __init__(self, patches: Patches, lineage: Lineage, loops: Loops) -> None:
        self.table = Table()
        self._census = Census(self.table, _present)

    def census(self, tag: Tag) -> None:
        self._census.update(tag)

    def is_live(self, origin: Origin, thing: Any) -> bool:
        return self._census.has(thing)

    def target(self, origin: Origin, thing: Any) -> names.Target:
        return TARGET

    def describe(self, origin: Origin, thing: Any) -> Sighting:
        return Sighting(TARGET, f"thread {thing.key}")
