"""The user's threads run on while leakguard looks. Each test forces one bad interleaving."""

import sys
import threading

import pytest

from leakguard._cpython import stacks

AT_EVERY_STEP = """
    def at_every_step(function, action):
        '''Call `action` wherever Python could switch threads inside `function`.'''
        def step(frame, event, argument):
            frame.f_trace_opcodes = True
            action()
            return step
        sys._getframe().f_trace_opcodes = True  # Python 3.12 looks at this as tracing starts
        sys.settrace(lambda frame, *rest: step(frame, *rest) if frame.f_code is function.__code__ else None)
"""


def test_the_ledger_can_be_read_while_it_is_rewritten(project):
    project.tests(
        AT_EVERY_STEP
        + """
    from leakguard._core.ledger import Origin, Table

    def test_it():
        table, things = Table(), [Pump() for _ in range(40)]
        def rewrite():  # the size stays, so a dict's iterator does not notice
            for thing in things[:13]:
                table.add(id(thing), Origin.without_site(thing, ()))
        for thing in things:
            table.add(id(thing), Origin.without_site(thing, ()))
        at_every_step(Table.since, rewrite)
        sizes = {len(table.since(0)) for _ in range(30)}
        sys.settrace(None)
        assert sizes == {40}
    """
    )
    assert project.run().status == 0


def test_newcomers_do_not_hide_what_is_due(project):
    project.tests(
        AT_EVERY_STEP
        + """
    from leakguard._core.ledger import Origin, Table

    def test_it():
        table, due, others = Table(), Pump(), []
        def add():
            if len(others) < 200:
                others.append(thing := Pump())
                table.add(id(thing), Origin.without_site(thing, ()))
        table.add(id(due), origin := Origin.without_site(due, ()))
        at_every_step(Table.since, add)
        listed = table.since(origin.serial - 1)
        sys.settrace(None)
        assert others and listed[0] is origin
    """
    )
    assert project.run().status == 0


def test_a_loop_is_not_listed_before_it_is_known(project):
    project.tests(
        AT_EVERY_STEP
        + """
    from leakguard._core import loops
    from leakguard._core import session

    def test_it():
        at_every_step(loops.Loops._made, session.current().loops.idle)
        asyncio.new_event_loop().close()
        sys.settrace(None)
    """
    )
    assert project.run().status == 0


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later Pythons collect only between instructions")
def test_no_finalizer_can_run_while_the_threads_are_listed(project):
    """Their list is locked meanwhile, so a finalizer that lets another thread start deadlocks the process."""
    project.tests("""
        import leakguard

        def test_it():
            stop, collecting = threading.Event(), set()
            sys.addaudithook(lambda event, _: event == "sys._current_frames" and collecting.add(gc.isenabled()))
            with leakguard.find_leaks():
                threading.Thread(target=stop.wait).start()
            stop.set()
            assert (collecting, gc.isenabled()) == ({False}, True)
    """)
    assert project.run().status == 0


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later Pythons collect only between instructions")
@pytest.mark.parametrize(
    "look",
    [
        "leakguard.snapshot()",
        "monitor.sample()",
        "time.sleep(0.02)",  # the watchdog is looking
    ],
)
def test_a_collection_does_not_let_a_thread_leave_the_frames_that_are_being_read(project, look):
    """Python would write to a frame that is gone, and crash."""
    project.write(
        "main.py",
        f"""
        import asyncio, gc, os, threading, time
        import leakguard

        def deep(levels):
            return deep(levels - 1) if levels else time.sleep(0)

        def wide(a=1.5, b=1.5, c=1.5):
            d = e = f = g = h = i = j = k = 1.5
            time.sleep(0)

        async def churn():
            while True:
                deep(20)
                wide()

        def let_it_run(phase, info):
            if threading.get_ident() != thread.ident:
                time.sleep(0)

        with leakguard.find_leaks(kinds=["blocking"]), leakguard.Monitor(interval=None, blocking=None) as monitor:
            (thread := threading.Thread(target=asyncio.run, args=[churn()], daemon=True)).start()
            gc.callbacks.append(let_it_run)
            for threshold in [*range(1, 25)] * 4:
                gc.set_threshold(threshold)
                {look}
        os._exit(0 if gc.isenabled() else 3)
        """,
    )
    result = project.python("main.py")
    assert (result.status, result.output) == (0, "")


def test_a_thread_that_has_just_ended_has_no_frames():
    (thread := threading.Thread(target=int)).start()
    thread.join()
    assert stacks.of_thread(thread.ident) == []


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
@pytest.mark.parametrize("then", ["loop.run_until_complete(asyncio.sleep(0))", "loop.close()"])
def test_a_thread_may_take_a_loop_that_the_grace_is_running(project, library, then):
    project.tests(f"""
        import {library}

        def test_it():
            kept.append(loop := {library}.new_event_loop())
            loop.run_until_complete(asyncio.sleep(0))
            def take():
                borrowed.wait()
                {then}
            def in_grace():
                borrowed.set()
                taker.join(0.2)  # it must wait for this turn to end, not raise
            borrowed, taker = threading.Event(), threading.Thread(target=take)
            loop.call_soon(in_grace)
            taker.start()
    """)
    result = project.run("--leakguard-grace=30", "--leakguard-scope=test", "--leakguard-kinds=thread")
    assert (result.status, result.report["run"]["raised"]) == (0, [])


def test_a_new_loop_is_left_to_the_thread_that_is_about_to_run_it(project):
    project.tests("""
        def test_it():
            loop, taken = asyncio.new_event_loop(), threading.Event()
            def serve():
                taken.wait(0.2)  # slow to begin
                loop.run_forever()
                loop.close()
            threading.Thread(target=serve).start()
            loop.call_soon_threadsafe(taken.set)
            loop.call_soon_threadsafe(loop.stop)
    """)
    result = project.run("--leakguard-grace=10", "--leakguard-scope=test")
    assert (result.status, result.leaks) == (0, [])


def test_a_look_at_a_stack_keeps_none_of_it_alive(project):
    project.tests("""
        import leakguard, weakref

        def job(held, stop):
            asyncio.run(spawn())
            leakguard.snapshot()
            stop.wait()

        async def spawn():
            await asyncio.create_task(asyncio.sleep(0))

        async def main(stop):
            asyncio.get_running_loop().call_later(0.05, stop.set)
            asyncio.create_task(asyncio.sleep(0.1))  # the grace looks at every thread meanwhile

        def test_it():
            gc.disable()
            stop, held = threading.Event(), Pump()
            watched = weakref.ref(held)
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(job, held, stop)
                del held
                asyncio.run(main(stop))
            assert watched() is None
    """)
    assert project.run("--leakguard-grace=30").status == 0


def test_a_leak_in_each_test_costs_no_full_collection_for_each(project):
    project.tests("""
        class Dropped:
            def __init__(self):
                self.spooler, self.cycle = Spooler().start(), self

            def __del__(self):
                self.spooler.closing.set()

        @pytest.mark.parametrize("number", range(20))
        def test_leaks(number):
            Spooler().start()
            kept.append(gc.get_stats()[2]["collections"])

        def test_garbage_still_stops_its_thread():
            Dropped()
            assert kept[-1] - kept[0] < 5
    """)
    result = project.run("--leakguard-scope=test")
    assert (len(result.leaks), result.marked("failure")) == (20, [])
