"""Follows docs/tutorial.md on a copy: its own diffs, its own commands, and the output and counts that it states."""

import collections
import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def apply(diff, root):
    """Apply a one-file diff as strictly as `git apply` does, without needing git."""
    head, *hunks = re.split(r"^@@ -(\d+),(\d+) \+\d+,(\d+) @@\n", diff, flags=re.MULTILINE)
    path = root / re.fullmatch(r"--- a/(.+)\n\+\+\+ b/\1\n", head)[1]
    lines = path.read_text().splitlines()
    for index in reversed(range(0, len(hunks), 4)):
        start, old_count, new_count = map(int, hunks[index : index + 3])
        body = hunks[index + 3].splitlines()
        old, new = ([line[1:] for line in body if not line.startswith(other)] for other in "+-")
        assert (lines[start - 1 : start - 1 + old_count], len(new)) == (old, new_count)
        lines[start - 1 : start - 1 + old_count] = new
    path.write_text("\n".join(lines) + "\n")


def run(console, root, environment):
    """Run a console block's command, check the lines that it shows, and return the leaks."""
    command, *shown = console.splitlines()
    assert command.startswith("$ pytest ")
    report = root / "report.json"
    arguments = [sys.executable, "-m", *shlex.split(command)[1:], f"--leakguard-json={report}"]
    result = subprocess.run(arguments, cwd=root, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    printed = (line.split() for line in result.stdout.splitlines())
    for line in shown:
        assert line.split() in printed, f"{line!r} is missing, or out of order, in:\n{result.stdout}"
    return json.loads(report.read_text())["leaks"]


@pytest.mark.timeout(600)
def test_tutorial_takes_the_example_from_51_leaks_to_none(tmp_path, environment):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    # In the repository the samples are own code, which decides the lines that a report leads with.
    shutil.copytree(ROOT / "src", tmp_path / "src")
    environment["PYTHONPATH"] = str(tmp_path / "src")
    for name in ("pyproject.toml", "exemptions.toml"):
        shutil.copy(ROOT / name, tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text()

    seen = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if language == "diff":
            apply(block, tmp_path)
            continue
        leaks = run(block, tmp_path, environment)
        entries = tomllib.loads((tmp_path / "exemptions.toml").read_text()).get("exemption", [])
        counts = collections.Counter(leak["function"] for leak in leaks)
        assert {entry["function"]: entry["max"] for entry in entries} == counts
        if not seen:
            assert [entry["max"] for entry in entries] == [17, 6, 13, 13, 2]
            assert len({leak["package"] for leak in leaks}) == 5
        seen.append((len(leaks), len(entries)))

    stated = [(int(leaks), int(entries)) for leaks, entries in re.findall(r"\| (\d+) \| (\d+) \|", page)]
    assert seen == [*stated, (0, 0)]
    assert (stated[0], stated[-1]) == ((51, 5), (0, 0))
