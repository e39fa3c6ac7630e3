"""Writes and reads the JSON report. xdist workers send their records in the same format."""

import functools
import json
import operator
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from leakguard._files import read_at_most
from leakguard._model import BASIC_KINDS, InputError, Leak, Record, Standing
from leakguard._report import codec

VERSION = 1
SIZE_LIMIT = 256 * 1024**2  # some 200,000 leaks
_OPENING = re.compile(rb'\s*\{\s*"version":\s*\d+,\s*"leaks":')


def dumps(record: Record, standings: Sequence[Standing] = ()) -> str:
    """ASCII, because names can hold lone surrogates. One leak to a line."""
    run = codec.encode(record._replace(leaks=()))
    del run["leaks"]
    # A run can have many thousand leaks, so these go straight to the C encoder, and each frame is encoded once.
    names = codec.field_names(Leak)
    values_of = operator.attrgetter(*names)
    encode = json.JSONEncoder(default=functools.cache(codec.encode), check_circular=False).encode
    leaks = (dict(zip(names, values_of(leak), strict=True)) for leak in record.leaks)
    exemptions = [
        {"index": number - 1, "matched": matched, "status": status, "doubt": doubt}
        for number, _, matched, status, doubt, _ in standings
    ]

    def rows(items: Iterable[Any]) -> str:
        text = ",\n    ".join(map(encode, items))
        return f"[\n    {text}\n  ]" if text else "[]"

    parts = {"version": VERSION, "leaks": rows(leaks), "exemptions": rows(exemptions), "run": json.dumps(run)}
    return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in parts.items()) + "\n}\n"


def is_report(path: Path) -> bool:
    """Whether leakguard wrote the file, even if it has since been cut short or reformatted."""
    with path.open("rb") as file:
        if _OPENING.match(file.read(100)):
            return True
    try:
        read(path)
    except InputError:
        return False
    return True


def read(path: Path, shard: str | None = None) -> Record:
    """`shard` marks its leaks, so that they can be told from those of other reports once they are merged."""
    try:
        if (data := read_at_most(path, SIZE_LIMIT)) is None:
            raise InputError(f"too large: a report may hold {SIZE_LIMIT // 1024**2} MiB at most; use more shards")
        return loads(data, shard)
    except OSError as error:
        raise InputError(f"{path}: cannot read the report: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def loads(text: str | bytes, shard: str | None = None) -> Record:
    try:
        report = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON, so the report is truncated or damaged: {error}") from None
    if not isinstance(report, dict) or type(version := report.get("version")) is not int:
        raise InputError("not a leakguard report: it has no version")
    if version != VERSION:
        advice = "a newer leakguard wrote it, so upgrade" if version > VERSION else "no leakguard writes that"
        raise InputError(f"the report has version {version}, and this leakguard reads version {VERSION}; {advice}")
    if not isinstance(run := report.get("run", {}), dict):
        raise InputError("the report's 'run' is not an object")
    leaks: Any = report.get("leaks")
    for leak in leaks if isinstance(leaks, list) else ():
        if isinstance(leak, dict):
            _complete(leak, shard)
    try:
        # A report with no `kinds` is taken to have watched only the basic ones.
        return codec.decode(Record, {"kinds": list(BASIC_KINDS), **run, "leaks": leaks}, "the report")
    except codec.DecodeError as error:
        raise InputError(f"the report is damaged: {error}") from None


def _complete(leak: dict[str, Any], shard: str | None) -> None:
    if shard is not None:
        leak["shard"] = f"{shard}: {leak['shard']}" if leak.get("shard") else shard
    if isinstance(test := leak.get("test"), str) and test:
        leak.setdefault("test_file", test.partition("::")[0])
