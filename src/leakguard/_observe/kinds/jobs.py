"""Jobs in an executor. One that is still running is reported as its worker, with its own function and blame."""

from typing import Any

from leakguard._observe import names
from leakguard._observe.kinds.base import Kind, Sighting
from leakguard._observe.kinds.processes import Processes
from leakguard._observe.kinds.threads import Threads, job_target
from leakguard._observe.ledger import Origin, Table
from leakguard._observe.loops import Loop


class Jobs(Kind):
    def __init__(self, table: Table, workers: Threads | Processes) -> None:
        self.name, self.foreseeable = workers.name, workers.foreseeable
        self.table = table
        self._workers = workers

    def is_live(self, origin: Origin, thing: Any) -> bool:
        return not thing.future.done()

    def target(self, origin: Origin, thing: Any) -> names.Target:
        return job_target(thing)

    def describe(self, origin: Origin, thing: Any) -> Sighting | None:
        """A job that is only queued is no leak: whatever holds up the queue is."""
        return self._workers.describe_job(origin, thing, job_target(thing)) if thing.future.running() else None

    def loop_of(self, origin: Origin, thing: Any) -> Loop | None:
        loop: Loop | None = origin.detail.loop
        return loop

    def future_of(self, thing: Any) -> Any:
        return thing.future
