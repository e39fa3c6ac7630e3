"""`snapshot`."""

from collections.abc import Sequence
from typing import overload

from leakguard._judge.inventory import Identity, inventory
from leakguard._model import Leak


class _Snapshot(Sequence[Leak]):
    """What was alive at one moment. It keeps none of it alive."""

    def __init__(self, items: list[tuple[Identity, Leak | None]]) -> None:
        self._items = items
        self._leaks = [leak for _, leak in items if leak is not None]

    def __sub__(self, earlier: "_Snapshot") -> "_Snapshot":
        if not isinstance(earlier, _Snapshot):
            return NotImplemented
        old = {_key(identity) for identity, _ in earlier._items}
        return _Snapshot([item for item in self._items if _key(item[0]) not in old])

    @overload
    def __getitem__(self, index: int) -> Leak: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Leak]: ...
    def __getitem__(self, index: int | slice) -> Leak | Sequence[Leak]:
        return self._leaks[index]

    def __len__(self) -> int:
        return len(self._leaks)

    def __eq__(self, other: object) -> bool:
        return self._leaks == list(other) if isinstance(other, _Snapshot | list | tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"<snapshot of {[leak.function for leak in self._leaks]}>"


def _key(identity: Identity) -> tuple[str, int]:
    return ("pid", identity) if isinstance(identity, int) else ("reference", id(identity))


def snapshot() -> _Snapshot:
    """The tasks, threads and child processes that are alive now. Subtract an earlier one to see what is new."""
    return _Snapshot(inventory())
