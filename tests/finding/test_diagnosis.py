"""What the report says about why a leak is still there."""

import sys

import pytest

from leakguard._cpython.real import FREE_THREADED


def test_waiting_on(project):
    project.tests("""
        import socket

        async def in_sleep(): await asyncio.sleep(99)
        async def in_queue(): await asyncio.Queue().get()
        async def in_future(): await asyncio.Future()
        async def in_task(task): await task
        async def in_read(reader): await reader.readline()
        async def in_group():
            async with asyncio.TaskGroup() as group:
                group.create_task(in_sleep())
        def in_event(): threading.Event().wait()
        def in_time_sleep(): time.sleep(99)
        def in_recv(sock): sock.recv(1)

        async def test_it():
            kept.extend(pair := socket.socketpair())
            sleeper = asyncio.create_task(in_sleep())
            others = [in_queue(), in_future(), in_group(), in_task(sleeper), in_read(asyncio.StreamReader())]
            kept.extend(map(asyncio.create_task, others))
            for target, *args in [[in_event], [in_time_sleep], [in_recv, pair[0]]]:
                threading.Thread(target=target, args=args, daemon=True).start()
    """)
    assert {leak["function"].removeprefix("test_it.in_"): leak["waiting_on"] for leak in project.run().leaks} == {
        "sleep": "asyncio.sleep",
        "queue": "asyncio.Queue.get",
        "future": "asyncio.Future",
        "task": "task test_it.in_sleep",
        "read": "asyncio.StreamReader.readline",
        "group": "asyncio.TaskGroup.__aexit__",
        "event": "threading.Event.wait",
        "time_sleep": "time.sleep",
        "recv": None if FREE_THREADED else "socket.socket.recv",  # `sock` is another thread's variable
    }


def test_cancelled_and_carried_on(project):
    project.tests("""
        async def retry():
            try:
                await asyncio.sleep(99)
            except asyncio.CancelledError:
                await asyncio.sleep(99)

        async def test_it():
            Pump().start()
            kept.append(task := asyncio.create_task(retry()))
            await asyncio.sleep(0)
            task.cancel()
    """)
    result = project.run()
    assert [leak["cancelled"] for leak in result.leaks] == [False, True]
    assert "cancelled and carried on" in result.output


def test_a_cycle_is_named_and_does_not_break_the_sweep(project):
    project.tests("""
        tasks = {}

        async def wait_for(name):
            await tasks[name]

        async def test_it():
            for name, other in ["ab", "ba", "ca"]:
                tasks[name] = asyncio.create_task(wait_for(other), name=name)

        async def test_next():
            pass
    """)
    result = project.run()
    assert {leak["name"]: leak["in_cycle"] for leak in result.leaks} == {"a": True, "b": True, "c": False}
    assert "in a cycle" in result.output
    assert "RecursionError" not in result.output
    assert "2 passed, 1 error" in result.last_line


def test_children_are_shown_under_their_parent(project):
    project.tests("""
        async def supervise():
            Pump().start(), Pump().start()
            await asyncio.sleep(99)

        async def test_it():
            kept.append(asyncio.create_task(supervise()))
    """)
    summary = project.run().output.partition("= leakguard =")[2]
    headlines = [line for line in summary.splitlines() if " leaked task" in line and "ERROR" not in line]
    assert headlines == ["1 leaked task: test_it.supervise", "    2 leaked tasks: workers.Pump.drain"]


@pytest.mark.parametrize(("depth", "callers"), [(0, ["boot", "test_it"]), (1, ["boot"]), (5, ["boot", "test_it"])])
def test_more_callers_on_request(project, depth, callers):
    project.tests("""
        def boot():
            Pump().start()

        async def test_it():
            boot()
    """)
    (leak,) = project.run(f"--leakguard-callers={depth}").leaks
    assert [frame["function"] for frame in leak["callers"]] == [f"test_it.{caller}" for caller in callers]


def test_a_compiled_function_has_its_own_name(project):
    project.tests("""
        import uvloop

        def test_it():
            threading.Timer(60, uvloop.new_event_loop().stop).start()
    """)
    assert [leak["function"] for leak in project.run("--leakguard-kinds=thread").leaks] == ["uvloop.loop.Loop.stop"]


def test_the_likely_fix_is_found_without_running_the_users_code(project):
    project.tests("""
        def trap(*args):
            print("USER CODE RAN")
            raise RuntimeError

        class Touchy:
            __repr__ = __str__ = __getattr__ = __eq__ = __bool__ = __len__ = trap
            __hash__ = object.__hash__
            __class__ = stop = property(trap)

            async def poll(self):
                await asyncio.sleep(99)

            def scan(self):
                threading.Event().wait()

        class Closable(Touchy):
            def aclose(self):
                trap()

        async def test_it():
            __import__("atexit").register(int)  # then each thread's owner is looked for among what the hooks hold
            Pump().start(), Spooler().start()
            for owner in (Touchy(), Closable()):
                kept.append(asyncio.create_task(owner.poll()))
                threading.Thread(target=owner.scan, daemon=True).start()
    """)
    result = project.run("-s")
    fixes = [leak["likely_fix"] for leak in result.leaks]
    assert fixes == ["workers.Pump.stop", "workers.Spooler.close", None, None, *["test_it.Closable.aclose"] * 2]
    assert "USER CODE RAN" not in result.output


@pytest.mark.skipif("free-threading" in sys.version, reason="reference counts prove nothing without the GIL")
def test_a_leak_that_nothing_can_wake_is_called_stuck(project):
    project.tests("""
        shared = asyncio.Queue()

        async def read(queue):
            await queue.get()

        async def test_it():
            kept.extend(asyncio.create_task(read(queue)) for queue in (asyncio.Queue(), shared))
    """)
    result = project.run()
    assert ([leak["stuck"] for leak in result.leaks], "least 1 of them" in result.output) == (
        [True, False],
        True,
    )
