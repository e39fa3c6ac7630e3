"""The trial process: a pytest run that collects the tests, runs those that it is asked for, and reports nothing."""

import contextlib
import os
import sys
import traceback
from collections.abc import Generator
from pathlib import Path

import pytest

from leakguard._core.ledger import Owner, Watch
from leakguard._core.project import own_code
from leakguard._core.session import import_kinds
from leakguard._frontends.pytest import options
from leakguard._frontends.pytest.hooks import stop_rewriting_asserts
from leakguard._frontends.pytest.trials import hooks
from leakguard._frontends.pytest.trials.rerun import PytestRerun
from leakguard._judge import records
from leakguard._model import BASIC_KINDS
from leakguard._trials import Result, worker
from leakguard._trials.hooks import exit_now
from leakguard._trials.messages import Done, Request
from leakguard._trials.runner import Twist, twist_of

# Options that would write over the run's files, wait for a person, or select other tests than the run's.
_OFF: dict[str, object] = {
    **dict.fromkeys(["xmlpath", "debug", "report_log", "htmlpath", "allure_report_dir", "pastebin"]),
    **dict.fromkeys(["usepdb", "trace", "cacheclear", "lf", "stepwise", "stepwise_skip", "stepwise_reset"], False),
    **dict.fromkeys(["clean_alluredir", "json_report", "testmon", "forked", "looponfail", "distload"], False),
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "splits": None,
    "group": None,
    "store_durations": False,
    "log_file": os.devnull,
    "maxfail": 0,
    "tbstyle": "native",
    "showlocals": False,
    "timeout": 0,
}


def main() -> None:
    kind, descriptor, folder, *sys.argv = sys.argv[1:]
    os.environ["LEAKGUARD_TRIAL"] = kind
    channel = worker.Channel(int(descriptor), pytest.fail.Exception)
    twist = twist_of(kind)
    twist.install()
    exit_now(pytest.main(sys.argv[1:], plugins=[_Host(twist, channel, Path(folder))]))


class _Host:
    def __init__(self, twist: Twist, channel: worker.Channel, folder: Path) -> None:
        self._twist, self._channel, self._folder = twist, channel, folder

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, object, object]:
        early_config.stash[options.LOADED] = True  # so no ordinary run begins
        stop_rewriting_asserts(early_config, "leakguard")
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = yield
        for name, value in (_OFF | {"basetemp": str(self._folder / "tmp")}).items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        return config

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        import_kinds({*self._twist.KINDS, *BASIC_KINDS})  # once, and not in each worker
        worker.serve(self._channel, lambda: self._work(session))
        hooks.silence_plugins(session.config, "pytest_sessionfinish")
        return True

    def _work(self, tests: pytest.Session) -> None:
        root = tests.config.rootpath
        watch = Watch(self._twist.KINDS, root, whole_run=True, own=own_code(root))
        nobody = Owner(watch)
        nobody.grace = 0
        session = records.start(watch)
        session.switch(nobody)
        rerun = PytestRerun(tests, session, watch, self._channel)
        tests.config.pluginmanager.register(rerun, "leakguard-rerun")
        for request in self._channel.requests():
            result = self._perform(rerun, request)
            rerun.deliver(result)
            faults = frozenset(watch.faults)
            self._channel.send(Done(self._channel.timed_out, result.spoiled or rerun.is_spoiled, faults))
            watch.findings.clear()
        with contextlib.suppress(Exception, pytest.fail.Exception):
            rerun.tear_down()

    def _perform(self, rerun: PytestRerun, request: Request) -> Result:
        if not rerun.choose(request):
            return Result(untried="had another id when collected again")
        try:
            return self._twist.perform(rerun, request.spec)
        except Exception:
            rerun.watch.faults.add(traceback.format_exc())
            return Result(untried="leakguard hit a bug of its own", spoiled=True)
