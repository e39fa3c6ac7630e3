"""The exemption file as people type and save it."""

import codecs
import datetime
import os

import pytest

from leakguard._exempt.document import SIZE_LIMIT
from leakguard._exempt.file import Exemptions
from leakguard._model import Frame, InputError, Leak, Record, Rules
from leakguard._model import TestFile as File

ENTRY = "[[exemption]]\nfunction = 'shop.Bus.run'\nreason = 'Zoë knows.'\n"
LEAK = Leak(
    kind="task",
    name="bus[1]",
    function="shop.Bus.run",
    test="tests/net/test_a.py::test",
    test_file="tests/net/test_a.py",
    created_by=Frame("shop.Bus.start", "shop.py", 3),
    stack=(Frame("shop.Bus.run", "shop.py", 7), Frame("shop.poll", "shop.py", 9), Frame("asyncio.tasks.sleep", "t", 1)),
    top_function="shop.poll",
)
RUN = {"files": {LEAK.test_file: File("whole", {LEAK.test: "passed"})}, "searched": frozenset(".")}


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "exemptions.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Exemptions(path, ".", required=True)

    return load


def judge(exemptions, *leaks):
    return exemptions.decide(Record(leaks=leaks, **RUN), Rules())


@pytest.mark.parametrize(
    "paths",
    [
        '"tests/net"',
        '["./tests/net/"]',
        r"['tests\net']",
        r'["tests\\net\\"]',
        r'["tests\net"]',
        '[\n  "docs",\n  ".\\tests\\net\\",\n]',
        '"tests/*/test_a.py"',
        '"."',
        '"docs, tests/net"',
        '["**/test_a.py"]',
        '"tests/**/net/**"',
    ],
)
def test_paths(load, paths):
    assert not judge(load(f"{ENTRY}paths = {paths}\n"), LEAK).offending


@pytest.mark.parametrize("date", ["2027-06-30", '"2027-06-30"', "2027-06-30T12:00:00Z"])
def test_an_entry_holds_through_its_last_day(load, date):
    exemptions = load(f"{ENTRY}expires = {date}\n")
    for day, status in [(datetime.date(2027, 6, 30), "live"), (datetime.date(2027, 7, 1), "expired")]:
        exemptions.today = day
        assert judge(exemptions, LEAK).standings[0].status == status


@pytest.mark.parametrize(
    ("matcher", "matches"),
    [
        ("function = '*.run'", True),
        ("function = 'shop.Bus'", False),
        ("function = ' shop.Bus.run '", True),
        ("origin = 'shop.*'", False),
        ("name = '*'\npaths = '**/test_b.py'", False),
        ("top_function = 'shop.poll'", True),
        ("top_function = 'shop.Bus.run'", False),
        ("any_function = 'asyncio.*.sleep'", True),
        ("created_by = 'shop.*.start'", True),
        ("name = 'bus[1]'", True),
        ("name = 'bus?1?'", False),
        ("name = '*'\nkind = 'thread'", False),
        ("name = '*'\ndaemon = false", False),
        ("name = '*'\npaths = 'tests/ne'", False),
    ],
)
def test_matchers(load, matcher, matches):
    assert judge(load(f"[[exemption]]\nreason = 'r'\n{matcher}"), LEAK).record.leaks[0].exempt is matches


def test_overflow_does_not_fall_through(load):
    verdict = judge(load(f"{ENTRY}max = 1\n{ENTRY}"), LEAK, LEAK)
    assert [(leak.exempt, leak.exemption) for leak in verdict.record.leaks] == [(True, 0), (False, 0)]
    assert [standing.status for standing in verdict.standings] == ["over", "stale"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ENTRY + "expirse = 2020-01-01", r"exemption 1 \(function = 'shop.Bus.run'\): .*did you mean 'expires'"),
        (ENTRY.replace("exemption", "exemptions"), "did you mean 'exemption'"),
        (ENTRY.replace("[[exemption]]", "[exemption]"), "double brackets"),
        ("reason = 'r'", "must come after"),
        (ENTRY + ENTRY + "max = true", "exemption 2 .*'max' must be a whole number"),
        (ENTRY + "keep = 'yes'", "'keep' must be true or false"),
        (ENTRY + "kind = 'fiber'", "unknown kind 'fiber'"),
        (ENTRY + "expires = '30/06/2027'", "a date such as"),
        (ENTRY + "paths = []", "'paths' must be"),
        (ENTRY + "paths = 'a.py::test'", "files and folders"),
        ("[[exemption]]\nkind = 'task'\nreason = 'r'", "at least one of function"),
        ("[[exemption]]\nname = 'x'", "needs a 'reason'"),
        ("version = '1'", "a number with no quotes"),
        ("version =\xa01", r"line 1.*version =\\xa01"),
        ("version = 2", "unknown version 2"),
        ("x = " + "[" * 5000, "not valid TOML"),
        (ENTRY.encode("cp1252"), "line 3 is not valid UTF-8"),
        (b"#" * (SIZE_LIMIT + 1), "4 MiB at most"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_a_bad_file_is_named_with_its_cause(load, content, message):
    with pytest.raises(InputError, match=f"exemptions.toml: .*{message}"):
        load(content)


@pytest.mark.parametrize(
    ("entry", "hint"),
    [
        ("function = 'store.Bus.run'", "nearly matches: its function is store.Bus.run"),
        ("function = 'shop.Bus.run'\npaths = 'tests/db'", "do not cover tests/net/test_a.py"),
        ("function = 'shop.Bus.run'\nexpires = 2020-01-01", "expired on 2020-01-01"),
        ("function = 'shop.Bus.run'\nkind = 'thread'", "says kind = thread"),
        ("function = 'shop.Cache.run'", None),
    ],
)
def test_near_misses(load, entry, hint):
    found = judge(load(f"[[exemption]]\nreason = 'r'\n{entry}"), LEAK).near_misses.get("shop.Bus.run")
    assert found is None if hint is None else hint in found


@pytest.mark.parametrize(
    ("mark", "codec"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")]
)
def test_a_rewrite_keeps_the_encoding_and_line_ends(load, mark, codec):
    def saved(text):
        return mark + text.replace("\n", "\r\n").encode(codec)

    kept = f'# Ours.\nversion = 1\n\n{ENTRY}paths = "tests\\net"\nmax   = {{}} # for now\n'
    exemptions = load(saved(kept.format(5) + "\n# Gone.\n[[exemption]]\nname = 'x'\nreason = 'r'\n"))
    exemptions.update("prune", judge(exemptions, LEAK, LEAK))
    assert exemptions.path.read_bytes() == saved(kept.format(2))
    exemptions.update("baseline", judge(exemptions, Leak(kind="task", function="new.run")))
    text = exemptions.path.read_bytes()[len(mark) :].decode(codec)
    assert (text.count("\n") == text.count("\r\n"), 'function = "new.run"' in text) == (True, True)


def test_entries_in_an_inline_array_are_rewritten_too(load):
    exemptions = load(
        "exemption = [\n  {name = 'gone', reason = 'r'},\n  {function = '*.run', max = 9, reason = 'r'},\n]\n"
    )
    exemptions.update("prune", judge(exemptions, LEAK))
    exemptions.update("baseline", judge(exemptions, Leak(kind="task", function="new.poll")))
    assert [(entry.title, entry.max) for entry in exemptions.entries] == [("*.run", 1), ("new.poll", 1)]


def test_a_baseline_names_no_path_that_only_this_machine_has(load):
    exemptions = load("")
    files = ["/opt/lib/pool.py", ".venv/lib/python3.11/site-packages/pool.py", "src/pool.py"]
    leaks = [
        Leak(kind="task", function=f"f{n}", created_by=Frame("pool.grow", file, 1)) for n, file in enumerate(files)
    ]
    exemptions.update("baseline", judge(exemptions, *leaks))
    reasons = [entry.reason for entry in exemptions.entries]
    assert reasons == ["Started by pool.grow.", "Started by pool.grow.", "Started by pool.grow (src/pool.py)."]


def test_a_failed_write_leaves_the_old_file_whole(load, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    exemptions = load(ENTRY)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        exemptions.update("prune", judge(exemptions))
    assert [path.read_bytes() for path in exemptions.path.parent.iterdir()] == [ENTRY.encode()]


def test_an_edit_made_during_the_run_is_not_overwritten(load):
    exemptions = load(ENTRY)
    exemptions.path.write_text("# edited")
    with pytest.raises(InputError, match="changed during the run"):
        exemptions.update("prune", judge(exemptions))
    assert exemptions.path.read_text() == "# edited"


def test_a_link_and_a_mode_survive(load, tmp_path):
    target = load(ENTRY).path
    target.chmod(0o640)
    (link := tmp_path / "link.toml").symlink_to(target)
    exemptions = Exemptions(link, ".", required=True)
    exemptions.update("prune", judge(exemptions))
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "", 0o640)


@pytest.mark.parametrize("part", ["a", ' "a=b" ', "'#'", '"\\""'])
@pytest.mark.parametrize("line", ["{} = 1", "[{}]", "[[{}]]", "x = {{y = 1, {} = 1}}"])
def test_a_key_of_more_than_100_parts_is_refused(load, part, line):
    before = ENTRY + 'issue = """it\'s "\n#"""" # \'\n'
    with pytest.raises(InputError, match="line 6 has a key of more than 100 dotted parts"):
        load(before + line.format(".".join([part] * 101)))
    with pytest.raises(InputError, match="unknown key"):
        load(before + line.format(".".join([part] * 100)))


@pytest.mark.parametrize(
    "line", ["# {}", "issue = '{}'", 'issue = "\\"{}"', 'issue = """"\n{}"""', "issue = '''\n{}'''"]
)
def test_dots_in_strings_and_comments_are_no_key(load, line):
    assert len(load(ENTRY + line.format("a." * 200)).entries) == 1


@pytest.mark.parametrize("function", ['say "hi"', "back\\slash", "two\nlines\x1b\x85\udcff", "##[error]", "Zoë"])
def test_a_drafted_entry_matches_its_leak_and_is_safe_to_print(load, function):
    exemptions, leak = load(""), Leak(kind="task", function=f"shop.{function}")
    assert not exemptions.update("baseline", judge(exemptions, leak))[0].failed
    text = exemptions.path.read_text(encoding="utf-8")
    assert (text.replace("\n", "").isprintable(), "##[" in text) == (True, False)
