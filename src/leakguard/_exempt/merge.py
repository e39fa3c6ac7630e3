"""Merges the records of xdist workers or CI shards. Neither their order nor their grouping changes the result."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, get_args

from leakguard._model import TRIAL_KINDS, Collected, Leak, Outcome, Record, TestFile

T = TypeVar("T")


def merge(records: Sequence[Record]) -> Record:
    files = _union([record.files for record in records], _merge_files)
    sources = _union([record.sources for record in records], max)
    untried = _union([record.untried for record in records], lambda lists: sum(lists, ()))
    return Record(
        leaks=in_collection_order(_once_each(records), files),
        kinds=frozenset.intersection(*(record.kinds for record in records)),
        files=files,
        suite=frozenset().union(*(record.suite for record in records)),
        searched=frozenset().union(*(record.searched for record in records)),
        crashed=any(record.crashed for record in records),
        stragglers=sum(record.stragglers for record in records),
        passing=frozenset().union(*(record.passing for record in records)),
        raised=frozenset().union(*(record.raised for record in records)),
        faults=frozenset().union(*(record.faults for record in records)),
        sources=sources,
        unwatched=frozenset().union(*(record.unwatched for record in records)),
        blind=any(record.blind for record in records),
        swept=dict(sorted(_union([record.swept for record in records], sum).items())),
        incomplete=any(record.incomplete for record in records),
        exemptions_file=min((record.exemptions_file for record in records if record.exemptions_file), default=None),
        abandoned=frozenset().union(*(record.abandoned for record in records)),
        hangs=tuple(sorted({hang for record in records for hang in record.hangs}, key=str)),
        trials=dict(sorted(_union([record.trials for record in records], sum).items())),
        repeated=all(record.repeated for record in records),
        untried={reason: tuple(sorted(set(tests))) for reason, tests in sorted(untried.items())},
    )


def _union(mappings: list[Mapping[str, T]], combine: Callable[[list[T]], T]) -> dict[str, T]:
    """Keys keep their order if every mapping agrees on it, and are sorted as pytest sorts paths if not."""
    mappings = [mapping for mapping in mappings if mapping]
    if len(mappings) <= 1:
        return dict(*mappings)
    keys = list(mappings[0])
    if any(list(mapping) != keys for mapping in mappings):
        keys = sorted(set().union(*mappings), key=lambda key: key.split("/"))
    return {key: combine([mapping[key] for mapping in mappings if key in mapping]) for key in keys}


def _merge_files(files: list[TestFile]) -> TestFile:
    """`Collected` and `Outcome` list their values in rising order of precedence."""
    collected = max((file.collected for file in files), key=get_args(Collected).index)
    rank = get_args(Outcome).index
    return TestFile(collected, _union([file.tests for file in files], lambda outcomes: max(outcomes, key=rank)))


def _once_each(records: Sequence[Record]) -> Iterable[Leak]:
    """What several processes repeat (a test, an import, a wider fixture) counts once, at its highest."""
    records = [record for record in records if record.leaks]
    if len(records) == 1:
        return records[0].leaks
    rivals: dict[object, list[list[Leak]]] = {}
    for record in records:
        own: dict[object, list[Leak]] = {}
        for leak in record.leaks:
            own.setdefault(_identity(leak), []).append(leak)
        for key, leaks in own.items():
            rivals.setdefault(key, []).append(leaks)
    winners = (each[0] if len(each) == 1 else min(each, key=_rank) for each in rivals.values())
    return [leak for leaks in winners for leak in leaks]


def _identity(leak: Leak) -> object:
    """Equal for leaks that two processes may both have found."""
    if leak.kind in TRIAL_KINDS:  # each process blames the first of its own tests that shows the fault
        return leak.kind, leak.function, leak.origin if leak.kind == "cancellation" else None
    return leak.shared or leak.test, leak.kind, leak.function, leak._creator


def _rank(leaks: list[Leak]) -> tuple[int, list[str], list[str]]:
    # The text only breaks ties, and leaves out what each process decided for itself.
    texts = (repr(dataclasses.replace(leak, exempt=False, exemption=None)) for leak in leaks)
    return -len(leaks), sorted(leak.test or "" for leak in leaks), sorted(texts)


def in_collection_order(leaks: Iterable[Leak], files: Mapping[str, TestFile]) -> tuple[Leak, ...]:
    places = {test: place for place, test in enumerate(test for file in files.values() for test in file.tests)}

    def key(leak: Leak) -> tuple[Any, ...]:
        place = -1 if leak.test is None else places.get(leak.test, len(places))
        return place, leak.test or "", leak.sequence, leak.shared or "", leak.kind, leak.function, leak._creator or ""

    return tuple(sorted(leaks, key=key))
