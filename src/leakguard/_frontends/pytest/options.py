"""Flags, ini keys and the marker. pytest loads this in every run, so it is cheap and patches nothing.

PYTEST_DONT_REWRITE: a trial process imports it before pytest does, which would otherwise warn.
"""

import re
from collections.abc import Generator

import pytest

LOADED = pytest.StashKey[bool]()
_VALUES = [
    ("scope", "SCOPE", "when leaks are judged: session (default), package, module, class or test"),
    ("mode", "MODE", "fail (default), or warn to report leaks and change no outcome"),
    (
        "grace",
        "SECONDS",
        "the longest wait for suspects to finish, sleepers too (default: 0.5, and no sleeper is woken)",
    ),
    ("kinds", "LIST", "what to watch: default, all (adds blocking and file), or any kinds by name"),
    ("blocking", "SECONDS", "how long one step may hold its loop, for the kind blocking (default: 0.1)"),
    ("resources", "LIST", "more classes to watch, as module.qualname, for the kind resource"),
    ("sweeps", "MODE", "trust (default), or judge to report tasks that only your own catch-all sweep ends"),
    ("hang", "SECONDS", "print who waits for whom once a test has lasted this long; 0 for never (default: 60)"),
    ("callers", "N", "also record N callers above the line that started each leak (default: 0)"),
    ("exemptions", "PATH", "the exemption file (default: exemptions.toml in rootdir, if it is there)"),
    ("json", "PATH", "write the JSON report there"),
    ("markdown", "PATH", "append the report there as Markdown"),
]
_SWITCHES = {
    "strict": "stale and expired exemptions fail the run too, as does anything that was not watched",
    "probe": "apply no exemption and fail nothing; print the leak table and each exemption's status",
    "baseline": "add exemptions for today's leaks, which then do not fail this run",
    "baseline-paths": "the same, but each new exemption holds only for the test files that leak today",
    "repeat": "repeat each test that passed, and report what grows with each round (the kind growth)",
    "prune": "delete stale exemptions, and lower each max to today's count",
}
# Whole spellings, since an option with an optional value would swallow a test path that follows it.
_CANCEL = {
    "": ("once", "rerun tests with a cancellation at each await, and report what is left (the kind cancellation)"),
    "=once": ("once", "the same: awaits in cleanup are left alone"),
    "=repeated": ("repeated", "the same, but awaits in cleanup are cancelled too, as in an anyio cancel scope"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("leakguard", "leaks and hangs of asyncio code (on with -p leakguard, or any of these)")
    for name, placeholder, text in _VALUES:
        group.addoption(f"--leakguard-{name}", metavar=placeholder, help=text)
        if placeholder == "LIST":
            parser.addini(f"leakguard_{name}", text, "args")
        else:
            parser.addini(f"leakguard_{name}", text)
    for name, text in _SWITCHES.items():
        group.addoption(f"--leakguard-{name}", action="store_true", default=None, help=text)
    parser.addini("leakguard_strict", _SWITCHES["strict"], "bool", default=False)
    for suffix, (level, text) in _CANCEL.items():
        group.addoption(
            f"--leakguard-cancel{suffix}", action="store_const", const=level, dest="leakguard_cancel", help=text
        )
    parser.addini("leakguard_cancel", "once or repeated: as --leakguard-cancel")
    group.addoption("--leakguard-replay", metavar="TRIAL", help="run only this trial, as a finding's last line says")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, object, object]:
    """Watching starts before the conftest files are imported."""
    run = _start(early_config, early_config.known_args_namespace)
    result = yield
    if run is not None:
        early_config.pluginmanager.register(run, "leakguard-run")
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "leakguard(enabled=True, scope=None, grace=None, allow=(), trials=True): how leakguard treats these tests",
    )
    if (run := _start(config, config.option)) is not None:  # named in a conftest's `pytest_plugins`
        config.pluginmanager.register(run, "leakguard-run")


@pytest.hookimpl(wrapper=True)
def pytest_report_header(config: pytest.Config) -> Generator[None, list[object], list[object]]:
    """pytest's `plugins:` line goes by entry points, which say nothing of whether leakguard is on."""
    results = yield
    plugins = []
    for lines in results:
        if isinstance(lines, list) and lines and str(lines[-1]).startswith("plugins: "):
            listed = lines.pop().removeprefix("plugins: ").split(", ")
            plugins = [name for name in listed if not re.match(r"leakguard-\d", name)]
            break
    else:
        lines = []
        results.insert(0, lines)  # printed last
    if LOADED in config.stash:
        from importlib import metadata

        plugins += [f"leakguard-{found.version}" for found in metadata.distributions(name="pytest-leakguard")][:1]
    if plugins:
        lines.append(f"plugins: {', '.join(plugins)}")
    return results


def _start(config: pytest.Config, flags: object) -> object:
    names = [*(name for name, *_ in _VALUES), *_SWITCHES, "cancel", "replay"]
    flagged = any(getattr(flags, f"leakguard_{name}".replace("-", "_"), None) is not None for name in names)
    if LOADED in config.stash or not (flagged or config.pluginmanager.has_plugin("leakguard")):
        return None
    config.stash[LOADED] = True
    from leakguard._frontends.pytest import hooks

    hooks.stop_rewriting_asserts(config, "leakguard")
    from leakguard._frontends.pytest.plugin import Run

    return Run(config, flags)
