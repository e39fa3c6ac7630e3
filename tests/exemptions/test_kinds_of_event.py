"""Exceptions, forgotten awaits and blocks go through baselines, shards, pruning and every report, as tasks do."""

import json
import tomllib

KINDS = ("--leakguard-kinds=default,exception,unawaited,blocking", "--leakguard-blocking=0.05")
APP = """
    import asyncio, time

    def parse(): raise KeyError("title")
    def store(): raise KeyError("title")
    def hash_password(): time.sleep(0.15)
    def resize(): time.sleep(0.15)

    async def save(): pass
    async def check_out(): save()
    async def cancel_order(): save()

    async def job(work): work()
    async def in_background(work):
        await asyncio.wait([asyncio.create_task(job(work))])
"""
OLD = {"exception": "in_background(parse)", "unawaited": "check_out()", "blocking": "in_background(hash_password)"}
NEW = {"exception": "in_background(store)", "unawaited": "cancel_order()", "blocking": "in_background(resize)"}


def write_suite(project, calls):
    project.write("app.py", APP)
    for kind in OLD:
        project.tests(
            f"from app import *\nasync def test_{kind}(): await {calls.get(kind, 'save()')}", f"test_{kind}.py"
        )


def entries(project):
    return tomllib.loads((project.root / "exemptions.toml").read_text()).get("exemption", [])


def test_a_baseline_excuses_no_new_offender_with_the_same_function(project):
    write_suite(project, OLD)
    assert project.run(*KINDS, "--leakguard-baseline").status == 0
    assert [{key: value for key, value in entry.items() if key != "reason"} for entry in entries(project)] == [
        {"function": "app.job", "kind": "blocking", "top_function": "app.hash_password", "max": 1},
        {"function": "app.job", "kind": "exception", "top_function": "app.parse", "max": 1},
        {"function": "app.save", "kind": "unawaited", "created_by": "app.check_out", "max": 1},
    ]
    again = project.run(*KINDS, "--leakguard-strict", "-n", "2")
    assert (again.status, again.statuses) == (0, ["live"] * 3)

    write_suite(project, NEW)
    assert project.run(*KINDS).marked("error") == sorted(f"test_{kind}" for kind in NEW)

    write_suite(project, {"unawaited": OLD["unawaited"]})
    assert project.run("--leakguard-prune", "--leakguard-kinds=task,thread,process").statuses == ["unjudged"] * 3
    assert project.run(*KINDS, "--leakguard-prune").status == 0
    assert [entry["kind"] for entry in entries(project)] == ["unawaited"]


def test_a_block_in_the_test_itself_is_not_put_down_to_outside_code(project):
    project.tests("def resize(): time.sleep(0.15)\nasync def test_it(): resize()")
    assert project.run(*KINDS, "--leakguard-baseline").status == 0
    assert entries(project)[0]["reason"].startswith("Started by the test runner")


def test_shards_merge_into_every_format(project):
    write_suite(project, OLD)
    for name, files in {"a": ["test_exception.py"], "b": ["test_unawaited.py", "test_blocking.py"]}.items():
        shard = project.run(*KINDS, *files, f"--leakguard-json={name}.json", env={"GITHUB_ACTIONS": "true"})
        assert shard.output.count("::error file=app.py,line=") == len(shard.marked("error")) == len(files)
    text, markdown, merged = (
        project.cli("report", "a.json", "b.json", "--format", form) for form in ("text", "markdown", "json")
    )
    assert (text.status, markdown.status, merged.status) == (1, 1, 1)
    for words in ("raised and nobody looked", "KeyError", "never awaited", "held the loop for 0."):
        assert words in text.output
        assert words in markdown.output
    leaks = {leak["kind"]: leak for leak in json.loads(merged.output)["leaks"]}
    assert (leaks["exception"]["error"], leaks["unawaited"]["created_by"]["line"]) == ("KeyError: 'title'", 10)
    assert leaks["blocking"]["seconds"] > 0.1


def test_a_program(project):
    project.write("app.py", APP)
    calls = "".join(f"    await {call}\n" for call in OLD.values())
    project.write("main.py", f"from app import *\nasync def main():\n{calls}asyncio.run(main())")
    result = project.cli("run", "--kinds=all", "--blocking=0.05", "--json=report.json", "main.py")
    assert (result.status, sorted(leak["kind"] for leak in result.leaks)) == (1, sorted(OLD))


def test_a_dead_hook_is_no_all_clear(project):
    project.tests("""
        import warnings

        def test_replaces_the_hooks():
            warnings._warn_unawaited_coroutine = lambda coroutine: None
            asyncio.Handle._run = lambda handle: handle._context.run(handle._callback, *handle._args)
    """)
    result = project.run(*KINDS)
    assert result.status == 4
    assert "unawaited coroutines, since" in result.output
    assert "blocking steps, since" in result.output
