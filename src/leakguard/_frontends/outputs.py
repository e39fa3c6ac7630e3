"""Writes report files, and refuses to write over anything else."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from leakguard._files import CODE, check_folder, is_code, is_stream, replace_file
from leakguard._model import InputError, Record, Verdict

_PROJECT_PAGES = ("readme", "changelog", "changes", "contributing", "license")
_TEMPORARY = ".leakguard-report-"
_FORGOTTEN = "was the option's value left out?"


def claim_json(path: Path, exemptions: Path) -> None:
    """Before the run: mark the report as incomplete, so that a run that never ends leaves no earlier one."""
    from leakguard._report import json

    with _writing(path):
        if is_stream(path):
            return
        _check_name(path, exemptions)
        if _size(path) and not json.is_report(path):
            raise _refusal(path, f"it holds something other than a leakguard report; {_FORGOTTEN}")
        replace_file(path, json.dumps(Record(incomplete=True)).encode(), prefix=_TEMPORARY)


def check_markdown(path: Path, exemptions: Path, json: Path | None) -> None:
    """Before the run: fail now if the report could not be appended, or would spoil the file."""
    with _writing(path):
        if is_stream(path):
            return
        _check_name(path, exemptions)
        if json is not None and _same(path, json):
            raise _refusal(path, "the JSON report goes there")
        if _size(path) and not _is_summary(path):
            raise _refusal(path, f"it is neither a job summary nor an earlier report; {_FORGOTTEN}")
        if path.exists():
            path.open("ab").close()
        else:
            check_folder(path)


def write_json(path: Path, verdict: Verdict) -> None:
    from leakguard._report import json

    with _writing(path):
        replace_file(path, json.dumps(verdict.record, verdict.standings).encode(), prefix=_TEMPORARY)


def append_markdown(path: Path, verdict: Verdict) -> None:
    from leakguard._report import markdown

    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        used = _size(path)
        with path.open("ab") as file:
            file.write((("\n\n" if used else "") + markdown.report(verdict, used)).encode())


def _check_name(path: Path, exemptions: Path) -> None:
    if path.is_dir():
        raise _refusal(path, "it is a folder")
    if (blocker := next((parent for parent in path.parents if parent.exists()), None)) and not blocker.is_dir():
        raise _refusal(path, f"{blocker} is not a folder")
    if _same(path, exemptions):
        raise _refusal(path, "it is the exemption file")
    if is_code(path, (*CODE, ".toml")):
        raise _refusal(path, f"it is a source or configuration file; {_FORGOTTEN}")


def _is_summary(path: Path) -> bool:
    if _same(path, Path(os.environ.get("GITHUB_STEP_SUMMARY", ""))):
        return True
    if path.suffix.lower() in (".md", ".markdown"):  # other steps of a job write there too
        return path.stem.lower() not in _PROJECT_PAGES
    with path.open("rb") as file:
        return re.search(rb"^## leakguard: ", file.read(1024**2), re.MULTILINE) is not None


def _same(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else os.path.realpath(one) == os.path.realpath(other)


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _refusal(path, error.strerror or str(error)) from None


def _refusal(path: Path, cause: str) -> InputError:
    return InputError(f"{path}: cannot write the report: {cause}")
