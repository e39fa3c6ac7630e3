"""Who answers for a leak, and when it is judged."""

import pytest


@pytest.mark.parametrize("scope", ["session", "test"])
def test_what_respawns_keeps_its_blame_and_is_reported_once(project, scope):
    project.tests("""
        pytestmark = on_loop("session")

        async def tick():
            await asyncio.sleep(0.002)

        def by_callback(_=None):
            kept.append(asyncio.create_task(tick()))
            kept[-1].add_done_callback(by_callback)

        def by_timer():
            timer = threading.Timer(0.2, by_timer)
            timer.start()

        async def test_guilty():
            by_callback()
            by_timer()

        @pytest.mark.parametrize("number", range(2))
        async def test_innocent(number):
            await asyncio.sleep(0.01)
    """)
    result = project.run(f"--leakguard-scope={scope}", "--leakguard-grace=0.1")
    assert result.blamed == [("test_guilty", "by_timer"), ("test_guilty", "tick")]
    assert not [name for name in result.marked("error") if name.startswith("test_innocent")]


def test_work_sent_to_a_shared_loop_on_a_thread_is_the_senders(project):
    project.tests("""
        @pytest.fixture(scope="module")
        def loop():
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever)
            thread.start()
            yield loop
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

        async def start():
            Pump().start()

        def test_first(loop):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()

        def test_second(loop):
            asyncio.run_coroutine_threadsafe(start(), loop).result()
    """)
    (leak,) = project.run().leaks
    assert (leak["test"], leak["fixture"]) == ("test_it.py::test_second", None)


def test_a_fixtures_teardown_and_descendants_are_its_own(project):
    project.tests("""
        pytestmark = on_loop("module")

        @async_fixture("module")
        async def server():
            pumps = []
            def connected(reader, writer):
                pumps.append(Pump().start())
                writer.close()
            async with await asyncio.start_server(connected, "127.0.0.1", 0) as server:
                yield server.sockets[0].getsockname()
            await pumps[0].stop()

        @pytest.fixture
        def sloppy():
            yield
            Spooler().start()

        @pytest.mark.parametrize("number", range(2))
        async def test_connect(server, number):
            reader, writer = await asyncio.open_connection(*server)
            await reader.read()
            writer.close()

        async def test_teardown(sloppy):
            pass
    """)
    result = project.run("--leakguard-scope=test")
    assert [(leak["fixture"], leak["kind"]) for leak in result.leaks] == [("server", "task"), ("sloppy", "thread")]
    assert "test_teardown" in result.marked("error")
    assert len(result.marked("error")) == 2


@pytest.mark.parametrize(
    ("scope", "leaked"),
    [
        ("test", ["class", "module", "package", "session"]),
        ("class", ["module", "package", "session"]),
        ("module", ["package", "session"]),
        ("package", ["session"]),
        ("session", []),
    ],
)
def test_a_scope_allows_a_hand_over_inside_it(project, scope, leaked):
    project.tests("spoolers = {}", "state.py")
    stop = "from state import spoolers\ndef test_stop(): spoolers[{!r}].close()\n"
    project.tests(
        """
        from state import spoolers

        class TestBoot:
            def test_start(self):
                spoolers.update({name: Spooler().start(name) for name in ("class", "module", "package", "session")})

            def test_stop(self):
                spoolers["class"].close()

        def test_stop():
            spoolers["module"].close()
        """,
        "shop/test_a.py",
    )
    project.tests(stop.format("session"), "zoo/test_z.py")
    project.tests("def test_between(): pass", "shop/test_b/test_between.py")
    project.tests(stop.format("package"), "shop/test_c.py")
    result = project.run(f"--leakguard-scope={scope}")
    assert [leak["name"] for leak in result.leaks] == leaked
    assert result.report["run"]["stragglers"] == 4 - len(leaked)


def test_for_each_keyword_the_nearest_marker_wins(project):
    project.tests("""
        pytestmark = pytest.mark.leakguard(enabled=False, scope="test", allow="*.drain")

        async def test_off():
            Pump().start(), Spooler().start()

        @pytest.mark.leakguard(enabled=True)
        class TestOn:
            async def test_on(self):
                Pump().start(), Spooler().start()

            @pytest.mark.leakguard(allow=[], grace=0)
            async def test_strictest(self):
                Pump().start()
    """)
    result = project.run("--leakguard-scope=module")
    assert [(leak["test"].rpartition(":")[2], leak["kind"], leak["exempt"]) for leak in result.leaks] == [
        ("test_on", "task", True),
        ("test_on", "thread", False),
        ("test_strictest", "task", False),
    ]
    assert result.marked("error") == ["test_on", "test_strictest"]


def test_a_session_fixture_is_not_excused_by_the_first_test_to_ask(project):
    project.tests("""
        @pytest.fixture(scope="session")
        def spooler():
            return Spooler().start()

        @pytest.mark.leakguard(enabled=False)
        def test_it(spooler):
            pass
    """)
    assert [leak["fixture"] for leak in project.run().leaks] == ["spooler"]


def test_a_failed_test_gets_no_second_error(project):
    project.tests("""
        async def test_fails():
            Pump().start()
            assert False

        @pytest.mark.xfail(strict=False)
        async def test_passes_unexpectedly():
            Pump().start()
    """)
    result = project.run()
    assert [leak["after_failure"] for leak in result.leaks] == [True, False]
    assert (result.marked("failure"), result.marked("error")) == (["test_fails"], ["test_passes_unexpectedly"])


def test_a_set_up_hook_that_fails_early_does_not_mark_the_test_before(project):
    project.tests("def test_leaks(): Spooler().start()", "a/test_first.py")
    project.tests("def test_never_runs(): pass", "b/test_second.py")
    project.write(
        "b/conftest.py",
        """
        import pytest
        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_setup():
            raise OSError("no database")
    """,
    )
    result = project.run()
    assert [(leak["test"], leak["after_failure"]) for leak in result.leaks] == [("a/test_first.py::test_leaks", False)]
