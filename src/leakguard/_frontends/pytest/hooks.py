"""What the pytest front end needs and pytest has no public way to do."""

from collections.abc import Iterable, Sequence
from typing import Any

import pytest

TESTS_OWN_LOOP = "_function_scoped_runner"  # pytest-asyncio's fixture for one test's loop


def stop_rewriting_asserts(config: pytest.Config, package: str) -> None:
    """pytest rewrites every module of a plugin's package, and where it cannot cache that, on every run."""
    getattr(config.pluginmanager.rewrite_hook, "_must_rewrite", set()).discard(package)


def redeclare_ini(config: pytest.Config, key: str, toml_type: Any) -> None:
    config._parser.addini(key, "", toml_type)


def junit_is_green(config: pytest.Config) -> bool:
    """Whether there is a JUnit file, with neither an error nor a failure in it."""
    return any(not (junit.stats["error"] or junit.stats["failure"]) for junit in _junit_writers(config))


def add_to_junit(config: pytest.Config, errors: Iterable[pytest.TestReport]) -> None:
    """Add test cases after the last test. With no JUnit file, `errors` is not read."""
    writers = _junit_writers(config)
    cases = list(errors) if writers else []
    for junit in writers if cases else ():
        for error in cases:
            junit.pytest_runtest_logreport(error)
        junit.pytest_sessionfinish()  # it has written its file once already


def _junit_writers(config: pytest.Config) -> list[Any]:
    return [plugin for plugin in config.pluginmanager.get_plugins() if type(plugin).__name__ == "LogXML"]


def add_to_last_line(config: pytest.Config, word: str, errors: Sequence[pytest.TestReport]) -> None:
    """Count `errors` under `word` in pytest's last line, which is then no longer green."""
    reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
    if errors and hasattr(reporter, "_add_stats"):
        reporter._add_stats(word, errors)
        reporter._set_main_color()
