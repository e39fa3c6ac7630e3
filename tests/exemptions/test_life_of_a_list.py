"""From a failing suite to an empty exemption file, through real runs."""

import tomllib

import pytest


def entries(project):
    return tomllib.loads((project.root / "exemptions.toml").read_text()).get("exemption", [])


def write_suite(project, *, pumps, spoolers):
    project.tests(
        f"""
        @pytest.mark.parametrize("number", range(4))
        async def test_pump(number):
            pump = Pump().start()
            if number >= {pumps}:
                await pump.stop()
        """,
        "tests/mail/test_mail.py",
    )
    project.tests(
        f"""
        @pytest.mark.parametrize("number", range(2))
        def test_spooler(number):
            spooler = Spooler().start()
            if number >= {spoolers}:
                spooler.close()
        """,
        "tests/print/test_print.py",
    )


@pytest.mark.parametrize("workers", ["0", "2"])
def test_on_one_machine(project, workers):
    def run(*arguments):
        return project.run("-n", workers, *arguments)

    write_suite(project, pumps=3, spoolers=1)
    assert run().status == 1

    baseline = run("--leakguard-baseline")
    assert (baseline.status, baseline.marked("error")) == (0, [])
    assert [(entry["function"], entry["max"]) for entry in entries(project)] == [
        ("workers.Pump.drain", 3),
        ("workers.Spooler.spool", 1),
    ]
    written = (project.root / "exemptions.toml").read_bytes()
    again = run("--leakguard-baseline", "--leakguard-strict", "tests/print", "tests/mail")
    assert (again.status, (project.root / "exemptions.toml").read_bytes()) == (0, written)

    write_suite(project, pumps=4, spoolers=1)
    new_leak = run()
    assert (new_leak.status, new_leak.statuses) == (1, ["over", "live"])

    write_suite(project, pumps=2, spoolers=0)
    strict = run("--leakguard-strict")
    assert (strict.status, strict.statuses) == (1, ["live", "stale"])
    assert "leakguard failed" in strict.last_line

    pruned = run("--leakguard-prune", "--leakguard-strict")
    assert pruned.status == 0
    assert "lowered max from 3 to 2: workers.Pump.drain" in pruned.output
    assert [entry["max"] for entry in entries(project)] == [2]

    write_suite(project, pumps=0, spoolers=0)
    run("--leakguard-prune")
    assert (project.root / "exemptions.toml").read_text() == "version = 1\n"


@pytest.mark.parametrize(
    "shards",
    [
        [["tests/mail"], ["tests/print"]],
        [["-p", "pytest-split", "--splits=2", f"--group={group}"] for group in (1, 2)],
    ],
    ids=["by folder", "by pytest-split"],
)
def test_over_two_shards(project, shards):
    def run_shards():
        for name, arguments in zip("ab", shards, strict=True):
            project.run(f"--leakguard-json={name}.json", *arguments)

    write_suite(project, pumps=4, spoolers=1)
    run_shards()
    assert project.cli("report", "a.json", "b.json").status == 1
    for arguments in [*shards, []]:
        project.run("--leakguard-baseline", *arguments)
    assert [entry["max"] for entry in entries(project)] == [4, 1]
    assert project.cli("report", "--strict", "b.json", "a.json", "a.json").status == 0

    write_suite(project, pumps=4, spoolers=2)
    run_shards()
    assert project.cli("report", "a.json", "b.json").status == 1

    write_suite(project, pumps=1, spoolers=0)
    run_shards()
    before = entries(project)
    for alone in ("a.json", "b.json"):
        assert "left, unjudged" in project.cli("prune", alone).output
        assert entries(project) == before
    strict = project.cli("report", "--strict", "a.json", "b.json")
    assert (strict.status, "exemption 2 is stale" in strict.output) == (1, True)
    assert project.cli("prune", "a.json", "b.json").status == 0
    assert [entry["max"] for entry in entries(project)] == [1]

    write_suite(project, pumps=0, spoolers=0)
    run_shards()
    project.cli("prune", "a.json", "b.json")
    assert entries(project) == []


def test_a_baseline_is_neither_broad_nor_flaky(project):
    project.tests("""
        def make_pool():
            kept.append(pool := concurrent.futures.ThreadPoolExecutor())
            return pool

        async def ping(delay):
            await asyncio.sleep(delay)

        async def test_it():
            make_pool().submit(int).result()
            kept.extend(asyncio.create_task(ping(delay)) for delay in (0.01, 99))
    """)
    project.run("--leakguard-baseline", "--leakguard-grace=0.5")
    pool, ping = entries(project)
    assert (pool["created_by"], pool["max"]) == ("test_it.make_pool", 1)
    assert "max" not in ping
    assert "ended by themselves" in ping["reason"]
    project.write("test_it.py", "\n\n# moved down\n" + (project.root / "test_it.py").read_text())
    assert project.run("--leakguard-strict").status == 0


def test_after_a_baseline_with_paths_a_new_leak_fails_its_own_test(project):
    write_suite(project, pumps=3, spoolers=0)
    assert project.run("--leakguard-baseline-paths").status == 0
    assert [entry["paths"] for entry in entries(project)] == [["tests/mail/test_mail.py"]]
    project.tests("async def test_new(): Pump().start()", "tests/api/test_new.py")
    assert project.run().marked("error") == project.run("tests/api").marked("error") == ["test_new"]


def test_the_entry_that_the_report_offers_can_be_pasted(project):
    project.tests("""
        async def test_it():
            Pump().start()
            kept.append(asyncio.create_task(Pump.drain(Pump().start())))
    """)
    lines = [line for line in project.run("-v").output.splitlines() if line.startswith("    ") and line[4] != " "]
    project.write("exemptions.toml", "\n".join(lines))
    result = project.run("--leakguard-strict")
    assert (result.status, result.statuses, len(result.leaks)) == (0, ["live"], 3)
