"""Knows when a test's package, module, class or the test itself has ended."""

from pathlib import Path

import pytest

from leakguard._core.ledger import Owner

Unit = pytest.Item | pytest.Collector | Path  # a folder stands for a package, whether or not it has an __init__.py


class Scopes:
    """The owners that wait for a scope narrower than the session to end."""

    def __init__(self) -> None:
        self.waiting: dict[Unit, list[Owner]] = {}
        self._last_in_folder: dict[Path, pytest.Item] | None = None

    def add(self, owner: Owner, scope: str, item: pytest.Item) -> None:
        unit: Unit | None = None
        if scope == "package":
            unit = item.path.parent
        elif scope != "test" and scope != "function":
            unit = item.getparent(pytest.File if scope == "module" else pytest.Class)
        self.waiting.setdefault(item if unit is None else unit, []).append(owner)

    def ended(self, item: pytest.Item, next_item: pytest.Item | None) -> dict[Owner, str]:
        """The owners that are due now that `item` is torn down, each with the words for when that is."""
        due: dict[Owner, str] = {}
        for unit in [unit for unit in self.waiting if self._is_over(unit, item, next_item)]:
            noun = "package" if isinstance(unit, Path) else "module" if isinstance(unit, pytest.File) else "class"
            when = f"when its {'test' if isinstance(unit, pytest.Item) else noun} ended"
            due |= {owner: "after its fixture's teardown" if owner.shared else when for owner in self.waiting.pop(unit)}
        return due

    def _is_over(self, unit: Unit, item: pytest.Item, next_item: pytest.Item | None) -> bool:
        if next_item is None or unit is item:
            return True
        if not isinstance(unit, Path):
            return unit not in next_item.listchain()
        if self._last_in_folder is None:
            self._last_in_folder = {each.path.parent: each for each in item.session.items}
        # A subfolder's tests can come between a folder's own, so leaving the folder for one does not end it.
        return self._last_in_folder.get(unit) is item or not next_item.path.is_relative_to(unit)
