"""Tasks are found under every runner, and named after their own function."""

import sys

import pytest

from leakguard._cpython.real import FREE_THREADED

LOOPS = ["asyncio.new_event_loop", "uvloop.new_event_loop"]


@pytest.mark.parametrize("factory", LOOPS)
def test_every_way_of_ending_a_loop(project, factory):
    project.tests(f"""
        import unittest, uvloop

        async def forget():
            Pump().start()

        async def tidy():
            Pump().start().task.cancel()

        @pytest.mark.parametrize("main", [forget, tidy])
        def test_runner(main):
            with asyncio.Runner(loop_factory={factory}) as runner:
                runner.run(main())

        @pytest.mark.parametrize("main", [forget, tidy])
        def test_close(main):
            loop = {factory}()
            loop.run_until_complete(main())
            loop.close()

        def test_never_closed():
            kept.append(loop := {factory}())
            loop.run_until_complete(forget())

        class TestCase(unittest.IsolatedAsyncioTestCase):
            async def test_unittest(self):
                await forget()

        async def test_plugin():
            await forget()
    """)
    result = project.run("--leakguard-kinds=task")
    tests = ["test_close[forget]", "test_never_closed", "test_plugin", "test_runner[forget]", "test_unittest"]
    assert result.blamed == [(test, "Pump.drain") for test in tests]
    assert {leak["created_by"]["function"] for leak in result.leaks} == {"workers.Pump.start"}
    assert result.status == 1


def test_uvloop_is_watched_when_a_test_imports_it_late(project):
    project.tests("""
        def test_late():
            import uvloop
            async def main():
                Pump().start()
                kept.append(asyncio.Task(asyncio.sleep(99)))
            loop = uvloop.new_event_loop()
            loop.run_until_complete(main())
            loop.close()
    """)
    result = project.run()
    assert result.blamed == [("test_late", "Pump.drain"), ("test_late", "tasks.sleep")]
    assert result.marked("error") == ["test_late"]


@pytest.mark.parametrize("options", ["{}", "{'use_uvloop': True}"])
def test_anyio_runs_every_test_in_one_task_that_is_nobodys(project, options):
    project.write("pytest.ini", "[pytest]\npythonpath = .\n")
    project.tests(f"""
        import anyio
        pytestmark = pytest.mark.anyio

        @pytest.fixture(scope="module")
        def anyio_backend():
            return "asyncio", {options}

        @pytest.fixture(scope="module")
        async def group(anyio_backend):
            async with anyio.create_task_group() as group:
                yield group
                group.cancel_scope.cancel()

        async def refresh():
            await anyio.sleep_forever()

        async def test_clean(group):
            assert await anyio.to_thread.run_sync(len, "ab") == 2

        async def test_child(group):
            group.start_soon(refresh)

        async def test_callback(group):
            asyncio.get_running_loop().call_soon(Pump().start)
            await anyio.sleep(0)
    """)
    result = project.run("-p", "anyio", "--leakguard-scope=test", "--leakguard-grace=0.1")
    assert result.blamed == [("test_callback", "Pump.drain"), ("test_child", "refresh")]
    assert result.marked("error") == ["test_callback", "test_child"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks are new in 3.12")
def test_eager_tasks_and_what_they_start_before_suspending(project):
    project.tests("""
        async def outer():
            Pump().start()
            await asyncio.sleep(99)

        async def test_factory():
            asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
            kept.append(asyncio.create_task(outer()))
            assert asyncio.create_task(asyncio.to_thread(int)) and await asyncio.to_thread(int) == 0
    """)
    assert project.run().blamed == [("test_factory", "Pump.drain"), ("test_factory", "outer")]


def test_tasks_built_directly_are_all_seen(project):
    project.tests("""
        async def test_many():
            for _ in range(3000):  # enough for collections to fall inside the constructor
                kept.append([asyncio.Future(), asyncio.Task(asyncio.sleep(99))])
    """)
    assert len(project.run().leaks) == 3000


def test_collected_while_pending_even_if_gather_silenced_it(project):
    project.write(
        "tracing.py",
        """
        import functools
        def traced(function):
            @functools.wraps(function)
            async def wrapper():
                await function()
            return wrapper
    """,
    )
    project.tests("""
        from tracing import traced

        @traced
        async def stuck():
            await asyncio.Event().wait()

        async def fail():
            raise KeyError

        async def test_gather(caplog):
            try:
                await asyncio.gather(stuck(), fail())
            except KeyError:
                pass
            await asyncio.sleep(0)
            gc.collect()
            assert len(asyncio.all_tasks()) == 1
            assert not caplog.records

        def test_dropped_loop():
            loop = asyncio.new_event_loop()
            loop.create_task(stuck())
            loop.run_until_complete(asyncio.sleep(0))
            del loop
            gc.collect()
    """)
    result = project.run("--leakguard-kinds=task")
    assert [leak["function"] for leak in result.leaks] == ["test_it.stuck"] * 2
    assert all("garbage-collected" in leak["judged"] for leak in result.leaks)
    assert not result.marked("failure")


def test_comprehensions_and_generators_are_named_alike_on_every_python(project):
    project.tests("""
        async def feed():
            await asyncio.sleep(99)
            yield

        class Reply:
            def __await__(self):
                return asyncio.sleep(99).__await__()

        async def consume():
            return [item async for item in feed()]

        async def test_it():
            kept.extend([asyncio.create_task(consume()) for _ in "a"])
            kept.append(asyncio.ensure_future(anext(feed())))
            kept.append(asyncio.ensure_future(Reply()))
    """)
    consume, feed, reply = project.run().leaks
    assert reply["function"] == "test_it.Reply"
    assert consume["created_by"]["function"] == "test_it.test_it"
    assert [frame["function"] for frame in consume["stack"]] == [
        "test_it.consume",
        "test_it.feed",
        "asyncio.tasks.sleep",
    ]
    assert consume["top_function"] == feed["function"] == "test_it.feed"


def test_what_ends_during_the_grace_is_no_leak(project):
    project.tests("""
        async def test_woken_by_a_thread():
            loop, flag = asyncio.get_running_loop(), asyncio.Event()
            kept.append(asyncio.create_task(flag.wait()))
            threading.Timer(0.05, loop.call_soon_threadsafe, [flag.set]).start()

        async def test_chain_of_threads():
            loop, flag, first = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
            kept.append(asyncio.create_task(flag.wait()))
            threading.Thread(target=lambda: first.wait() and loop.call_soon_threadsafe(flag.set)).start()
            loop.call_later(0.02, first.set)

        async def test_waits_for_a_job():
            kept.append(asyncio.create_task(asyncio.to_thread(time.sleep, 0.05)))

        async def test_waits_for_a_process():
            child = await asyncio.create_subprocess_exec("sleep", "0.05")
            kept.append(asyncio.create_task(child.wait()))

        async def test_raises():
            async def give_up():
                await asyncio.sleep(0.01)
                raise LookupError("no such order")
            kept.append(asyncio.create_task(give_up()))
    """)
    result = project.run("--leakguard-grace=30", "--leakguard-kinds=task,thread,process")
    assert (result.status, result.leaks) == (0, [])
    assert "raised during the grace: LookupError: no such order" in result.output


@pytest.mark.skipif(FREE_THREADED, reason="what another thread waits for cannot be read without the GIL")
def test_the_grace_ends_early_when_nothing_can_move(project):
    """With an hour's grace, any of these would hang the run if it were waited out."""
    project.tests("""
        @pytest.fixture(scope="module", autouse=True)
        def bystanders():
            spooler = Spooler().start()
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(int).result()
                yield
            spooler.close()

        async def test_blocked():
            Pump().start()

        async def test_long_sleep():
            await asyncio.to_thread(int)
            kept.append(asyncio.create_task(asyncio.sleep(9999)))

        def test_parked_threads():
            Spooler().start()
            timer = threading.Timer(9999, print)
            timer.daemon = True
            timer.start()
    """)
    assert len(project.run("--leakguard-grace=3600", "--leakguard-scope=test").leaks) == 4


def test_a_grace_of_zero_runs_ready_callbacks_and_waits_for_nothing(project):
    project.tests("""
        async def test_cancelled():
            pump = Pump().start()
            await asyncio.sleep(0)
            pump.task.cancel()

        async def a_while():
            await asyncio.sleep(0.5)

        async def test_needs_a_wait():
            kept.append(asyncio.create_task(a_while()))
    """)
    assert project.run("--leakguard-grace=0").blamed == [("test_needs_a_wait", "a_while")]
    assert project.run("--leakguard-grace=30").blamed == []


@pytest.mark.parametrize("factory", LOOPS)
def test_a_task_factory_is_not_the_creator(project, factory):
    project.tests(f"""
        import anyio, uvloop

        def make(loop, coroutine, **options):
            return asyncio.Task(coroutine, loop=loop, **options)

        def new_loop():
            loop = {factory}()
            loop.set_task_factory(make)
            return loop

        @pytest.fixture
        def anyio_backend():
            return "asyncio", dict(loop_factory=new_loop)

        @pytest.mark.anyio
        async def test_it():
            Pump().start()
            kept.append(asyncio.ensure_future(asyncio.sleep(99)))
    """)
    result = project.run("-p", "anyio", "--asyncio-mode=strict", "--leakguard-grace=0")
    assert [leak["created_by"]["function"] for leak in result.leaks] == ["workers.Pump.start", "test_it.test_it"]
