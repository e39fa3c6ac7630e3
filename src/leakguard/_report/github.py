"""Annotations for GitHub Actions: one for each group, at the line to look at first."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from leakguard._model import Verdict
from leakguard._report.groups import grouped
from leakguard._report.terminal import fact_lines
from leakguard._report.words import count, plain

_MOST = 10  # GitHub shows no more of one level for a step
_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(verdict: Verdict, root: Path, environment: Mapping[str, str]) -> Iterator[str]:
    if environment.get("GITHUB_ACTIONS") != "true":
        return
    workspace = Path(environment.get("GITHUB_WORKSPACE") or root)
    level = "error" if verdict.enforced else "warning"
    groups = grouped(verdict.offending)
    shown = len(groups) if len(groups) <= _MOST else _MOST - 1
    for group in groups[:shown]:
        headline = plain(f"{group.headline}: {group.first.function}")
        properties = {}
        if (site := group.site) is not None:
            # GitHub wants paths from the top of the checkout, which may be above pytest's rootdir.
            file = root / site.file
            file = Path(os.path.relpath(file, workspace) if file.is_relative_to(workspace) else site.file)
            properties = {"file": plain(file.as_posix()), "line": str(site.line)}
        properties["title"] = f"leakguard: {headline}"
        settings = ",".join(f"{key}={value.translate(_PROPERTY)}" for key, value in properties.items())
        message = "\n".join([headline, *fact_lines(group.facts(verdict.record.sources))])
        yield f"::{level} {settings}::{message.translate(_MESSAGE)}"
    if rest := groups[shown:]:
        title = f"leakguard: {count(len(rest), 'more group')} of leaks"
        lines = [plain(f"{group.headline}: {group.first.function} {group.brief}") for group in rest[:20]]
        message = "\n".join([*lines, "The step's log describes them."])
        yield f"::{level} title={title.translate(_PROPERTY)}::{message.translate(_MESSAGE)}"
