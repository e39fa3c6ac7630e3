"""`leakguard report` on stored reports, good and bad."""

import json
from pathlib import Path

import pytest

from leakguard._frontends.cli import main

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)


def test_version_1_files_open_whole(capsys):
    """These files are what users have stored. Never regenerate them; add others for a new version."""
    arguments = ["report", str(STORED / "report-1.json"), "--exemptions", str(STORED / "exemptions-1.toml")]
    assert main([*arguments, "--format", "json"]) == 1
    read, stored = json.loads(capsys.readouterr().out), json.loads((STORED / "report-1.json").read_text())
    assert [leak | old for leak, old in zip(read["leaks"], stored["leaks"], strict=True)] == read["leaks"]
    assert read["run"] | stored["run"] == read["run"]
    assert [entry["status"] for entry in read["exemptions"]] == ["live", "expired", "kept"]


@pytest.mark.parametrize(("format_", "start"), [("text", "1 leaked task"), ("markdown", "## leakguard: 2 leaks")])
def test_formats(capsys, format_, start):
    assert main(["report", str(STORED / "report-1.json"), "--format", format_]) == 1
    assert capsys.readouterr().out.startswith(start)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "truncated"),
        ('{"version": 1, "leaks": [{"kind": "ta', "truncated"),
        ('{"version": 2, "leaks": []}', "newer leakguard"),
        ("[1]", "not a leakguard report"),
        ('{"version": 1}', "'leaks' cannot be None"),
        ('{"version": 1, "leaks": [{"kind": 3, "function": "f"}]}', "'kind' cannot be 3"),
        ('{"version": 1, "leaks": [{}]}', "lacks"),
    ],
)
@pytest.mark.parametrize("command", ["report", "prune"])
def test_a_bad_report_is_named(capsys, command, content, cause):
    if content is not None:
        Path("shard-2.json").write_text(content)
    assert main([command, str(STORED / "report-1.json"), "shard-2.json"]) == 4
    message = capsys.readouterr().err
    assert "shard-2.json" in message
    assert cause in message


@pytest.mark.parametrize("arguments", [[], ["report"], ["report", "a.json", "--format", "pdf"]])
def test_bad_usage_exits_with_4(arguments):
    with pytest.raises(SystemExit, match="4"):
        main(arguments)
