"""Gives the task of a `start_server` handler the line that registered it. The loop starts it, with no user's frame."""

from leakguard._core.ledger import Origin, Table
from leakguard._core.session import Session
from leakguard._cpython import servers


class Handlers:
    def __init__(self, session: Session) -> None:
        self._origins = session.origins
        self._registered: Table[Origin] = Table()  # by the handler's id
        servers.hook_asyncio(session.patches, self._register, self._started)
        session.loops.each_class(lambda cls: servers.hook_loop(session.patches, cls, self._register))

    def _register(self, handler: object, factory: object) -> None:
        origin = self._origins.trace(Origin, factory)
        origin.owners = ()  # only its lines are wanted
        self._registered.add(id(handler), origin)

    def _started(self, handler: object, task: object) -> None:
        origin, registered = self._origins.tasks.of(task), self._registered.origins.get(id(handler))
        if origin is not None and registered is not None and registered() is not None:
            origin.lines, origin.heritage = registered.lines, registered.heritage
