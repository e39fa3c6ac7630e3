"""The manual's examples run, and its links and tables are true."""

import dataclasses
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from leakguard import Leak
from leakguard._exempt.file import Exemptions

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


PROGRAMS = {f"{page}-{n}": text for page in PAGES for n, text in enumerate(blocks(page, "python"))}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_run(project, name):
    project.write("program.py", PROGRAMS[name])
    assert project.python("-W", "error", "program.py").status == 0


def test_the_readme_shows_a_real_test_and_its_real_report(project):
    source = blocks("README.md", "python")[0]
    assert source == (ROOT / "examples/first_leak/test_heartbeat.py").read_text()
    project.write("test_heartbeat.py", source)
    command, *shown = blocks("README.md", "console")[0].splitlines()
    result = project.python("-m", *shlex.split(command.removeprefix("$ ")))
    assert "\n".join(shown) in result.output


def test_the_steps_of_adoption_work(project):
    project.tests("async def test_it(): Pump().start()")
    probe, baseline, prune = (shlex.split(command)[1:] for command in blocks("adopting.md", "sh"))
    assert project.run(*probe).status == project.run(*baseline).status == 0
    (project.root / "pytest.ini").unlink()
    project.write("pyproject.toml", blocks("adopting.md", "toml")[0])
    project.tests("def test_it(): pass")
    assert [project.python("-m", "pytest", *arguments).status for arguments in ([], prune, [])] == [1, 0, 0]


def test_the_workflow_for_shards_works(project):
    project.tests("@pytest.mark.parametrize('n', range(3))\ndef test_it(n): Spooler().start()")
    project.write("exemptions.toml", "[[exemption]]\nfunction = '*.spool'\nmax = 2\nreason = 'Known.'")
    shard, *reports = re.findall(r"- run: ((?:pytest|leakguard) [^>\n]*)", blocks("ci.md", "yaml")[0])
    for group in "123":
        assert project.run("-p", "pytest-split", *shard.replace("${{ matrix.group }}", group).split()[1:]).status == 0
    assert [project.python("-m", *command.split()).status for command in reports] == [1, 1]


def test_the_sample_exemption_file_loads(project):
    (text,) = blocks("exemptions.md", "toml")
    (entry,) = Exemptions(project.write("exemptions.toml", text), ".", required=True).entries
    assert entry.max == tomllib.loads(text)["exemption"][0]["max"]


def test_every_field_and_flag_is_described(project):
    assert [
        field.name for field in dataclasses.fields(Leak) if f"`{field.name}`" not in PAGES["reports.md"].read_text()
    ] == []
    flags = re.compile(r"--leakguard-\w+")
    offered = project.python("-m", "pytest", "-p", "leakguard", "--help").output
    assert set(flags.findall(offered)) == set(flags.findall(PAGES["options.md"].read_text()))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
