"""leakguard beside the plugins and tools that real suites use."""

import pytest

ONE_LEAK = """
    async def test_leaks():
        Pump().start()

    @pytest.mark.parametrize("number", range(3))
    async def test_tidy(number):
        Spooler().start().close()
        await Pump().start().stop()
"""


def test_coverage_data_is_written_although_a_thread_is_abandoned(project):
    project.tests("def test_it(): Spooler().start(daemon=False)")
    result = project.run("-p", "pytest_cov", "--cov=workers", "--cov-report=json")
    assert (result.status, result.blamed) == (1, [("test_it", "Spooler.spool")])
    assert "workers.py" in (project.root / "coverage.json").read_text()


@pytest.mark.parametrize("method", ["thread", "signal"])
def test_timeouts_timer_is_no_leak(project, method):
    project.tests(ONE_LEAK)
    result = project.run("-p", "timeout", "--timeout=80", f"--timeout-method={method}", "--leakguard-scope=test")
    assert result.blamed == [("test_leaks", "Pump.drain")]


def test_a_test_that_timed_out_is_not_its_own_leak(project):
    project.tests("""
        @pytest.mark.timeout(1, func_only=True)
        async def test_it():
            await asyncio.sleep(99)
    """)
    result = project.run("-p", "timeout")
    assert (result.marked("failure"), result.leaks) == (["test_it"], [])


@pytest.mark.parametrize("seed", [1, 2])
def test_randomly(project, seed):
    pytest.importorskip("pytest_randomly")
    project.write("exemptions.toml", "[[exemption]]\nfunction = '*.drain'\nmax = 2\nreason = 'Known.'")
    project.tests("@pytest.mark.parametrize('number', range(5))\nasync def test_it(number): Pump().start()")
    result = project.run("-p", "randomly", f"--randomly-seed={seed}")
    overflow = sorted(leak["test"].rpartition(":")[2] for leak in result.leaks if not leak["exempt"])
    assert len(overflow) == 3
    assert result.marked("error") == overflow


def test_a_leak_causes_no_rerun_and_a_rerun_no_leak(project):
    pytest.importorskip("pytest_rerunfailures")
    project.tests(
        ONE_LEAK
        + """
    async def test_flaky(attempts=[]):
        await Pump().start().stop()
        attempts.append(1)
        assert len(attempts) == 2
    """
    )
    result = project.run("-p", "rerunfailures", "--reruns=2")
    assert result.blamed == [("test_leaks", "Pump.drain")]
    assert "5 passed, 1 error, 1 rerun" in result.last_line


def test_hypothesis(project):
    project.tests("""
        from hypothesis import given, settings, strategies

        @settings(database=None, deadline=None, derandomize=True)
        @given(strategies.booleans())
        def test_it(stop):
            async def main():
                pump = Pump().start()
                if stop:
                    await pump.stop()
            asyncio.run(main())
    """)
    result = project.run("-p", "hypothesispytest")
    assert (result.blamed, result.marked("failure")) == ([("test_it", "Pump.drain")], [])


@pytest.mark.parametrize("freeze", ["freezegun.freeze_time('2001-01-01')", "time_machine.travel(10**9, tick=False)"])
def test_frozen_clocks_stall_no_grace_and_revive_no_exemption(project, freeze):
    project.write("conftest.py", f"import freezegun, time_machine\n{freeze}.start()")
    project.write("exemptions.toml", "[[exemption]]\nfunction = 'time.sleep'\nexpires = 2020-01-01\nreason = 'Old.'")
    project.tests("""
        def test_it():
            threading.Thread(target=time.sleep, args=[99], daemon=True).start()
            threading.Thread(target=time.sleep, args=[0.01]).start()
    """)
    result = project.run()
    assert (result.status, len(result.leaks), result.statuses) == (1, 1, ["expired"])


def test_pdb_opens_for_a_failure_and_not_for_a_leak(project):
    project.tests(ONE_LEAK + "\n    def test_fails(): assert False")
    result = project.run("--pdb", typed="continue\n")
    assert result.output.count("entering PDB") == 1
    assert result.blamed == [("test_leaks", "Pump.drain")]
