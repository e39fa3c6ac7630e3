"""Carries each xdist worker's record to the controller."""

from typing import Any

import pytest

from leakguard._model import Record

_KEY = "leakguard"


def worker_id(config: pytest.Config) -> str | None:
    worker: str | None = getattr(config, "workerinput", {}).get("workerid")
    return worker


def send(config: Any, record: Record) -> None:
    from leakguard._report import json

    config.workeroutput[_KEY] = json.dumps(record)


class Inbox:
    def __init__(self) -> None:
        self._outputs: dict[str, str | None] = {}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodeready(self, node: Any) -> None:
        self._outputs.setdefault(node.gateway.id, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._outputs[node.gateway.id] = getattr(node, "workeroutput", {}).get(_KEY)

    def records(self, kinds: frozenset[str]) -> list[Record]:
        """A worker that sent no record counts as crashed."""
        if not self._outputs:
            return []
        from leakguard._report import json

        return [json.loads(text) if text else Record(kinds=kinds, crashed=True) for text in self._outputs.values()]
