"""What reports say of origins and of each kind, from hand-built leaks."""

import dataclasses
import datetime
from pathlib import Path

import pytest

from leakguard._exempt.merge import merge
from leakguard._exempt.verdict import decide
from leakguard._frontends.pytest.outcomes import _leak_errors
from leakguard._model import KINDS, Entry, Frame, Leak, Passing, Record, Rules
from leakguard._model import TestFile as File
from leakguard._report import github, markdown, terminal

OWN, TEST = Frame("shop.open_store", "shop.py", 6), Frame("test_shop.test_it", "test_shop.py", 5)
LIBRARY = Frame("dbpool.Pool.open", "/venv/lib/site-packages/dbpool.py", 10)
LEAK = Leak(kind="task", function="shop.poll", test="test_shop.py::test_it", created_by=OWN, origin=OWN)


def like(**fields):
    return dataclasses.replace(LEAK, **fields)


def judge(*leaks, **fields):
    return decide(Record(leaks=leaks, **fields), [], datetime.date(2027, 1, 1), Rules())


def lines_of(verdict):
    return [line.text for line in terminal.report(verdict)]


def annotations(verdict):
    return list(github.annotations(verdict, Path("/work"), {"GITHUB_ACTIONS": "true"}))


def test_a_block_leads_with_the_users_own_line():
    verdict = judge(like(created_by=LIBRARY, test_line=TEST))
    assert lines_of(verdict)[1:5] == [
        "  started at  shop.py:6 in shop.open_store",
        "  through     site-packages/dbpool.py:10 in dbpool.Pool.open",
        "  in test     test_shop.py:5 in test_shop.test_it",
        "  blamed on   test_shop.py::test_it",
    ]
    assert annotations(verdict)[0].startswith("::error file=shop.py,line=6,")


def test_it_is_now_at_the_users_line_even_if_python_lies_in_the_project():
    stack = (OWN, LIBRARY, Frame("asyncio.tasks.sleep", ".conda/lib/python3.11/asyncio/tasks.py", 1))
    text = "\n".join(lines_of(judge(like(stack=stack, top_function=LIBRARY.function))))
    assert "now at      shop.py:6" in text


def test_a_line_is_shown_once():
    text = "\n".join(lines_of(judge(like(created_by=TEST, origin=TEST, test_line=TEST, callers=(TEST,)))))
    assert text.count("test_shop.py:5") == 1


def test_a_shared_helper_shows_each_of_its_callers():
    leaks = [like(callers=(Frame("orders.place", "orders.py", line), TEST), test_line=TEST) for line in (11, 22)]
    assert [line.split(" in ")[0].strip() for line in lines_of(judge(*leaks)) if "orders.py" in line] == [
        "called from orders.py:11",
        "also from   orders.py:22",
    ]


def test_own_codes_leaks_come_first():
    noise = [like(function="lib.idle", created_by=LIBRARY, origin=None)] * 9
    pools = [like(function="lib.reap", created_by=LIBRARY)] * 5
    headlines = [line.split()[-1] for line in lines_of(judge(*noise, *pools, LEAK)) if " leaked " in line]
    assert headlines == ["shop.poll", "lib.reap", "lib.idle"]


def test_every_group_shows_its_test_and_line_and_github_gets_ten():
    leaks = [like(test=f"t.py::test_{n}_", origin=Frame("shop.f", f"shop_{n}.py", 7)) for n in range(40)]
    verdict = judge(*leaks)
    for text in ("\n".join(lines_of(verdict)), markdown.report(verdict), terminal.error_text(leaks, {})):
        assert all(f"test_{n}_" in text and f"shop_{n}.py:7" in text for n in range(40))
    *each, rest = annotations(verdict)
    assert (len(each), "31 more groups" in rest) == (9, True)
    assert all("file=" in line for line in annotations(judge(*leaks[:10])))


@pytest.mark.parametrize("used", [0, 900_000])
def test_a_job_summary_stays_under_githubs_limit(used):
    text = markdown.report(judge(*(like(function=f"{'é' * 3000}{n}") for n in range(300))), used)
    assert 50_000 < len(text.encode()) < 1024**2 - used
    assert (text.count("```") % 2, "would not fit" in text.splitlines()[-1]) == (0, True)


def test_stuck_tasks_are_called_so():
    assert "able to wake at least 1 of them" in "\n".join(lines_of(judge(like(stuck=True), LEAK)))
    assert "wake" not in "\n".join(lines_of(judge(LEAK)))


def test_sweeps_are_summed_in_one_line():
    swept = merge([Record(swept={"conftest.py:8": 2}), Record(swept={"conftest.py:8": 3})]).swept
    assert lines_of(judge(swept=swept))[:-1] == [
        "leakguard: only the sweep at conftest.py:8 ended 5 tasks; see --leakguard-sweeps=judge"
    ]


@pytest.mark.parametrize(
    ("leak", "phrases"),
    [
        (like(kind="resource"), ["1 resource that nobody closed", "opened at"]),
        (like(kind="unawaited"), ["1 coroutine never awaited", "called at"]),
        (
            like(kind="exception", error="KeyError: 'title'", stack=(OWN,), top_function=OWN.function, origin=TEST),
            ["1 exception raised and nobody looked", "KeyError: 'title'", "raised at"],
        ),
        (
            like(kind="blocking", seconds=0.3142, stack=(OWN, LIBRARY), top_function=LIBRARY.function, origin=TEST),
            ["1 step held the loop for 0.31 s", "held at", "dbpool.py:10"],
        ),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_each_kind_has_its_words_in_every_format(leak, phrases):
    verdict, step = judge(leak), KINDS[leak.kind].next_step
    (junit,), (annotation,) = _leak_errors([leak], verdict), annotations(verdict)
    for text in ("\n".join(lines_of(verdict)), markdown.report(verdict), annotation, junit.longrepr):
        assert [phrase for phrase in [*phrases, "shop.py:6", step] if phrase not in text] == []
        assert "1 leaked" not in text
    assert junit.longrepr.endswith(step)
    assert "file=shop.py,line=6" in annotation


def test_a_kind_from_a_later_release_is_still_reported():
    assert lines_of(judge(like(kind="fiber")))[0] == "1 leaked fiber: shop.poll"


@pytest.mark.parametrize(
    ("fix", "step"), [("await engine.dispose()", "await engine.dispose()"), ("db.Pool.close", "call db.Pool.close()")]
)
def test_the_next_step_is_the_real_call(fix, step):
    assert f"  next step   {step}" in lines_of(judge(like(kind="resource", likely_fix=fix)))


def test_only_a_shared_fixture_leads_the_blame():
    own, shared = (lines_of(judge(like(fixture="client", shared=shared))) for shared in (None, "::client[0]"))
    assert "  blamed on   test_shop.py::test_it, via fixture client" in own
    assert "  blamed on   fixture client, set up for test_shop.py::test_it" in shared


def test_only_the_users_lines_are_coloured():
    verdict = judge(like(created_by=LIBRARY))
    _, own, library, *_ = (line.coloured for line in terminal.report(verdict))
    assert own == "  started at  \x1b[1;36mshop.py:6\x1b[0m in shop.open_store"
    assert "\x1b" not in library + terminal.Line(annotations(verdict)[0]).coloured


def test_the_last_line_names_the_kinds_that_are_off():
    assert lines_of(judge(kinds=set(KINDS) - {"blocking", "growth", "cancellation", "timer"})) == [
        "leakguard: no leaks (off: blocking, cancellation, growth)"
    ]


def test_stragglers_are_named_or_not_mentioned():
    verdict = judge(stragglers=1, passing={Passing("thread", "shop.flush", None)})
    assert len(lines_of(verdict)) == 1
    assert "  thread shop.flush" in [line.text for line in terminal.report(verdict, verbose=True)]


def test_a_stale_entry_under_strict_is_the_last_line():
    record = Record(files={"t.py": File("whole", {"t.py::a": "passed"})})
    verdict = decide(record, [Entry({"function": "gone"}, "r")], datetime.date(2027, 1, 1), Rules(strict=True))
    assert lines_of(verdict)[-1] == "leakguard: failed for 1 stale exemption: run --leakguard-prune"


def test_what_any_worker_abandoned_is_named():
    abandoned = merge([Record(abandoned=frozenset({name})) for name in ("shop.poll", "shop.flush")]).abandoned
    assert lines_of(judge(abandoned=abandoned))[1:3] == ["  shop.flush", "  shop.poll"]
