"""Keeps track of which tests exist, which were collected and how they went, for judging staleness."""

import fnmatch
import functools
import glob
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pytest

from leakguard._exempt.file import relative
from leakguard._exempt.matching import is_under
from leakguard._model import Collected, Entry, Outcome, Record, TestFile


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self.outcomes: dict[pytest.Item, Outcome] = {}
        self.name_of = functools.cache(lambda path: relative(path, config.rootpath))
        self._config = config
        self._items: list[pytest.Item] = []  # with those that are deselected later
        self._files: dict[str, Path] = {}  # by node id
        self._collected: dict[Path, Collected] = {}
        # --lf drops tests before any hook sees them, so a file that looks whole may not be.
        cache = getattr(config, "cache", None)
        self._filtered = bool(config.getoption("lf", False) and cache and cache.get("cache/lastfailed", None))

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._files[collector.nodeid] = collector.path

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """pytest reports on a file only if it was asked for all of it, not for node ids inside it."""
        file, inside, _ = report.nodeid.partition("::")
        if (path := self._files.get(file)) is None or self._collected.get(path) == "failed":
            return
        if report.failed:
            self._collected[path] = "failed"
        elif not inside and not self._filtered:
            self._collected[path] = "skipped" if report.skipped else "whole"

    def files(self) -> dict[str, TestFile]:
        tests: dict[Path, dict[str, Outcome]] = {}
        for item in (*self._items, *self.outcomes):
            tests.setdefault(item.path, {})[item.nodeid] = self.outcomes.get(item, "unreached")
        return {
            self.name_of(path): TestFile(self._collected.get(path, "part"), tests.get(path, {}))
            for path in (*tests, *self._collected)
        }


def with_uncollected(record: Record, config: pytest.Config, entries: Sequence[Entry]) -> Record:
    """Add the test files that the run passed over. pytest cannot say which those are, so look for them."""
    root = config.rootpath
    patterns = config.getini("testpaths")
    tops = [root / found for each in patterns for found in glob.glob(each, root_dir=root, recursive=True)] or [root]
    suite = {relative(file, root) for file in _test_files(tops, config)}
    paths = {path for entry in entries for path in entry.paths}
    covered = {file for path in paths for file in _covered(path, config)}
    unseen = sorted((suite | covered) - record.files.keys())
    return record._replace(
        files={**record.files, **dict.fromkeys(unseen, TestFile("no", {}))},
        suite=frozenset(suite),
        searched=frozenset(paths | {relative(top, root) for top in tops}),
    )


def _covered(path: str, config: pytest.Config) -> Iterator[str]:
    """The test files under one of an entry's `paths`. Below a `**`, the search skips what pytest's would."""
    root, parts = config.rootpath, path.split("/")
    top = "/".join(itertools.takewhile(lambda part: part != "**", parts)) or "."
    tops = [root / found for found in glob.glob(glob.escape(top).replace("[*]", "*"), root_dir=root)]
    files = (relative(file, root) for file in _test_files(tops, config))
    return (file for file in files if "**" not in parts or is_under(file, path))


def _test_files(tops: Iterable[Path], config: pytest.Config) -> Iterator[Path]:
    wanted, unwanted = config.getini("python_files"), config.getini("norecursedirs")
    visited = set()
    for top in tops:
        if top.is_file():
            yield top
        for folder, folders, files in os.walk(top, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = [name for name in folders if not _is_skipped(Path(folder, name), unwanted)]
            paths = (Path(folder, name) for name in files if name.endswith(".py"))
            yield from (path for path in paths if _matches(path, wanted) and path.is_file())


def _is_skipped(folder: Path, patterns: list[str]) -> bool:
    is_environment = os.path.isfile(folder / "pyvenv.cfg") or os.path.isfile(folder / "conda-meta" / "history")
    return is_environment or folder.name == "__pycache__" or _matches(folder, patterns)


def _matches(path: Path, patterns: list[str]) -> bool:
    """As in pytest, a pattern with a slash is compared with the end of the path, and any other with the name."""
    return any(
        fnmatch.fnmatch(path.as_posix(), f"*/{pattern}") if "/" in pattern else fnmatch.fnmatch(path.name, pattern)
        for pattern in patterns
    )
