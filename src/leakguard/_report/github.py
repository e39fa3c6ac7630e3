"""Annotations for GitHub Actions: one for each hang and each group of leaks, at the user's line."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from leakguard._model import Frame, Verdict
from leakguard._report import summary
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

    def annotation(title: str, site: Frame | None, lines: list[str]) -> str:
        properties = {}
        if site is not None:
            # GitHub wants paths from the top of the checkout, which may be above pytest's rootdir.
            file = root / site.file
            file = Path(os.path.relpath(file, workspace) if file.is_relative_to(workspace) else site.file)
            properties = {"file": plain(file.as_posix()), "line": str(site.line)}
        properties["title"] = f"leakguard: {plain(title)}"
        settings = ",".join(f"{key}={value.translate(_PROPERTY)}" for key, value in properties.items())
        message = "\n".join(map(plain, lines))
        return f"::{level} {settings}::{message.translate(_MESSAGE)}"

    hangs = summary.hangs(verdict.record)[: _MOST // 2]  # the other half is kept for leaks
    for hang in hangs:
        yield annotation(summary.hang_headline(hang), hang.at, hang.report.splitlines())
    groups, room = grouped(verdict.offending), _MOST - len(hangs)
    shown = len(groups) if len(groups) <= room else room - 1
    for group in groups[:shown]:
        yield annotation(group.title, group.site, [group.title, *fact_lines(group.facts(verdict.record.sources))])
    if rest := groups[shown:]:
        lines = [*(f"{group.title} {group.brief}" for group in rest[:20]), "The step's log describes them."]
        yield annotation(f"{count(len(rest), 'more group')} of leaks", None, lines)
