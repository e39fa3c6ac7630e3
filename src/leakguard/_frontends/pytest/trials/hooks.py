"""What a trial needs and pytest has no public way to do."""

from typing import Any

import pytest
from _pytest.runner import runtestprotocol


def run_unlogged(item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
    return runtestprotocol(item, log=False, nextitem=nextitem)


def tear_down_except(tests: pytest.Session, item: pytest.Item | None) -> None:
    """Tear down the wider fixtures whose scope does not hold `item`."""
    tests._setupstate.teardown_exact(item)


def forget_run(item: Any) -> None:
    """Drop the item's captured output, and the instance of its class, so that its next run is like its first."""
    item._report_sections.clear()
    item.user_properties.clear()
    if vars(item).pop("_instance", None) is not None:
        item._obj = None


def take_unittest_failures(item: Any) -> bool:
    """A `TestCase` does not raise its failures, but leaves them on the item."""
    return bool(vars(item).pop("_excinfo", None))


def silence_plugins(config: pytest.Config, hook: str) -> None:
    """Keep plugins from writing reports and caches. A conftest's hook stays, since it may stop what another began."""
    caller = getattr(config.hook, hook)
    for implementation in caller.get_hookimpls():
        if not implementation.plugin_name.endswith("conftest.py"):
            caller._remove_plugin(implementation.plugin)
