"""Writes report files."""

from pathlib import Path

from leakguard._files import replace_file
from leakguard._model import InputError, Verdict


def check_target(path: Path) -> None:
    """Fail before the run, not after it, where that can be foreseen."""
    blocker = next((parent for parent in path.parents if parent.exists()), None)
    if path.is_dir() or (blocker is not None and not blocker.is_dir()):
        cause = "it is a folder" if path.is_dir() else f"{blocker} is not a folder"
        raise InputError(f"{path}: cannot write the report: {cause}")


def write_json(path: Path, verdict: Verdict) -> None:
    from leakguard._report import json

    try:
        replace_file(path, json.dumps(verdict.record, verdict.standings).encode())
    except OSError as error:
        raise InputError(f"{path}: cannot write the report: {error.strerror}") from None


def append_markdown(path: Path, verdict: Verdict) -> None:
    from leakguard._report import markdown

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(("\n\n" if file.seekable() and file.tell() else "") + markdown.report(verdict))
    except OSError as error:
        raise InputError(f"{path}: cannot write the report: {error.strerror}") from None
