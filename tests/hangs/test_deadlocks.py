"""A test that would wait for ever fails with who waits for whom, and no other test does."""

import re
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="the verdict needs the GIL")


def reports_of(result):
    """The text of each failure in the JUnit file, with runs of spaces folded."""
    found = {case.get("name"): problem.text for case in result.cases for problem in case if problem.get("message")}
    return {name: re.sub(" +", " ", text) for name, text in found.items()}


def test_each_sort_of_deadlock_fails_its_test(project, line):
    result = project.run("deadlocked.py", env={"GITHUB_ACTIONS": "true"})
    reports = reports_of(result)
    crossed = [
        f" waits at {line('save waits')} for the lock that Bank.spend took at {line('spend takes')} (started at ",
        f" waits at {line('spend waits')} for the lock that Bank.save took at {line('save takes')} (started at ",
    ]
    event = f"waits at {line('event waits')} for an event"
    expected = {
        **dict.fromkeys(["test_locks", "test_plain_future", "test_trio", "test_portal", "test_client"], crossed),
        **{name: [event] for name in ("test_setup", "test_uvloop", "test_trio_event")},
        "test_locks_of_a_fixture_beside_a_poller": [*crossed, 'Bank.save "<b>\\x1b[31m"', "also alive:\n Bank.audit"],
        "test_bare_acquires": [f"{line('cross waits')} for the lock that cross took at {line('cross takes')}"],
        "test_crowd": [f"996 x update waits at {line('update takes')} for a permit that 4 x update took at "],
        "test_queues": [f"2 x relay waits at {line('relay waits')} for an item from a queue"],
        "test_tasks_that_await_each_other": ["2 x follow waits at deadlocked.py:"],
        "test_a_child_that_awaits_it": ["for test_a_child_that_awaits_it"],
        "test_sleeps_for_ever": ["for a timer"],
        "test_holder_has_ended": [f"took at {line('forget takes')} and ended without giving back"],
        "test_condition": [f"waits at {line('condition waits')} for a condition"],
        "test_crash": [event, f"deliver raised at {line('deliver raises')}: KeyError: 'address'"],
        "test_swallowed": ["for a future"],
        "test_blocked_step": [f"deadlock\n hold holds the loop at {line('hold takes')}, waiting for the lock that "],
        "test_job": ["for an event"],
        "test_pool": [f"{line('nest waits')} for a connection that it took at {line('nest takes')}"],
        "test_threads": [f"{line('transfer waits')} for the lock that transfer took at {line('transfer takes')}"],
    }
    for name, parts in expected.items():
        assert reports[name].startswith("leakguard: deadlock\n"), name
        assert [part for part in parts if part not in reports[name]] == [], name
    assert reports["test_client"].startswith("leakguard: deadlock\n Bank.s")
    assert "1 passed" in result.last_line
    assert "no leaks" not in result.output
    assert (project.root / "torn-down").exists()
    assert result.report["run"]["faults"] == []
    assert {(hang["cause"], hang["test"]) for hang in result.report["run"]["hangs"]} == {
        ("deadlock", f"deadlocked.py::{name}") for name in expected
    }
    assert re.search(rf"^::error .*bank.py,line={line('cross waits').partition(':')[2]}\b", result.output, re.MULTILINE)


def test_anyios_runner_survives(project, line):
    result = project.run("-p", "no:asyncio", "-p", "anyio", "under_anyio.py")
    assert "3 failed, 3 passed" in result.last_line
    assert [line("save waits") in text for text in reports_of(result).values()] == [True] * 3
    assert (project.root / "torn-down").read_text() == "xxx"


def test_an_inner_run_answers_for_its_own_deadlock(project):
    project.tests("def test_inner(): threading.Event().wait()", "inner/check_inner.py")
    project.tests("def test_it(): assert pytest.main(['-p', 'leakguard', 'inner/check_inner.py']) == 1")
    result = project.run("test_it.py")
    assert (result.status, result.report["run"]["hangs"]) == (0, [])


def test_what_can_be_rescued_is_left_alone(project):
    result = project.run("rescued.py")
    assert (result.status, result.report["run"]["hangs"]) == (0, [])


def test_random_programs(project):
    result = project.run(
        "-p", "no:leakguard-hangs", "--leakguard-mode=warn", "--leakguard-grace=0", "random_programs.py"
    )
    assert result.status == 0


def test_the_manual_shows_a_real_report(project):
    page = (Path(__file__).parents[2] / "docs" / "hangs.md").read_text()
    source, console = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("python", "console"))
    project.write("test_bank.py", source)
    assert console.partition("\n")[2] in project.run("test_bank.py").output


def test_an_idle_worker_of_anyios_does_not_put_off_the_verdict(project):
    project.tests("""
        import anyio.to_thread

        async def test_it():
            kept.append(await anyio.to_thread.run_sync(threading.current_thread))
            try:
                await asyncio.Event().wait()
            finally:
                print("the worker is still there:", kept[0].is_alive())
    """)
    result = project.run()
    assert ("leakguard: deadlock" in result.output, "the worker is still there: True" in result.output) == (True, True)
