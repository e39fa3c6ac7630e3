"""The `blocking` kind: one step that held its loop.

Time is the subject here, so these tests sleep. Each hold is several times the limit, and each clean step a fraction.
"""

import asyncio
import concurrent.futures
import dis
import os
import re
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref

import pytest

import leakguard
from leakguard._cpython.real import FREE_THREADED
from leakguard._kinds.blocking import meters
from leakguard._kinds.blocking.holds import measure
from leakguard._kinds.blocking.steps import LongStep
from leakguard._kinds.blocking.watchdog import Reading, Sample, Watchdog

ON = "--leakguard-kinds=default,blocking,native-thread"
APP = """
    import asyncio, gc, os, re, subprocess, threading, time

    def hash_password(seconds=0.25):
        time.sleep(seconds)

    def crunch(seconds=0.25):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pause = time.thread_time() + 0.01
            while time.thread_time() < pause:
                sum(range(10_000))
            os.urandom(1)  # releases the GIL for an instant. More often than every 5 ms, it can starve the watchdog.

    async def log_in(seconds=0.25):
        hash_password(seconds)

    async def pause():
        time.sleep(0.1)

    async def log_in_everyone():
        for _ in range(8):
            await log_in(0.03)

    async def import_lazily():
        import slow

    async def collect():
        class Slow:
            def __del__(self):
                time.sleep(0.25)
        cycle = [Slow()]
        cycle.append(cycle)
        del cycle
        gc.collect()

    async def be_stopped():
        script = f"kill -STOP {os.getpid()}; sleep 0.25; kill -CONT {os.getpid()}"
        with subprocess.Popen(["sh", "-c", "read go; " + script], stdin=subprocess.PIPE) as child:
            await asyncio.sleep(0)
            child.stdin.close()
            crunch(0.02)
            await asyncio.to_thread(child.wait)
"""


def nap():
    time.sleep(0.25)


def scan():
    """One call that holds the GIL, long enough on any machine."""
    for length in range(21, 40):
        start = time.thread_time()
        re.match(r"(a+)+b", "a" * length)
        if time.thread_time() - start > 0.25:  # a busy machine can double the CPU time of this one call
            break
    return length


def find():
    return leakguard.find_leaks(kinds=["blocking"])


def short(function):
    return function.rpartition(".")[2]


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    return pytest.importorskip(request.param).run


def test_own_code_that_holds_the_loop_fails_its_test(project):
    project.write("app.py", APP)
    project.tests("""
        import app

        @pytest.fixture
        async def account():
            await app.log_in()

        async def test_again_and_again():
            for seconds in (0.2, 0.35, 0.2):
                await asyncio.create_task(app.log_in(seconds))

        async def test_works():
            app.crunch()

        async def test_fixture(account):
            pass

        def test_frozen():
            with pytest.importorskip("freezegun").freeze_time("2020-01-01"):
                asyncio.run(app.log_in())
    """)
    result = project.run(ON)
    found = {short(leak["test"].replace("::", ".")): leak for leak in result.leaks}
    assert {test: leak["top_function"] for test, leak in found.items()} == {
        "test_again_and_again": "app.hash_password",
        "test_works": "app.crunch",
        "test_fixture": "app.hash_password",
        "test_frozen": "app.hash_password",
    }
    assert (len(result.leaks), result.marked("error"), result.marked("failure")) == (4, sorted(found), [])
    leak = found["test_again_and_again"]
    assert (leak["kind"], leak["function"], leak["seconds"] > 0.3) == ("blocking", "app.log_in", True)
    assert leak["stack"][-1] == {"function": "app.hash_password", "file": "app.py", "line": 5}
    assert found["test_fixture"]["fixture"] == "account"


def test_the_programs_threads_are_scheduled_as_before():
    async def main():
        await asyncio.sleep(0.05)
        return sys.getswitchinterval, sys.getswitchinterval()

    with find():
        watched = asyncio.run(main())
    assert watched == (sys.getswitchinterval, sys.getswitchinterval())


def test_a_tests_own_task_is_named_after_the_product_code_that_it_calls(project):
    project.write("app.py", APP)
    project.tests("""
        import app

        @pytest.fixture
        async def log_in():
            await app.log_in()

        @pytest.fixture
        def hash_password():
            asyncio.run(app.log_in())

        async def helper():
            await app.log_in()

        async def test_fixtures_with_products_names(log_in):
            pass

        def test_plain_fixture(hash_password):
            pass

        async def test_through_a_helper():
            await helper()

        async def test_just_the_limit_beside_a_sleep_of_its_own():
            time.sleep(0.03)
            await app.pause()
            time.sleep(0.03)

        async def test_calls_that_only_add_up():
            for _ in range(6):
                app.crunch(0.03)
            for _ in range(6):
                await app.log_in(0.03)

        async def test_one_call_that_adds_up():
            await app.log_in_everyone()
    """)
    result = project.run(ON)
    assert result.blamed == [
        ("test_fixtures_with_products_names", "log_in"),
        ("test_just_the_limit_beside_a_sleep_of_its_own", "pause"),
        ("test_one_call_that_adds_up", "log_in_everyone"),
        ("test_plain_fixture", "log_in"),
        ("test_through_a_helper", "log_in"),
    ]


def test_a_wait_on_a_private_loop_delays_nobody(project):
    project.write("app.py", APP)
    project.write(
        "facade.py",
        """
        import asyncio, app

        def log_in(run=asyncio.run):
            run(app.log_in())

        def log_in_beside_another():
            async def main():
                beat = asyncio.create_task(asyncio.sleep(0))
                await app.log_in()
                await beat
            asyncio.run(main())
    """,
    )
    project.tests("""
        import facade, uvloop

        def test_alone():
            facade.log_in()
            facade.log_in(uvloop.run)
            facade.log_in((loop := asyncio.new_event_loop()).run_until_complete)
            loop.close()

        def test_beside_another():
            facade.log_in_beside_another()
    """)
    assert [test for test, _ in project.run(ON).blamed] == ["test_beside_another"]


def test_under_trio_it_says_that_it_did_not_watch(project):
    pytest.importorskip("trio")
    project.tests("import trio\ndef test_it():\n    trio.run(trio.sleep, 0)")
    result = project.run(ON)
    assert ("blocking steps under trio" in result.output, "no leaks" in result.last_line) == (True, False)


def test_a_block_that_only_times_steps_refuses_trio():
    trio = pytest.importorskip("trio")
    with pytest.raises(RuntimeError, match="not watched: blocking steps under trio"), find():
        trio.run(trio.sleep, 0)


def test_finalisers_stay_on_the_programs_thread(project):
    project.tests("""
        class Store:
            def __init__(self):
                self.itself = self

            def __del__(self):
                kept.append(threading.get_ident())

        async def test_it():
            gc.set_threshold(20)
            for _ in range(20):
                Store()
                time.sleep(0.025)
                await asyncio.sleep(0)
            gc.collect()
            assert kept == [threading.get_ident()] * 20
    """)
    assert project.run(ON).status == 0


@pytest.mark.skipif(FREE_THREADED, reason="what another thread lets go of last is freed a moment later")
def test_a_sampled_call_releases_its_variables_as_it_returns():
    class Payload:
        pass

    def work():
        payload = Payload()
        nap()
        return weakref.ref(payload)

    async def main():
        return work()()

    with find() as leaks:
        assert asyncio.run(main()) is None
    assert len(leaks) == 1


@pytest.mark.parametrize("then", ["ends", "awaits"])
def test_a_blocks_first_step_with_no_run_around_it(project, then):
    project.write(
        "main.py",
        f"""
        import asyncio, time, leakguard, uvloop

        async def main():
            async with leakguard.find_leaks(kinds=["blocking"]) as leaks:
                time.sleep(0.25)
                {"await asyncio.sleep(0.3)" if then == "awaits" else ""}
            print([(leak.function, leak.stack[-1].line, leak.seconds < 0.5) for leak in leaks])

        asyncio.run(main())
        uvloop.run(main())
    """,
    )
    assert project.python("main.py").output.splitlines() == ["[('__main__.main', 6, True)]"] * 2


def test_where_no_thread_can_read_anothers_cpu_time(monkeypatch):
    """As on macOS and Windows."""

    def compute():
        until = time.thread_time() + 0.25
        while time.thread_time() < until:
            pass

    def turn_over_the_gil():
        thread.start()
        time.sleep(0.001)

    async def main():
        for step in (turn_over_the_gil, nap, compute):
            step()
            await asyncio.sleep(0)
            await asyncio.to_thread(thread.join)

    monkeypatch.setattr(meters.Meters, "cpu_clock_of", None)
    monkeypatch.setattr(meters, "times_asleep", lambda: None)
    thread = threading.Thread(target=scan)
    with find() as leaks:
        asyncio.run(main())
    assert [short(leak.top_function) for leak in leaks] == ["nap", "compute"]


@pytest.mark.skipif(FREE_THREADED, reason="no call holds the GIL")
def test_a_long_call_that_begins_during_a_sample_is_not_blamed_on_what_follows_it(project):
    project.write("app.py", APP)
    project.tests("""
        import app
        from leakguard._kinds.blocking.watchdog import Watchdog

        async def test_builds_its_data(monkeypatch):
            def pause(watchdog):
                if not in_mid_sample.is_set():
                    in_mid_sample.set()
                    time.sleep(0.002)
                return watchdog.tick

            start = time.thread_time()
            sum(range(1_000_000))
            size = int(1_000_000 * 0.3 / (time.thread_time() - start))
            in_mid_sample = threading.Event()
            monkeypatch.setattr(Watchdog, "_pause", pause)
            in_mid_sample.wait()
            sum(range(size))
            app.crunch(0.04)
    """)
    result = project.run(ON)
    assert (result.status, result.leaks) == (0, [])


def test_what_is_no_block(project):
    project.write("app.py", APP)
    project.write("slow.py", "import time; time.sleep(0.25)")
    project.tests("""
        import app, io, pdb

        @pytest.fixture
        async def sleepy():
            time.sleep(0.15)

        async def test_own_body(sleepy):
            [time.sleep(0.15) for _ in "x"]
            app.hash_password(0.02)

        def test_no_loop():
            app.hash_password(0.15)

        async def test_import():
            await asyncio.create_task(app.import_lazily())

        async def test_collection():
            await app.collect()

        async def test_stopped():
            await app.be_stopped()

        async def test_many_short_steps_in_one_turn():
            await asyncio.gather(*[app.log_in(0.005) for _ in range(40)])

        async def test_debugger():
            class Thinker(io.StringIO):
                def readline(self):
                    time.sleep(0.15)
                    return "continue\\n"
            async def debugged():
                pdb.Pdb(stdin=Thinker(), stdout=io.StringIO(), nosigint=True).set_trace()
                await asyncio.sleep(0)
            await asyncio.create_task(debugged())

        async def test_it_cannot_be_seen():
            assert (threading.enumerate(), len(asyncio.all_tasks())) == ([threading.main_thread()], 1)

        async def test_a_leak_is_still_judged_without_a_wait():
            Pump().start()
    """)
    result = project.run(ON, "--leakguard-grace=3600")
    assert ([leak["kind"] for leak in result.leaks], result.marked("failure")) == (["task"], [])


def test_tasks_callbacks_and_protocols(run):
    def on_timer():
        time.sleep(0.25)

    class Parser(asyncio.Protocol):
        def data_received(self, data):
            nap()
            received.set()

    async def scans():
        scan()

    async def main():
        loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
        await asyncio.create_task(scans())
        loop.call_later(0.001, on_timer)
        transport, _ = await loop.create_connection(Parser, sock=ours)
        with theirs:
            theirs.send(b"x")
            await received.wait()
        await asyncio.sleep(0.01)
        transport.close()

    received = asyncio.Event()
    with find() as leaks:
        run(main())
    found = {(short(leak.function), short(leak.top_function)) for leak in leaks}
    assert found == {("scans", "scan"), ("on_timer", "on_timer"), ("data_received", "nap")}


def test_waits_inside_calls_that_leakguard_patches():
    def joins():
        thread.join()

    def shuts_down():
        pool.shutdown()

    def runs():
        subprocess.run([sys.executable, "-Sc", "import time; time.sleep(0.25)"], check=True)

    async def main():
        for wait, go in zip((joins, shuts_down, runs), goes, strict=True):
            go.set()
            wait()
            await asyncio.sleep(0)

    goes, pool = [threading.Event() for _ in range(3)], concurrent.futures.ThreadPoolExecutor()
    (thread := threading.Thread(target=lambda: goes[0].wait() and nap())).start()
    pool.submit(lambda: goes[1].wait() and nap())
    with find() as leaks:
        asyncio.run(main())
    assert [short(leak.top_function) for leak in leaks] == ["joins", "shuts_down", "runs"]


def test_other_runners(project):
    project.write("app.py", APP)
    project.tests("""
        import app, unittest, uvloop

        @pytest.mark.anyio
        @pytest.mark.parametrize("anyio_backend", ["asyncio"])
        async def test_anyio(anyio_backend):
            time.sleep(0.15)
            await asyncio.sleep(0)
            await app.log_in()

        def test_runs_its_own_loop():
            async def main():
                time.sleep(0.15)
            uvloop.run(main())

        class Case(unittest.IsolatedAsyncioTestCase):
            async def asyncSetUp(self):
                time.sleep(0.15)

            async def test_unittest(self):
                await app.log_in()
    """)
    result = project.run(ON, "-p", "anyio", "--asyncio-mode=strict")
    assert result.blamed == [("test_anyio[asyncio]", "log_in"), ("test_unittest", "log_in")]
    assert {leak["top_function"] for leak in result.leaks} == {"app.hash_password"}


def test_a_block_takes_only_its_own_part_of_a_step(run):
    def before():
        time.sleep(0.15)

    async def handle():
        before()
        async with find() as outer:
            nap()
            async with find() as inner:
                pass
            await asyncio.sleep(0.15)
        return outer, inner

    async def main():
        return await asyncio.create_task(handle())

    outer, inner = run(main())
    assert ([(short(leak.function), short(leak.top_function)) for leak in outer], inner) == ([("handle", "nap")], [])


def test_a_fork_finds_one_thread_and_the_watch_goes_on():
    async def forks():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if (child := os.fork()) == 0:
                os._exit(0)
        os.waitpid(child, 0)
        await asyncio.sleep(0)
        nap()
        return caught

    alone = len(sys._current_frames()) == 1
    with find() as leaks:
        caught = asyncio.run(forks())
    assert "nap" in [short(leak.top_function) for leak in leaks]
    assert caught == [] or not alone


def test_nothing_is_left_behind():
    async def main():
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            pass

    before = (sys._current_frames().keys(), sys.getswitchinterval())
    with find():
        asyncio.run(main())
    assert (sys._current_frames().keys(), sys.getswitchinterval()) == before


def test_beside_blockbuster():
    async def crunch():
        until = time.thread_time() + 0.25
        while time.thread_time() < until:
            pass

    with pytest.importorskip("blockbuster").blockbuster_ctx(), find() as leaks:
        asyncio.run(crunch())
    assert [short(leak.function) for leak in leaks] == ["crunch"]


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="no thread holds the GIL")
def test_a_step_is_not_blamed_for_another_threads_hold_on_the_gil():
    async def main():
        thread.start()
        time.sleep(0.001)

    thread = threading.Thread(target=scan)
    with find() as leaks:
        asyncio.run(main())
        thread.join()
    assert leaks == []


def test_uvloop_logs_a_callback_as_it_would_have():
    def refuse():
        raise ValueError

    async def main():
        loop, seen = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda loop, context: seen.append(context))
        handle = loop.call_soon(refuse)
        await asyncio.sleep(0)
        trace = seen[0]["exception"].__traceback__
        return repr(handle), seen[0]["message"], trace.tb_next.tb_frame.f_code

    run = pytest.importorskip("uvloop").run
    with find():
        watched = run(main())
    assert watched == run(main())


@pytest.mark.skipif(FREE_THREADED, reason="the call must keep the watchdog out")
def test_a_long_call_in_the_first_step_though_the_watchdog_is_slow_to_start(monkeypatch, run):
    pause, delays = Watchdog._pause, [0.05]

    def slowly(watchdog):
        until = time.thread_time() + (delays.pop() if delays else 0)
        while time.thread_time() < until:
            pass
        return pause(watchdog)

    async def main():
        re.match(r"(a+)+b", text)

    text = "a" * scan()
    monkeypatch.setattr(Watchdog, "_pause", slowly)
    # Now and then the call begins in the middle of a sample. The manual says that it is then missed, or has no line.
    for _ in range(8):
        delays[:] = [0.05]
        with find() as leaks:
            run(main())
        if leaks and leaks[0].stack:
            break
    (leak,) = leaks
    assert [frame.function for frame in leak.stack[1:]] == [f"re.{re.match.__name__}"]


def test_an_earlier_wait_for_a_core_excuses_nothing(monkeypatch):
    waited = [0.0]
    monkeypatch.setattr(meters, "time_queued", lambda: waited[0])

    async def main():
        waited[0] += 0.3
        await asyncio.sleep(0.3)  # off the core, as in that wait
        nap()

    with find() as leaks:
        asyncio.run(main())
    assert len(leaks) == 1


HERE = ((nap.__code__, 0, __name__),)


@pytest.mark.parametrize(("wall", "proved"), [(0.25, 0.25), (0.2, 0)], ids=["whole", "interrupted"])
def test_a_sleep_counts_for_its_stated_length_however_busy_the_machine(wall, proved):
    call = next(each for each in dis.get_instructions(nap) if each.opname == "CALL")
    stack, start = ((nap.__code__, call.offset, __name__),), Reading(0, 0, 0, 0, 0)
    samples = [Sample(start._replace(at=at, cpu=at / 1e9), stack) for at in (wall / 2, wall)]
    (hold,) = measure(LongStep(None, None, start, samples, wall, 0.01), lambda sample: True)
    assert hold.proved == pytest.approx(proved, abs=1e-6)


@pytest.mark.parametrize(
    ("intervals", "queued", "proved"),
    [
        pytest.param([(0.01, 0)] * 30, 0, 0.3, id="asleep"),
        pytest.param([(0.01, 0)] * 30, 0.28, 0.02, id="waiting for a core"),
        pytest.param([(0.01, 0.001)] * 30, 0.27, 0.03, id="running now and then"),
        pytest.param([(0.05, 0.002)] * 10, 0, 0.02, id="stopped again and again"),
        pytest.param([(0.5, 0.5)], 0, 0.03, id="the machine stood still"),
    ],
)
def test_only_time_that_is_accounted_for_counts(intervals, queued, proved):
    start = reading = Reading(0, 0, 0, 0, 0)
    samples = []
    for elapsed, cpu in intervals:
        reading = reading._replace(at=reading.at + elapsed, cpu=reading.cpu + cpu)
        samples.append(Sample(reading, HERE, witnessed=0.03))
    (hold,) = measure(LongStep(None, None, start, samples, queued, 0.01), lambda sample: True)
    assert hold.proved == pytest.approx(proved)


def test_a_test_may_call_synchronous_code_that_waits_for_a_thread(project):
    project.write(
        "app.py",
        """
        import threading

        def receive():
            threading.Event().wait(0.3)

        async def handle():
            receive()
    """,
    )
    project.tests("""
        import app

        def exchange():
            app.receive()
            threading.Event().wait(0.3)

        async def test_calls_it_itself():
            app.receive()

        async def test_through_a_helper():
            exchange()

        async def test_through_a_handler():
            await app.handle()
    """)
    assert project.run(ON).blamed == [("test_through_a_handler", "handle")]
