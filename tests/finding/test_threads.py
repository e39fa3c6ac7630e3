"""Threads, pools and the workers that libraries keep for reuse."""


def test_a_thread_is_named_after_what_it_runs(project):
    project.tests("""
        import contextvars, functools

        def forever(*args):
            threading.Event().wait()

        class Job:
            def __call__(self):
                forever()

        class Reader(threading.Thread):
            name = property(lambda self: 1 / 0)

            def run(self):
                forever()

        def test_it():
            threads = [
                threading.Thread(target=functools.partial(forever, 1)),
                threading.Thread(target=contextvars.copy_context().run, args=[forever]),
                threading.Thread(target=Job()),
                threading.Timer(99, forever),
                Reader(),
            ]
            for thread in threads:
                thread.daemon = True
                thread.start()
    """)
    functions = [function for _, function in project.run().blamed]
    assert functions == ["Job.__call__", "Reader.run", "forever", "forever", "forever"]


def test_pools(project):
    project.tests("""
        def make_pool():
            return concurrent.futures.ThreadPoolExecutor(1)

        @pytest.fixture(scope="module")
        def pool():
            with make_pool() as pool:
                yield pool
                release.set()

        release = threading.Event()

        def upload():
            release.wait()

        def test_starts_the_fixtures_worker(pool):
            pool.submit(int).result()

        def test_leaves_a_job_in_it(pool):
            pool.submit(upload)
            pool.submit(int)

        def test_never_shut_down():
            kept.append(pool := make_pool())
            pool.submit(int).result()

        def test_garbage():
            cycle = [make_pool()]
            cycle.append(cycle)
            cycle[0].submit(int).result()

        @on_loop("module")
        async def test_given_to_the_loop():
            asyncio.get_running_loop().set_default_executor(make_pool())
            await asyncio.to_thread(int)
    """)
    result = project.run("--leakguard-scope=test")
    expected = [("test_leaves_a_job_in_it", "upload"), ("test_never_shut_down", "futures.thread._worker")]
    assert result.blamed == expected
    assert {leak["created_by"]["function"] for leak in result.leaks} == {"test_it.make_pool"}


def test_a_job_in_the_default_executor_is_judged_with_its_loop(project):
    project.tests("""
        import uvloop
        release = threading.Event()

        def read():
            release.wait()

        async def main():
            await asyncio.to_thread(int)
            asyncio.get_running_loop().run_in_executor(None, read)

        @pytest.mark.parametrize("module", [asyncio, uvloop], ids=["asyncio", "uvloop"])
        def test_loop(module):
            loop = module.new_event_loop()
            loop.run_until_complete(main())
            loop.close()

        def test_too_late():
            release.set()
    """)
    result = project.run()
    assert result.blamed == [("test_loop[asyncio]", "read"), ("test_loop[uvloop]", "read")]


def test_a_cached_worker_leaks_only_while_it_is_in_a_job(project):
    project.tests("""
        import anyio, inspect, trio

        def stuck(started):
            started.set()
            threading.Event().wait()

        async def abandon(library):
            started = threading.Event()
            keywords = inspect.signature(library.to_thread.run_sync).parameters
            keyword = "abandon_on_cancel" if "abandon_on_cancel" in keywords else "cancellable"
            async with anyio.create_task_group() as group:
                group.start_soon(lambda: library.to_thread.run_sync(stuck, started, **{keyword: True}))
                while not started.is_set():
                    await anyio.sleep(0)
                group.cancel_scope.cancel()

        def test_idle():
            trio.run(trio.to_thread.run_sync, int)
            anyio.run(anyio.to_thread.run_sync, int)

        def test_trio():
            trio.run(abandon, trio)

        def test_anyio():
            anyio.run(abandon, anyio)

        def test_innocent():
            trio.run(trio.to_thread.run_sync, int)
    """)
    result = project.run()
    assert result.blamed == [("test_anyio", "stuck"), ("test_trio", "stuck")]


def test_cached_workers_may_end_while_they_are_looked_at(project):
    project.tests("""
        import anyio.from_thread, anyio.to_thread, contextlib
        from anyio._backends import _asyncio as backend
        from leakguard._kinds.thread import hooks as threads

        def test_it():
            portals, look = contextlib.ExitStack(), threads.is_busy_cache_worker
            for _ in range(2):
                portals.enter_context(anyio.from_thread.start_blocking_portal()).call(anyio.to_thread.run_sync, int)

            def look_too_late(*arguments):
                portals.close()
                if hasattr(backend, "_threadpool"):  # from anyio 4.17, workers outlive their loop
                    backend._threadpool.shutdown()
                [worker.join() for worker in threading.enumerate() if "worker" in worker.name]
                gc.collect()
                return look(*arguments)

            threads.is_busy_cache_worker = look_too_late
    """)
    result = project.run()
    assert (result.status, result.report["run"]["faults"]) == (0, [])


def test_a_thread_that_raises_during_the_grace_is_noted(project):
    project.tests("""
        def test_it():
            kept.append(loop := asyncio.new_event_loop())
            loop.run_until_complete(asyncio.sleep(0))
            loop.call_soon((in_grace := threading.Event()).set)  # only the grace runs this loop
            def give_up():
                in_grace.wait()
                raise LookupError("no such printer")
            threading.Thread(target=give_up).start()
    """)
    result = project.run("--leakguard-grace=30", "--leakguard-kinds=thread")
    assert (result.status, result.leaks) == (0, [])
    assert "raised during the grace: LookupError: no such printer" in result.output


def test_threads_that_plugins_start_for_themselves(project):
    project.write(
        "uploader.py",
        """
        from workers import Spooler
        def pytest_sessionstart():
            Spooler().start("plugin")
    """,
    )
    project.write(
        "conftest.py",
        """
        from workers import Spooler
        server = Spooler()
        def pytest_configure():
            server.start("paired")
        def pytest_unconfigure():
            server.close()
        def pytest_sessionstart():
            Spooler().start("conftest")
    """,
    )
    project.tests("def test_it(): pass")
    result = project.run("-p", "uploader")
    assert [(leak["name"], leak["test"]) for leak in result.leaks] == [("conftest", None)]


def test_a_thread_that_its_owners_finalizer_stops_is_no_leak(project):
    project.tests("""
        class Client:
            def __init__(self):
                self.spooler, self.cycle = Spooler().start(), self
            def __del__(self):
                self.spooler.closing.set()

        def test_it():
            gc.disable()
            Client()
    """)
    result = project.run("--leakguard-scope=test", "--leakguard-grace=30")
    assert (result.status, result.leaks) == (0, [])


def test_the_grace_waits_for_a_thread_that_the_system_is_slow_to_start(project):
    project.tests("""
        import functools, operator

        def test_it():
            helper = threading.Thread(target=int)
            steps = [functools.partial(time.sleep, 0.3), helper._bootstrap]
            helper._bootstrap = functools.partial(list, map(operator.call, steps))  # late, and with no Python frame
            threading.Thread(target=helper.start).start()
    """)
    result = project.run("--leakguard-scope=test", "--leakguard-grace=30")
    assert (result.status, result.leaks) == (0, [])
