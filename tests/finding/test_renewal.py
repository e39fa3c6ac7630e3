"""A task that a callback starts afresh is, for a moment, no task at all. These tests stop the loop at every moment."""

import collections

import pytest

CHAINS = """
    async def steps(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def tick(count):
        await steps(count)

    async def tock(count):
        await steps(count)

    def directly(work, count):
        asyncio.create_task(work(count)).add_done_callback(lambda _: directly(work, count))

    def by_gather(work, count):
        asyncio.gather(work(count)).add_done_callback(lambda _: by_gather(work, count))

    def by_detour(work, count):
        soon = asyncio.get_running_loop().call_soon
        asyncio.create_task(work(count)).add_done_callback(lambda _: soon(soon, by_detour, work, count))

    async def one(way, moment):
        way(tick, 1)
        await steps(moment + 6 * (way is by_detour))  # it shows itself only by its first renewal

    async def two(way, moment):
        directly(tock, 0)
        await steps(moment % 2)
        way(tick, 0)
        await steps(moment // 2 + 6 * (way is by_detour))

    def every_moment(test):
        test = pytest.mark.parametrize("start", [one, two])(test)
        test = pytest.mark.parametrize("way", [directly, by_gather, by_detour])(test)
        return pytest.mark.parametrize("moment", range(6))(test)
"""
IS_IN = """
    def is_in(name, thread=threading.main_thread()):
        frame = sys._current_frames()[thread.ident]
        while frame and frame.f_code.co_name != name:
            frame = frame.f_back
        return frame is not None
"""
RUNNERS = {
    "a hand-made loop": """
    @every_moment
    def test_it(start, way, moment):
        loop = asyncio.new_event_loop()
        loop.run_until_complete(start(way, moment))
        loop.close()
    """,
    "uvloop": """
    @every_moment
    def test_it(start, way, moment):
        import uvloop
        loop = uvloop.new_event_loop()
        loop.run_until_complete(start(way, moment))
        loop.close()
    """,
    "asyncio.run": """
    @every_moment
    def test_it(start, way, moment):
        asyncio.run(start(way, moment))
    """,
    "pytest-asyncio": """
    @every_moment
    async def test_it(start, way, moment):
        await start(way, moment)
    """,
    "a shared loop": """
    @pytest.fixture(scope="module")
    def loop():
        loop = asyncio.new_event_loop()
        yield loop
        loop.close()

    @every_moment
    def test_it(loop, start, way, moment):
        loop.run_until_complete(start(way, moment))
    """,
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_each_chain_is_one_leak_whenever_its_loop_stops(project, runner):
    project.tests(CHAINS + RUNNERS[runner])
    result = project.run("--leakguard-grace=0", "--leakguard-scope=test")
    found = collections.defaultdict(list)
    for test, function in result.blamed:
        found[test].append(function)
    tests = [case.get("name") for case in result.cases]
    assert len(tests) == 36
    assert found == {test: ["tick", "tock"] if "two" in test else ["tick"] for test in tests}
    assert result.marked("error") == sorted(tests)


def test_a_block_finds_each_chain(project):
    project.tests(
        CHAINS
        + """
    @every_moment
    def test_it(start, way, moment):
        import leakguard

        async def main():
            async with leakguard.find_leaks(grace=0) as leaks:
                await start(way, moment)
            return sorted(leak.function for leak in leaks)

        assert asyncio.run(main()) == ["test_it.tick", "test_it.tock"][: 1 + (start is two)]
    """
    )
    result = project.run("--leakguard-grace=0", "--leakguard-mode=warn")
    assert (result.status, len(result.cases)) == (0, 36)


def test_a_chain_whose_callback_is_running_on_another_thread(project):
    project.tests(
        IS_IN
        + """
    between, over = threading.Event(), threading.Event()

    @pytest.fixture(scope="module")
    def loop():
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        yield loop
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()

    def renew(_):
        between.set()
        while not (is_in("pause") or over.is_set()):
            os.sched_yield()
        Pump().start()

    def test_it(loop):
        loop.call_soon_threadsafe(lambda: asyncio.create_task(asyncio.sleep(0)).add_done_callback(renew))
        between.wait()

    def test_later(loop):
        over.set()
    """
    )
    result = project.run("--leakguard-scope=test", "--leakguard-grace=1")
    assert result.blamed == [("test_it", "Pump.drain")]
    assert result.marked("error") == ["test_it"]


def test_callbacks_that_continue_nothing_are_left_alone(project):
    project.tests("""
        @pytest.mark.parametrize("moment", range(4))
        def test_a_last_task_that_ends_is_no_leak(moment):
            async def main():
                task = asyncio.create_task(asyncio.sleep(0))
                task.add_done_callback(lambda _: kept.append(asyncio.create_task(asyncio.sleep(0))))
                for _ in range(moment):
                    await asyncio.sleep(0)

            loop = asyncio.new_event_loop()
            loop.run_until_complete(main())
            loop.close()

        def test_closing_still_drops_a_plain_callback():
            loop, calls = asyncio.new_event_loop(), []
            loop.run_until_complete(asyncio.sleep(0))
            loop.call_soon(lambda: calls.append(1))
            loop.close()
            assert not calls
    """)
    result = project.run()
    assert (result.status, result.leaks, len(result.cases)) == (0, [], 5)


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_a_block_sees_a_callback_on_a_loop_that_is_older_than_any_watch(project, library):
    project.tests(
        IS_IN
        + f"""
    import leakguard, {library}

    def renew(_):
        between.set()
        while not (is_in("pause") or over.is_set()):
            os.sched_yield()
        Pump().start()

    def start():
        asyncio.create_task(asyncio.sleep(0)).add_done_callback(renew)

    loop, between, over = {library}.new_event_loop(), threading.Event(), threading.Event()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with leakguard.find_leaks(grace=1) as leaks:
        loop.call_soon_threadsafe(start)
        between.wait()
    over.set()
    print([leak.function for leak in leaks])
    """,
        "program.py",
    )
    assert "['workers.Pump.drain']" in project.python("program.py").output


@pytest.mark.parametrize("turns", range(2))
def test_a_job_that_its_done_callback_submits_again(project, turns):
    project.tests(f"""
        def poll():
            threading.Event().wait()

        def test_it():
            loop, pool = asyncio.new_event_loop(), concurrent.futures.ThreadPoolExecutor(1)
            loop.set_default_executor(pool)
            loop.run_until_complete(asyncio.sleep(0))

            def again(_):
                started = threading.Event()
                loop.run_in_executor(None, lambda: started.set() or poll())
                started.wait()

            gate = threading.Event()
            loop.run_in_executor(None, gate.wait).add_done_callback(again)
            gate.set()
            pool.submit(int).result()  # so the first has told the loop that it is done
            for _ in range({turns}):
                loop.stop()
                loop.run_forever()
            loop.close()
    """)
    assert [leak["top_function"] for leak in project.run().leaks] == ["test_it.poll"]


def test_a_job_whose_worker_has_yet_to_tell_the_loop(project):
    project.tests(
        IS_IN
        + """
    telling, over = threading.Event(), threading.Event()

    class SlowToTell(concurrent.futures.ThreadPoolExecutor):
        def submit(self, *arguments):
            future = super().submit(*arguments)
            future.add_done_callback(self.dawdle)
            return future

        def dawdle(self, _):
            telling.set()
            while not (is_in("pause") or over.is_set()):
                os.sched_yield()

    def test_it():
        loop, gate = asyncio.new_event_loop(), threading.Event()
        loop.set_default_executor(SlowToTell())

        def start():
            loop.run_in_executor(None, gate.wait).add_done_callback(lambda _: Pump().start())
            loop.stop()

        loop.call_soon(start)
        loop.run_forever()
        gate.set()
        telling.wait()
        loop.close()
        over.set()
    """
    )
    assert project.run("--leakguard-grace=30").blamed == [("test_it", "Pump.drain")]
