"""Reads flags, ini keys and markers into plain values."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from leakguard import _values as values
from leakguard._exempt.file import DEFAULT_NAME, Action
from leakguard._frontends import outputs
from leakguard._frontends.pytest import hooks
from leakguard._model import DEFAULT_KINDS, TRIAL_KINDS, InputError, Options, Rules

SCOPES = ("session", "package", "module", "class", "test", "function")
_KIND_OPTIONS = {"blocking": "blocking", "resources": "resource"}


class Policy(NamedTuple):
    """What the marker can change."""

    scope: str
    grace: float | None  # None unless the user gave one
    enabled: bool = True
    allow: tuple[str, ...] = ()
    trials: bool = True

    def of(self, node: pytest.Item | pytest.Collector) -> "Policy":
        """This policy under the node's markers. For each keyword, the nearest marker wins."""
        chosen: dict[str, Any] = {}
        for marker in node.iter_markers("leakguard"):
            where = f"{node.nodeid}: @pytest.mark.leakguard"
            if marker.args:
                raise InputError(f"{where} takes only the keywords {', '.join(self._fields)}")
            for key, value in marker.kwargs.items():
                checked = _check_marker(where, values.choice(where, key, self._fields), value)
                if checked is not None:
                    chosen.setdefault(key, checked)
        return self._replace(**chosen) if chosen else self


def _check_marker(where: str, key: str, value: object) -> object:
    name = f"{where}({key}=...)"
    if key in ("enabled", "trials"):
        if not isinstance(value, bool):
            raise InputError(f"{name}: {value!r} is not True or False")
        return value
    if value is None:
        return None
    if key == "scope":
        return values.choice(name, value, SCOPES)
    return values.seconds(name, value) if key == "grace" else values.patterns(name, value)


class Settings:
    def __init__(self, config: pytest.Config, flags: object) -> None:
        self._config, self._flags = config, flags
        self._read_paths()  # first, so that a run that is refused leaves no earlier report
        given = [name for name in ("probe", "baseline", "baseline-paths", "prune") if self._flag(name)]
        actions = [name for name in given if name != "baseline" or "baseline-paths" not in given]
        if len(actions) > 1:
            raise InputError(" and ".join(f"--leakguard-{action}" for action in actions) + " exclude one another")
        rewrites: tuple[Action, ...] = ("baseline", "baseline-paths", "prune")
        self.action = next((action for action in rewrites if action in actions), None)
        source, grace = self._read("grace", None)
        scope = values.choice(*self._read("scope", "session"), SCOPES)
        self.policy = Policy(scope, None if grace is None else values.seconds(source, grace))
        self.rules = Rules(
            strict=bool(self._read("strict", False)[1]),
            warn=values.choice(*self._read("mode", "fail"), ("fail", "warn")) == "warn",
            probe="probe" in actions,
        )
        self.kinds = values.kinds(*self._read("kinds", DEFAULT_KINDS))
        self._read_trials()
        self.hang = values.seconds(*self._read("hang", 60))
        default = Options()
        self.options = Options(
            callers=values.whole_number(*self._read("callers", default.callers)),
            blocking=values.threshold(*self._read("blocking", default.blocking)),
            resources=values.classes(*self._read("resources", default.resources)),
            judges_sweeps=values.choice(*self._read("sweeps", "trust"), ("trust", "judge")) == "judge",
        )
        # An option for a kind turns that kind on.
        self.kinds |= {kind for option, kind in _KIND_OPTIONS.items() if self._read(option, None)[1] is not None}

    def _read_trials(self) -> None:
        source, level = self._read("cancel", None)
        self.trial_levels = (
            {} if level is None else {"cancellation": values.choice(source, level, ("once", "repeated"))}
        )
        self.replay = None if (replay := self._flag("replay")) is None else str(replay)
        self.kinds = self.kinds.union(self.trial_levels, ["growth"] if self._flag("repeat") else [])
        if self.replay is not None:
            replayed = values.choice("--leakguard-replay", self.replay.partition(":")[0], TRIAL_KINDS)
            self.kinds = self.kinds.difference(TRIAL_KINDS) | {replayed}

    def _read_paths(self) -> None:
        self.json = self._path("json")
        self.exemptions = self._path("exemptions")
        exemptions = self.exemptions or self._config.rootpath / DEFAULT_NAME
        starts_run = not any(getattr(self._flags, flag, None) for flag in ("help", "version", "markers"))
        if self.json and starts_run:
            outputs.claim_json(self.json, exemptions)
        self.markdown = self._path("markdown")
        if self.markdown and starts_run:
            outputs.check_markdown(self.markdown, exemptions, self.json)

    @property
    def baselines(self) -> bool:
        return self.action in ("baseline", "baseline-paths")

    @property
    def errors_tests(self) -> bool:
        return not (self.rules.warn or self.rules.probe or self.baselines)

    def _flag(self, name: str) -> object:
        return getattr(self._flags, f"leakguard_{name}".replace("-", "_"))

    def _read(self, name: str, default: object) -> tuple[str, object]:
        """Where the value came from, and the value."""
        key = f"leakguard_{name}"
        if (value := self._flag(name)) is not None:
            return f"--leakguard-{name}", value
        value = self._ini(key)
        if isinstance(value, list) and name not in ("kinds", "resources"):
            raise InputError(f"{key}: it takes one value, not the list {value!r}")
        return key, default if value in ("", []) else value

    def _ini(self, key: str) -> object:
        """A native TOML table must match the key's declared type, but 0.5 and "0.5" should both do."""
        toml_types: list[Any] = [] if key == "leakguard_strict" else ["string", "float", "args"]
        errors = []
        while True:
            try:
                return self._config.getini(key)
            except (TypeError, ValueError, pytest.UsageError) as error:
                errors.append(error)
                if not toml_types:
                    raise InputError(f"{key}: {errors[0]}") from None
                hooks.redeclare_ini(self._config, key, toml_types.pop(0))

    def _path(self, name: str) -> Path | None:
        """A flag's path starts from where pytest was called, and an ini key's from its file."""
        source, value = self._read(name, None)
        if value is None:
            return None
        if not isinstance(value, str):
            raise InputError(f"{source}: {value!r} is not a path")
        if not value:
            raise InputError(f"{source}: the path is empty")
        config = self._config
        from_ini = config.inipath.parent if config.inipath else config.rootpath
        base = config.invocation_params.dir if source.startswith("--") else from_ini
        return Path(os.path.abspath(base / os.path.expanduser(value)))
