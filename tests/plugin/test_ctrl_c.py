"""One Ctrl-C ends a run soon, whatever its grace, and the report is still whole."""

import signal

import pytest

# Only a grace runs this loop, so that is when the interrupt comes.
INTERRUPTS_THE_GRACE = """
    def interrupt():
        raise KeyboardInterrupt

    def leak():
        threading.Thread(target=time.sleep, args=(3600,)).start()
        kept.append(loop := asyncio.new_event_loop())
        loop.run_until_complete(asyncio.sleep(0))
        loop.call_soon(interrupt)
"""


@pytest.mark.parametrize("moment", ["in a test", "in the grace"])
def test_ctrl_c(project, moment):
    project.tests(f"""
        async def test_leaks():
            Pump().start(), Spooler().start(daemon=False)

        async def announce():
            await asyncio.sleep(0.01)
            print("\\nready", flush=True)
            while True:
                await asyncio.sleep(0.01)

        @pytest.mark.leakguard(grace=600 if {moment == "in the grace"} else 0)
        async def test_interrupted():
            if {moment == "in the grace"}:
                kept.append(asyncio.create_task(announce()))
            else:
                await announce()
    """)
    child = project.start(*project.pytest_arguments("-s"))
    assert "ready\n" in iter(child.stdout.readline, "")
    child.send_signal(signal.SIGINT)
    result = project.finish(child)
    assert result.status == 2
    assert [each for each in result.blamed if each[0] == "test_leaks"] == [
        ("test_leaks", "Pump.drain"),
        ("test_leaks", "Spooler.spool"),
    ]


@pytest.mark.parametrize("scope", ["test", "session"])
def test_in_a_long_grace(project, scope):
    project.tests(f"""{INTERRUPTS_THE_GRACE}
    def test_fails():
        assert "this" == "that"

    @pytest.mark.leakguard(grace=600, scope={scope!r})
    def test_it():
        leak()
    """)
    result = project.run("--leakguard-kinds=thread")
    assert (result.status, result.blamed) == (2, [("test_it", "sleep")])
    assert "FAILED test_it.py::test_fails" in result.output


def test_in_the_last_grace_of_a_program(project):
    project.tests(f"{INTERRUPTS_THE_GRACE}\n    leak()", "program.py")
    result = project.cli("run", "--kinds=thread", "--grace=600", "--json=report.json", "program.py")
    assert (result.status, result.blamed) == (130, [("", "sleep")])


def test_before_a_long_grace(project):
    project.tests("""
        def test_leaks():
            threading.Thread(target=time.sleep, args=(3600,)).start()

        def test_interrupted():
            raise KeyboardInterrupt
    """)
    result = project.run("--leakguard-grace=600")
    assert (result.status, result.blamed) == (2, [("test_leaks", "sleep")])


@pytest.mark.parametrize("stop", ["request.session.shouldstop = 'enough'", "pytest.exit('enough')"])
def test_other_early_ends_keep_the_grace(project, stop):
    project.tests(f"""
        def test_slow_to_end(request):
            threading.Thread(target=time.sleep, args=(1.5,)).start()
            {stop}
    """)
    result = project.run("--leakguard-grace=60")
    assert (result.status, result.leaks) == (2, [])


def test_a_program_that_is_stopped_with_it_keeps_its_grace(project):
    """That is how a server is usually stopped."""
    project.tests("threading.Thread(target=time.sleep, args=(1.5,)).start()\nraise KeyboardInterrupt", "program.py")
    result = project.cli("run", "--grace=60", "--json=report.json", "program.py")
    assert (result.status, result.leaks) == (130, [])
