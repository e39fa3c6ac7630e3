"""Remembers which groups each user is in."""

import asyncio
import dataclasses
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import ClassVar

from leakguard.samples import _callbacks, _checks, _os_groups
from leakguard.service import Service


@dataclasses.dataclass(frozen=True)
class _Answer:
    expires: float
    groups: tuple[str, ...] = ()
    error: Exception | None = None


class UserGroupCache(Service):
    """Caches the answers of ``await resolver(user)``, by default the operating system's. Stopping empties it."""

    _shared: ClassVar["UserGroupCache | None"] = None
    _shared_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(
        self,
        resolver: Callable[[str], Awaitable[Iterable[str]]] = _os_groups.resolve,
        *,
        ttl: float = 300.0,
        failure_ttl: float = 30.0,
        interval: float = 60.0,
        timeout: float = 10.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._resolver = _checks.function("resolver", resolver)
        self._ttl = _checks.seconds("ttl", ttl)
        self._failure_ttl = _checks.seconds("failure_ttl", failure_ttl)
        self._interval = _checks.seconds("interval", interval)
        self._timeout = _checks.seconds("timeout", timeout)
        self._clock = _checks.function("clock", clock)
        self._entries: dict[str, _Answer] = {}
        self._resolutions: dict[str, asyncio.Task[_Answer]] = {}

    @staticmethod
    def shared() -> "UserGroupCache":
        """Return the process's shared instance, which the caller starts. Once that stops, a new one is made."""
        with UserGroupCache._shared_lock:
            if UserGroupCache._shared is None:
                UserGroupCache._shared = UserGroupCache()
            return UserGroupCache._shared

    async def on_start(self) -> None:
        self.spawn(self._clean(), name="cache cleaner")

    async def on_stop(self) -> None:
        self._entries.clear()
        self._resolutions.clear()
        with UserGroupCache._shared_lock:
            if UserGroupCache._shared is self:
                UserGroupCache._shared = None

    @property
    def size(self) -> int:
        """How many answers and failures it holds, counting expired ones that the cleaner has yet to remove."""
        return len(self._entries)

    async def groups(self, user: str) -> tuple[str, ...]:
        """Return the user's groups, or raise ``LookupError`` from whatever the resolver raised."""
        _checks.text("user", user)
        _checks.running(self)
        entry = self._entries.get(user)
        if entry is None or entry.expires <= self._clock():
            entry = await self._join_resolution(user)
        if entry.error is not None:
            raise LookupError(f"cannot resolve the groups of {user!r}: {entry.error!r}") from entry.error
        return entry.groups

    async def _join_resolution(self, user: str) -> _Answer:
        resolution = self._resolutions.get(user)
        if resolution is None or resolution.done():
            # A worker, not part of the first caller: the others still need it if that one is cancelled.
            resolution = self._resolutions[user] = self.spawn(self._resolve(user), name=f"groups of {user}")
        await asyncio.wait([resolution])  # unlike a bare await, this does not pass a cancellation on
        if resolution.cancelled():
            raise RuntimeError(f"{type(self).__name__} stopped while it was resolving {user!r}")
        return resolution.result()

    async def _resolve(self, user: str) -> _Answer:
        try:
            groups = await _callbacks.call(self._resolver, user, timeout=self._timeout)
            if isinstance(groups, str):
                raise TypeError(f"the resolver must return a collection of names, not the string {groups!r}")
            entry = _Answer(self._clock() + self._ttl, tuple(groups))
        except Exception as error:
            entry = _Answer(self._clock() + self._failure_ttl, error=error)
        self._entries[user] = entry
        return entry

    async def _clean(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            now = self._clock()
            self._entries = {user: entry for user, entry in self._entries.items() if entry.expires > now}
            self._resolutions = {user: task for user, task in self._resolutions.items() if not task.done()}
