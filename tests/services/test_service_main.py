"""run(): in this process where the service ends by itself, and in a real one for signals and exits."""

import asyncio
import signal
import sys

import pytest

from leakguard.service import Service, State, StopTimeout, run

pytestmark = pytest.mark.timeout(120)
posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

PROGRAM = """
    import asyncio, signal, sys, threading, time
    from leakguard.service import Service, run

    class App(Service):
        async def on_start(self):
            self.spawn(getattr(self, sys.argv[1])(), name="the worker")
            if sys.argv[1] == "connects":
                await asyncio.Event().wait()

        async def on_drain(self):
            print("drained", flush=True)

        async def on_stop(self):
            print("stopped", flush=True)

        async def tidy(self):
            print("ready", flush=True)
            await asyncio.Event().wait()

        async def stubborn(self):
            print("ready", flush=True)
            while True:
                try:
                    await asyncio.sleep(1000)
                except BaseException:
                    pass

        async def blocks(self):
            try:
                await self.tidy()
            finally:
                print("blocked", flush=True)
                while True:
                    time.sleep(0.01)

        connects = tidy

        async def signals_a_thread(self):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()
            await self.tidy()

        async def exits(self):
            await asyncio.sleep(0)
            sys.exit(7)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, own := lambda *_: None)
    try:
        run(App(), stop_timeout=float(sys.argv[2]))
    finally:
        print("restored", (signal.getsignal(2), signal.getsignal(15)) == (signal.default_int_handler, own))
"""


def signalled(project, worker, timeout, *steps):
    """Send each signal when the program has printed the line that goes with it."""
    project.write("app.py", PROGRAM)
    child = project.start("-W", "error", "app.py", worker, timeout)
    for line, number in steps:
        # Unbuffered, so that finish() gets all the rest.
        assert f"{line}\n".encode() in iter(child.stdout.buffer.raw.readline, b"")
        child.send_signal(number)
    return project.finish(child)


@posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_signal_stops_it_and_the_handlers_are_put_back(project, number):
    result = signalled(project, "tidy", 60, ("ready", number))
    assert (result.status, result.output) == (0, "drained\nstopped\nrestored True\n")


@posix
def test_signal_cancels_a_waiting_on_start(project):
    result = signalled(project, "connects", 20, ("ready", signal.SIGTERM))
    assert (result.status, result.output) == (0, "restored True\n")


@posix
def test_signal_that_lands_on_another_thread_wakes_the_loop(project):
    assert signalled(project, "signals_a_thread", 60).output == "ready\ndrained\nstopped\nrestored True\n"


@posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_process_exits_although_a_worker_swallows_everything(project, number):
    result = signalled(project, "stubborn", 0.2, ("ready", number))
    assert (result.status, "restored True" in result.output) == (1, True)
    assert "StopTimeout: App did not stop within 0.2 s. Still running:\n" in result.output
    assert f"  worker 'the worker'\n    {project.root / 'app.py'}:25 in App.stubborn\n" in result.output
    assert "destroyed" not in result.output


@posix
def test_second_ctrl_c_interrupts_a_blocked_stop(project):
    result = signalled(project, "blocks", 60, ("ready", signal.SIGINT), ("blocked", signal.SIGINT))
    assert (result.status, result.last_line) == (-signal.SIGINT, "KeyboardInterrupt")


def test_sys_exit_in_a_worker_stops_the_service_and_keeps_its_status(project):
    result = signalled(project, "exits", 60)
    assert (result.status, result.output.splitlines()[-2:]) == (7, ["stopped", "restored True"])


@posix
def test_leakguard_run_still_sees_a_task_that_is_no_worker(project):
    program = """
        import asyncio, signal
        from leakguard.service import Service, run

        async def stray():
            await asyncio.Event().wait()

        class App(Service):
            async def on_start(self):
                self.task = asyncio.create_task(stray())
                self.spawn(stray())
                signal.raise_signal(signal.SIGTERM)

        run(App())
    """
    project.write("app.py", program)
    result = project.cli("run", "--json", "report.json", "app.py")
    assert (result.status, result.blamed) == (1, [("", "stray")])


class Failing(Service):
    def __init__(self, place, error):
        self.place, self.raises, self.stopped = place, error, False

    async def at(self, place):
        if place == self.place:
            raise self.raises

    async def on_start(self):
        await self.at("on_start")
        self.spawn(self.at("worker"))
        self.spawn(self.stop())

    async def on_stop(self):
        self.stopped = True


@pytest.mark.parametrize(("place", "kind"), [("on_start", OSError), ("on_start", SystemExit), ("worker", OSError)])
def test_raises_what_ended_the_service(place, kind, in_main):
    service = Failing(place, kind("lost"))
    with pytest.raises(kind, match="lost"):
        in_main(run, service)
    assert service.stopped is (place == "worker")


def test_returns_when_the_service_stops_itself_and_can_run_it_again(in_main):
    service = Failing(None, None)
    assert [in_main(run, service, stop_timeout=None) for _ in range(2)] == [None, None]
    assert (service.state, service.stopped) == (State.STOPPED, True)


def test_timeout_also_bounds_a_stop_that_a_failure_began_and_on_stop_still_runs(in_main):
    class Slow(Failing):
        async def on_start(self):
            pass

        async def on_drain(self):
            await asyncio.Event().wait()

    class Parent(Failing):
        async def on_start(self):
            await self.start_child(child)
            self.spawn(self.at("worker"))

    child = Slow(None, None)
    with pytest.raises(StopTimeout, match="did not stop within") as raised:
        in_main(run, parent := Parent("worker", OSError()), stop_timeout=0.05)
    assert (raised.value.__cause__, parent.state, child.stopped) == (parent.raises, State.FAILED, True)


async def test_bad_call_is_named():
    with pytest.raises(TypeError, match="takes an instance of Service"):
        run(Service)
    with pytest.raises(ValueError, match="stop_timeout must be 0 seconds or more"):
        run(Service(), stop_timeout=-1)
    with pytest.raises(RuntimeError, match="use `async with service`"):
        run(Service())
