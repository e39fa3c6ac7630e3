"""The `exception` kind: what ended a task or a callback, and that nobody retrieved."""

import asyncio
import gc

import pytest

import leakguard

ON = "--leakguard-kinds=default,exception"
CRASH = """
        async def crash(error=None, after=0):
            if after:
                await asyncio.sleep(after)
            raise error or KeyError("title")

        def refuse():
            raise ValueError("no")

        async def turn():
            for _ in range(3):
                await asyncio.sleep(0)
"""
LOOPS = ["asyncio", "uvloop"]
eager = pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="it is new in Python 3.12")


def runner(loop):
    return pytest.importorskip(loop).run


def found_by(run, main):
    with leakguard.find_leaks(kinds=["task", "exception"]) as leaks:
        run(main())
    return leaks


async def crash(error):
    raise error


async def turn():
    for _ in range(3):
        await asyncio.sleep(0)


def test_each_lost_exception_fails_the_test_that_started_it(project):
    project.tests(f"""{CRASH}
        async def test_dropped():
            asyncio.create_task(crash())
            await turn()

        async def test_kept():
            kept.append(asyncio.create_task(crash()))
            await turn()

        async def test_in_a_cycle():
            cycle = []
            cycle.append(asyncio.create_task(crash(KeyError(cycle))))
            await turn()

        async def test_during_the_grace():
            kept.append(asyncio.create_task(crash(after=0.02)))

        async def test_callback():
            asyncio.get_running_loop().call_soon(refuse)
            await turn()

        async def test_waited_for_but_not_read():
            await asyncio.wait([asyncio.create_task(crash())])

        async def test_gathered_and_forgotten():
            kept.append(asyncio.gather(crash()))
            await turn()

        async def test_awaited():
            with pytest.raises(KeyError):
                await asyncio.create_task(crash())
            await asyncio.gather(crash(), return_exceptions=True)

        async def test_cancelled():
            asyncio.create_task(crash()).cancel()
            asyncio.gather(crash()).cancel()
            await turn()

        @pytest.fixture
        def read_at_teardown():
            yield (tasks := [])
            assert tasks[0].exception()

        def test_read_after_its_loop_closed(read_at_teardown):
            async def main():
                read_at_teardown.append(asyncio.create_task(crash()))
                await turn()
            asyncio.run(main())
    """)
    result = project.run(ON)
    tests = ["dropped", "kept", "in_a_cycle", "during_the_grace", "waited_for_but_not_read", "gathered_and_forgotten"]
    assert result.blamed == sorted([("test_callback", "refuse"), *((f"test_{name}", "crash") for name in tests)])
    assert (result.marked("error"), result.marked("failure")) == ([test for test, _ in result.blamed], [])
    leak = next(leak for leak in result.leaks if leak["test"].endswith("test_dropped"))
    assert (leak["kind"], leak["error"]) == ("exception", "KeyError: 'title'")
    assert (leak["created_by"]["function"], leak["top_function"]) == ("test_it.test_dropped", "test_it.crash")
    assert 'raise error or KeyError("title")' in result.output
    assert "raised during the grace" not in result.output


def test_on_a_shared_loop_the_starter_is_blamed_and_a_later_reader_counts(project):
    project.tests(f"""{CRASH}
        pytestmark = on_loop("module")
        go = asyncio.Event()

        async def refresh():
            await go.wait()
            asyncio.get_running_loop().call_soon(refuse)
            await crash()

        async def test_starts():
            asyncio.create_task(refresh())
            kept.append(asyncio.create_task(crash()))
            await turn()

        async def test_innocent():
            go.set()
            await turn()
            assert kept[0].exception()
    """)
    result = project.run(ON)
    assert result.blamed == [("test_starts", "refresh"), ("test_starts", "refuse")]
    assert "test_innocent" not in result.marked("error")


@pytest.mark.parametrize("loop", LOOPS)
def test_callbacks_and_protocols(loop):
    class Echo(asyncio.Protocol):
        def connection_lost(self, error):
            self.lost.set()

        def data_received(self, data):
            raise LookupError(data)

    async def serve(reader, writer):
        writer.close()
        raise OSError(2, "gone")

    async def main():
        loop = asyncio.get_running_loop()
        loop.call_later(0.001, int, "x")
        Echo.lost = asyncio.Event()
        for server in (await loop.create_server(Echo, "127.0.0.1"), await asyncio.start_server(serve, "127.0.0.1")):
            async with server:
                reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
                if not Echo.lost.is_set():
                    writer.write(b"x")
                await reader.read()
                writer.close()
        await asyncio.sleep(0.002)

    found = {(leak.function.rpartition(">.")[2], leak.error) for leak in found_by(runner(loop), main)}
    assert found == {
        (
            "builtins.int" if loop == "asyncio" else "<callback>",
            "ValueError: invalid literal for int() with base 10: 'x'",
        ),
        ("Echo.data_received", "LookupError: b'x'"),
        ("serve", "FileNotFoundError: [Errno 2] gone"),
    }


@pytest.mark.parametrize("loop", LOOPS)
def test_a_handler_deals_with_what_reaches_it(loop):
    seen, kept = [], []

    async def main():
        loop, cycle = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda loop, context: seen.append(type(context["exception"])))
        loop.call_soon(int, "x")
        asyncio.create_task(crash(KeyError()))
        cycle.append(asyncio.create_task(crash(IndexError(cycle))))
        kept.append(asyncio.create_task(crash(OSError())))
        await turn()

    assert [leak.error for leak in found_by(runner(loop), main)] == ["OSError"]
    assert set(seen) == {ValueError, KeyError, IndexError}
    kept.pop().exception()


@pytest.mark.leakguard(enabled=False)
@pytest.mark.parametrize("loop", LOOPS)
def test_asyncio_still_logs_it(loop, caplog):
    kept = []

    async def main():
        kept.append(asyncio.create_task(crash(KeyError())))
        kept.append(asyncio.create_task(late()))

    async def late():
        await asyncio.sleep(0.01)
        raise OSError

    assert len(found_by(runner(loop), main)) == 2
    kept.clear()
    gc.collect()
    assert caplog.text.count("Task exception was never retrieved") == 2


@pytest.mark.leakguard(enabled=False)
def test_a_leak_that_raises_when_it_is_swept_counts_once():
    async def stubborn():
        try:
            await asyncio.sleep(60)
        finally:
            raise KeyError

    async def main():
        asyncio.create_task(stubborn())

    assert [leak.kind for leak in found_by(asyncio.run, main)] == ["task"]


def test_the_text_of_an_error_runs_none_of_the_users_code():
    calls, kept = [], []

    class Loud(Exception):
        def __str__(self):
            calls.append(self)
            return "loud"

        __repr__ = __str__

    async def main():
        errors = [Loud("quiet", 7), KeyError(Loud()), OSError(2, "gone", Loud()), ExceptionGroup("some", [Loud()])]
        kept.extend(asyncio.create_task(crash(error)) for error in [*errors, ValueError("x" * 10_000, 10**10_000)])
        await turn()

    *errors, long = (leak.error.rpartition(">.")[2] for leak in found_by(asyncio.run, main))
    assert errors == ["Loud: quiet, 7", "KeyError", "FileNotFoundError: 2, gone", "ExceptionGroup: some"]
    assert (len(long) < 1000, calls) == (True, [])
    for task in kept:
        task.exception()


def test_a_block_answers_only_for_its_own():
    async def main():
        outside = asyncio.create_task(crash(OSError()))
        with pytest.raises(leakguard.LeakError) as caught:  # noqa: PT012
            async with leakguard.no_leaks(kinds=["exception"]):
                asyncio.create_task(crash(KeyError()))
                await turn()
        assert [leak.error for leak in caught.value.leaks] == ["KeyError"]
        outside.exception()

    asyncio.run(main())


def test_what_a_library_passes_to_the_loop_has_been_looked_at():
    async def main():
        task = asyncio.create_task(crash(KeyError()))
        await turn()
        context = {"message": "The job failed", "exception": task.exception(), "handle": task}
        asyncio.get_running_loop().call_exception_handler(context)

    assert found_by(asyncio.run, main) == []


def test_a_tracers_task_factory_does_not_change_the_function():
    def factory(loop, coroutine, **options):
        async def traced():
            return await coroutine

        return asyncio.Task(traced(), loop=loop, **options)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        await asyncio.wait([asyncio.create_task(crash(KeyError()))])

    assert [leak.function for leak in found_by(asyncio.run, main)] == [f"{__name__}.crash"]


@eager
@pytest.mark.parametrize("cls", ["Task", "_PyTask"])
@pytest.mark.parametrize("fate", ["dropped", "kept", "retrieved"])
def test_an_eager_task_that_ends_at_once(cls, fate):
    kept = []

    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.create_eager_task_factory(getattr(asyncio.tasks, cls)))
        kept.append(asyncio.create_task(crash(KeyError())))
        if fate == "retrieved":
            kept[0].exception()
        elif fate == "dropped":
            kept.clear()

    found = [(leak.function, leak.created_by.function.rpartition(".")[2]) for leak in found_by(asyncio.run, main)]
    assert found == ([] if fate == "retrieved" else [(f"{__name__}.crash", "main")])


@eager
def test_an_eager_task_fails_the_test_that_started_it_once_whenever_it_is_collected(project):
    project.tests(
        CRASH
        + """
        import gc
        kept = []

        def start():
            cycle = [asyncio.Task(crash(), loop=asyncio.get_running_loop(), eager_start=True)]
            cycle.append(cycle)
            return cycle

        async def test_collects_its_own():
            start()
            gc.collect()

        async def test_keeps():
            kept.append(start())

        async def test_collects_anothers():
            kept.clear()
            gc.collect()
    """
    )
    blamed = [leak["test"] for leak in project.run(ON).leaks]
    assert blamed == ["test_it.py::test_collects_its_own", "test_it.py::test_keeps"]


def test_the_tasks_written_in_python_that_nest_asyncio_makes(project):
    pytest.importorskip("nest_asyncio")
    project.tests(
        CRASH
        + """
        import nest_asyncio
        kept = []

        async def test_nests():
            nest_asyncio.apply()
            with pytest.raises(KeyError):
                asyncio.run(crash())

        async def test_drops():
            asyncio.create_task(crash())
            await turn()

        async def test_keeps():
            kept.append(asyncio.create_task(crash()))
            await turn()
    """
    )
    found = [(leak["test"], leak["function"]) for leak in project.run(ON).leaks]
    assert found == [("test_it.py::test_drops", "test_it.crash"), ("test_it.py::test_keeps", "test_it.crash")]
