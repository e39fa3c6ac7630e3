"""The `exception` kind: what ended a task or a callback, and that nobody retrieved."""

import asyncio
import gc
import pickle
import weakref
from unittest import mock

import pytest

import leakguard

pytestmark = pytest.mark.leakguard(enabled=False)  # they lose exceptions on purpose
CRASH = """
        async def crash(error=None, after=False):
            if after:
                await asyncio.to_thread(time.sleep, 0.02)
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
            kept.append(asyncio.create_task(crash(after=True)))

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
    result = project.run()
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
    result = project.run()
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
    blamed = [leak["test"] for leak in project.run().leaks]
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
    found = [(leak["test"], leak["function"]) for leak in project.run().leaks]
    assert found == [("test_it.py::test_drops", "test_it.crash"), ("test_it.py::test_keeps", "test_it.crash")]


async def other_crash():
    await asyncio.sleep(0)
    raise OSError("other")


def refuse(*args):
    raise LookupError


def line_of(leak):
    with open(leak.created_by.file) as file:
        return file.readlines()[leak.created_by.line - 1].strip()


@pytest.fixture
def log(caplog):
    gc.collect()  # earlier tests' lost tasks are logged now, and not during this one
    return caplog


async def crashed(error):
    task = asyncio.create_task(crash(error))
    await turn()
    return task


@pytest.mark.parametrize("loop", LOOPS)
def test_a_crash_that_cancel_silences(loop, log):
    kept = []

    async def main():
        assert (await crashed(KeyError("dropped"))).cancel() is False
        kept.append(await crashed(IndexError("kept")))
        kept[0].cancel()
        (task := await crashed(OSError("gathered"))).cancel()
        await asyncio.wait_for(asyncio.gather(task, return_exceptions=True), 60)

        (task := await crashed(ValueError("read"))).cancel()
        assert task.exception()
        (task := await crashed(TypeError("awaited"))).cancel()
        with pytest.raises(TypeError):
            await task
        (task := await crashed(NameError("listed"))).cancel()
        assert await asyncio.gather(task, return_exceptions=True)
        await asyncio.gather(await crashed(EOFError("never cancelled")), return_exceptions=True)

    errors = sorted(leak.error for leak in found_by(runner(loop), main))
    assert errors == ["IndexError: kept", "KeyError: 'dropped'", "OSError: gathered"]
    kept.clear()
    gc.collect()
    assert log.records == []


def test_a_library_may_silence_its_own(tmp_path):
    library = {"asyncio": asyncio}
    source = "async def work(): 1 / 0\ndef start(): return asyncio.create_task(work())"
    exec(compile(source, str(tmp_path / "site-packages" / "library.py"), "exec"), library)

    async def main():
        task = library["start"]()
        await turn()
        task.cancel()

    assert found_by(asyncio.run, main) == []


@pytest.mark.parametrize("loop", LOOPS)
def test_a_later_failure_in_a_gather(loop, log):
    async def main():
        with pytest.raises(KeyError):
            await asyncio.gather(crash(KeyError()), crash(IndexError()), crash(StopAsyncIteration()), other_crash())
        read = asyncio.create_task(crash(EOFError()))
        job = asyncio.get_running_loop().run_in_executor(None, refuse)
        with pytest.raises(KeyError):
            await asyncio.gather(await crashed(KeyError()), read, job)
        await asyncio.wait([job])
        assert read.exception()

    errors = sorted(leak.error for leak in found_by(runner(loop), main))
    gc.collect()
    assert (errors, log.records) == (["IndexError", "LookupError", "OSError: other"], [])


@pytest.mark.parametrize("loop", LOOPS)
def test_futures_that_cross_threads(loop):
    def submit(loop):
        asyncio.run_coroutine_threadsafe(crash(KeyError()), loop)
        kept.append(asyncio.run_coroutine_threadsafe(crash(IndexError()), loop))
        with pytest.raises(ValueError, match="read"):
            asyncio.run_coroutine_threadsafe(crash(ValueError("read")), loop).result()
        assert asyncio.run_coroutine_threadsafe(crash(TypeError()), loop).exception()

    async def main():
        loop = asyncio.get_running_loop()
        await asyncio.to_thread(submit, loop)
        await asyncio.wait([loop.run_in_executor(None, refuse)])
        with pytest.raises(ValueError, match="literal"):
            await loop.run_in_executor(None, int, "x")
        with pytest.raises(EOFError):
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(crash(EOFError()), loop))

    kept = []
    found = {(leak.function.rpartition(".")[2], line_of(leak)) for leak in found_by(runner(loop), main)}
    assert found == {
        ("crash", "asyncio.run_coroutine_threadsafe(crash(KeyError()), loop)"),
        ("crash", "kept.append(asyncio.run_coroutine_threadsafe(crash(IndexError()), loop))"),
        ("refuse", "await asyncio.wait([loop.run_in_executor(None, refuse)])"),
    }


async def read_one_of_three(start):
    futures = [start() for _ in range(3)]
    await asyncio.wait(futures)
    with pytest.raises(LookupError):
        await futures.pop()
    gc.collect()


async def relay(awaitable):
    await awaitable


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(lambda: asyncio.create_task(crash(KeyError())), id="tasks"),
        pytest.param(lambda: asyncio.create_task(relay(asyncio.create_task(crash(KeyError())))), id="nested tasks"),
        pytest.param(lambda: asyncio.get_running_loop().run_in_executor(None, refuse), id="jobs"),
    ],
)
def test_the_twins_of_a_retrieved_exception_are_not_lost(start):
    assert found_by(asyncio.run, lambda: read_one_of_three(start)) == []


def test_a_mock_raises_one_object_in_all_the_twins():
    fetch = mock.AsyncMock(side_effect=KeyError())
    assert found_by(asyncio.run, lambda: read_one_of_three(lambda: asyncio.create_task(fetch()))) == []


def test_what_is_no_twin():
    async def elsewhere():
        raise KeyError("another line")

    async def main():
        assert (await crashed(KeyError())).exception()
        asyncio.create_task(elsewhere())
        asyncio.create_task(crash(IndexError("another type")))
        asyncio.create_task(relay(asyncio.create_task(crash(OSError("passed on")))))
        asyncio.create_task(crash(EOFError("raised again"))).add_done_callback(lambda task: task.result())
        await turn()

    errors = sorted(leak.error.partition(": ")[2] for leak in found_by(asyncio.run, main))
    assert errors == ["'another line'", "another type", "passed on", "raised again"]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_callback_leads_to_the_line_that_registered_it(loop):
    async def main():
        loop = asyncio.get_running_loop()
        loop.call_soon(refuse)
        loop.call_later(0.001, refuse)
        loop.call_at(loop.time(), refuse)
        loop.call_soon_threadsafe(refuse)
        task = asyncio.create_task(turn())
        task.add_done_callback(refuse)
        await asyncio.wait([task, asyncio.create_task(asyncio.sleep(0.005))])

    calls = [line_of(leak).partition("(")[0] for leak in found_by(runner(loop), main)]
    names = ("call_at", "call_later", "call_soon", "call_soon_threadsafe")
    assert sorted(calls) == [*(f"loop.{name}" for name in names), "task.add_done_callback"]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("kind", ["exception", "task"])
def test_a_servers_handler_leads_to_the_line_that_registered_it(loop, kind):
    async def serve(reader, writer):
        writer.close()
        await (crash(KeyError()) if kind == "exception" else forever.wait())

    async def main():
        server = await asyncio.start_server(serve, "127.0.0.1")
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        await reader.read()
        writer.close()
        server.close()

    forever = asyncio.Event()
    found = [(leak.kind, line_of(leak)) for leak in found_by(runner(loop), main)]
    assert found == [(kind, 'server = await asyncio.start_server(serve, "127.0.0.1")')]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_patches_do_not_show(loop):
    class Payload:
        pass

    async def fails(payload):
        raise KeyError

    def reads(loop):
        alive = weakref.ref(payload := Payload())
        with pytest.raises(KeyError):
            asyncio.run_coroutine_threadsafe(fails(payload), loop).result()
        return alive

    async def main():
        handle = asyncio.get_running_loop().call_soon(int)
        assert "leakguard/_" not in repr(handle)
        assert pickle.loads(pickle.dumps(asyncio.Task.cancel)) is asyncio.Task.cancel
        with pytest.raises(TypeError, match="coroutine was expected"):
            asyncio.Task(None)
        return await asyncio.to_thread(reads, asyncio.get_running_loop())

    with leakguard.no_leaks(kinds=["exception"]):
        alive = runner(loop)(main(), debug=True)
        gc.collect()
        assert alive() is None
