"""Laws that hold for any run and any file."""

import datetime
import re
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from leakguard._exempt import changes
from leakguard._exempt.document import Document
from leakguard._exempt.entries import parse
from leakguard._exempt.merge import merge
from leakguard._exempt.rewrite import rewrite
from leakguard._exempt.verdict import decide
from leakguard._model import KINDS, Frame, Hang, Leak, Passing, Record, Rules
from leakguard._model import TestFile as File
from leakguard._patterns import fits
from leakguard._report import json

TODAY = datetime.date(2027, 1, 1)
PATH = Path("exemptions.toml")
TESTS = [f"{file}::test_{number}" for file in ("b/test_x.py", "a/test_y.py") for number in (2, 1)]
COMPLETE = {"kinds": frozenset(KINDS), "files": {"test_a.py": File("whole", {"test_a.py::test": "passed"})}}

any_text = st.text(st.characters() | st.sampled_from('*"\\\n\x00\x7f\udcff'), min_size=1, max_size=4)
functions = st.sampled_from(["app.run", "app.poll", "app.*"]) | any_text.map("odd.{}".format)
frames = st.builds(Frame, functions, st.just("app.py"), st.integers(1, 2))
leaks = st.builds(
    Leak,
    kind=st.sampled_from(["task", "thread", "resource", "blocking", "cancellation", "growth"]),
    origin=st.none() | frames,
    stack=st.lists(frames, max_size=2).map(tuple),
    top_function=st.none() | functions,
    seconds=st.none() | st.just(0.25),
    function=functions,
    name=st.none() | any_text,
    test=st.sampled_from([None, *TESTS]),
    shared=st.sampled_from([None, "::db[0]"]),
    created_by=st.none() | frames,
    cancelled_at=st.none() | frames,
    left=st.none() | any_text,
    generic=st.booleans(),
    sequence=st.integers(0, 2),
    worker=st.sampled_from(["gw0", "gw1"]),
)
outcomes = st.dictionaries(st.sampled_from(TESTS), st.sampled_from(["passed", "failed", "skipped", "unreached"]))
files = st.dictionaries(
    st.sampled_from(["a/test_y.py", "b/test_x.py"]), st.builds(File, st.sampled_from(["no", "part", "whole"]), outcomes)
)
records = st.builds(
    Record,
    leaks=st.lists(leaks, max_size=5).map(tuple),
    files=files,
    crashed=st.booleans(),
    incomplete=st.booleans(),
    unwatched=st.frozensets(st.sampled_from(["forked children", "child processes"])),
    swept=st.dictionaries(st.sampled_from(["conftest.py:3", "a.py:9"]), st.integers(1, 3)),
    hangs=st.lists(st.builds(Hang, test=st.sampled_from(TESTS), at=st.none() | frames), max_size=2).map(tuple),
    abandoned=st.frozensets(functions, max_size=1),
    trials=st.dictionaries(st.sampled_from(["growth", "cancellation"]), st.integers(0, 3)),
    untried=st.dictionaries(st.sampled_from(["trio", "marked"]), st.lists(st.sampled_from(TESTS)).map(tuple)),
    passing=st.frozensets(st.builds(Passing, st.just("task"), functions, st.none()), max_size=1),
)


@given(st.lists(records, min_size=2, max_size=4), st.data())
def test_merging_ignores_order_and_grouping(shards, data):
    shuffled = data.draw(st.permutations(shards))
    cut = data.draw(st.integers(1, len(shards) - 1))
    regrouped = merge([merge(shuffled[:cut]), merge(shuffled[cut:])])
    assert json.dumps(regrouped) == json.dumps(merge(shards))


@given(records)
def test_a_shard_given_twice_counts_once(record):
    assert len(merge([record, record]).leaks) == len(record.leaks)


@given(records)
def test_a_report_reads_back_whole(record):
    assert json.loads(json.dumps(record)) == record


@given(st.lists(leaks, max_size=6), st.lists(leaks, max_size=6))
def test_baseline_then_strict_passes_and_a_second_baseline_changes_nothing(first, later):
    document = Document(PATH)
    for found in (first, first + later):
        record = merge([Record(leaks=tuple(found), **COMPLETE)])
        document = rewrite(document, changes.baseline(decide(record, parse(document), TODAY, Rules()), TODAY))
        verdict = decide(record, parse(document), TODAY, Rules(strict=True))
        assert not verdict.failed
        assert not changes.baseline(verdict, TODAY).edits


comments = st.lists(st.sampled_from(["# note\n", "  #\n", "# [[exemption]]\n"]), max_size=2).map("".join)
bodies = st.sampled_from(
    ["reason = 'r'\n", 'reason="r"  # why\n', 'reason = """\n[[exemption]]\n# text"""\n', "# inside\n\nreason = 'r'\n"]
)
headers = st.sampled_from(["[[exemption]]\n", "  [[ exemption ]] # header\n"])
blocks = st.tuples(comments, headers, bodies, st.sampled_from(["live", "stale", "kept"]), st.booleans())


@given(st.lists(blocks, max_size=5), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\n"]))
def test_prune_keeps_what_it_should_byte_for_byte(drawn, newline, spacing):
    before, after, live = ["version = 1\n"], ["version = 1\n"], []
    for number, (comment, header, body, status, heading) in enumerate(drawn):
        block = f"{comment}{header}name = 'n{number}'\n{'keep = true' if status == 'kept' else 'max = 1'}\n{body}"
        if heading:  # set off by blank lines, so it is no entry's own
            before.append(f"\n# section {number}\n\n")
            after.append(before[-1])
        before.append(spacing + block)
        if status != "stale":
            after.append(block)
        if status == "live":
            live.append(Leak(kind="task", function="f", name=f"n{number}"))
    document = Document(PATH, "".join(before).replace("\n", newline))
    verdict = decide(Record(leaks=tuple(live), **COMPLETE), parse(document), TODAY, Rules())

    rest = rewrite(document, changes.prune(verdict)).text
    for piece in after:  # each survives whole and in order, with only blank lines between
        gap, found, rest = rest.partition(piece.strip("\n").replace("\n", newline) + newline)
        assert found
        assert not gap.replace(newline, "")
    assert not rest.replace(newline, "")


@given(st.text("a*?[]!\\\n", max_size=6), st.lists(st.text("a?[]\n", max_size=2), min_size=6), st.booleans())
def test_only_the_star_is_special(pattern, fillers, spoil):
    text = "".join(filler if char == "*" else char for char, filler in zip(pattern, fillers, strict=False))
    text = text.replace("?", "a") if spoil else text
    expected = re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text, re.DOTALL)
    assert fits(pattern, text) == bool(expected)


def test_a_pattern_that_would_backtrack_for_ever_is_answered():
    assert not fits("*a" * 200 + "*b", "a" * 5000)
