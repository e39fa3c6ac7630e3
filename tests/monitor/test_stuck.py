"""The proof of stuck finds what nobody can wake, and never anything else."""

import asyncio
import contextlib
import contextvars
import random
import socket
import sys
import sysconfig
import threading
import types
import weakref

import aiohttp.helpers
import aiohttp.web
import anyio
import pytest
import uvloop

import leakguard
from leakguard._waits.awaits import is_main
from leakguard._waits.stuck import stuck

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
proves = pytest.mark.skipif(FREE_THREADED, reason="reference counts are not exact without the GIL")
pytestmark = pytest.mark.leakguard(enabled=False)  # nothing can end a stuck task but its runner
SHARED = []


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def run(request):
    with asyncio.Runner(loop_factory=request.param) as runner:
        yield runner.run
    SHARED.clear()


async def settle():
    for _ in range(12):
        await asyncio.sleep(0)


async def stuck_among(*coroutines):
    """The names of the stuck tasks, among these and all that they start."""
    before = asyncio.all_tasks()
    handles = [asyncio.create_task(each) for each in coroutines]
    await settle()
    tasks = asyncio.all_tasks() - before
    assert not any(handle.done() for handle in handles)
    found = sorted(task.get_coro().__name__ for task in stuck(tasks))
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return found


async def get(queue=None):
    await (queue or asyncio.Queue()).get()


async def cross(first, second):
    async with first:
        await asyncio.sleep(0)
        async with second:
            pass


class Mailbox:
    def __init__(self):
        self.queue = asyncio.Queue()

    async def read(self):
        async for _ in self.messages():
            pass

    async def messages(self):
        yield await self.queue.get()


async def event():
    await asyncio.Event().wait()


async def future():
    await asyncio.get_running_loop().create_future()


async def gathers():
    await asyncio.gather(get(), event())


async def group():
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(get())


async def anyio_group():
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(get)


async def sleeps_in_a_group():
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(get())
        await asyncio.sleep(100)


def deadlock():
    a, b = asyncio.Lock(), asyncio.Lock()
    return cross(a, b), cross(b, a)


def one_queue(readers):
    queue = asyncio.Queue()
    return [get(queue) for _ in range(readers)]


def fed_by(wait):
    async def feed():
        await wait()
        queue.put_nowait(1)

    queue = asyncio.Queue()
    return get(queue), feed()


async def keeps_a_set():
    handles = {asyncio.create_task(get())}
    try:
        await asyncio.sleep(100)
    finally:
        handles.pop().cancel()


async def has_closed_its_server():
    async with await asyncio.start_server(print, sock=socket.create_server(("127.0.0.1", 0))) as server:
        server.close()
        await future()


STUCK = {
    "held through a collection": (lambda: [keeps_a_set()], ["get"]),
    "a closed server": (lambda: [has_closed_its_server()], ["has_closed_its_server"]),
    "queue": (lambda: [get()], ["get"]),
    "event": (lambda: [event()], ["event"]),
    "future": (lambda: [future()], ["future"]),
    "generator": (lambda: [Mailbox().read()], ["read"]),
    "locks": (deadlock, ["cross", "cross"]),
    "many on one queue": (lambda: one_queue(1000), ["get"] * 1000),
    "gather": (lambda: [gathers()], ["event", "gathers", "get"]),
    "group": (lambda: [group()], ["get", "group"]),
    "a live group's child": (lambda: [sleeps_in_a_group()], ["get"]),
    "a stuck feeder": (lambda: fed_by(event), ["feed", "get"]),
}


@proves
@pytest.mark.parametrize("case", STUCK)
def test_stuck(run, case):
    make, expected = STUCK[case]
    assert run(stuck_among(*make())) == expected


async def shares(keep):
    queue = asyncio.Queue()
    SHARED.append(keep(queue))
    return [queue, queue, await queue.get()]  # from Python 3.14, some references on the stack are not counted


async def on_its_task():
    queue = asyncio.current_task().queue = asyncio.Queue()
    await queue.get()


async def in_its_context():
    queue = asyncio.Queue()
    contextvars.ContextVar("queue").set(queue)
    await queue.get()


async def by_a_weak_callback():
    done = asyncio.Event()
    SHARED.append(Mailbox())
    watch = weakref.ref(SHARED[-1], lambda _: done.set())
    await done.wait()
    return watch


async def by_a_timer():
    done = asyncio.Event()
    asyncio.get_running_loop().call_later(100, done.set)
    await done.wait()


async def under(timeout, wait):
    async with timeout():
        await wait()


async def under_anyio(wait):
    with anyio.move_on_after(100):
        await wait()


async def under_aiohttp():
    timeout = aiohttp.helpers.TimeoutHandle(asyncio.get_running_loop(), 100)
    timeout.start()
    with timeout.timer():
        await get()


async def waits_for(wait):
    await asyncio.wait_for(wait(), 100)


async def waits_a_while():
    await asyncio.wait([asyncio.create_task(get())], timeout=100)


async def cancelled_later(callback):
    asyncio.get_running_loop().call_later(100, callback(asyncio.current_task()))
    await get()


class Jobs:
    def __init__(self, task):
        self.tasks = {task}

    def expire(self):
        self.stop()

    def stop(self):
        [task.cancel() for task in self.tasks]


async def races():
    racers = [asyncio.create_task(get()), asyncio.create_task(asyncio.sleep(100))]
    await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)


async def watchdog(task):
    await asyncio.sleep(100)
    task.cancel()


async def watched(watch):
    SHARED.append(asyncio.create_task(watch(asyncio.current_task())))
    await get()


class Watchdog:
    def __init__(self, task):
        self.task = task

    async def run(self):
        await asyncio.sleep(100)
        self.bite()

    def bite(self):
        self.task.cancel()


async def completes(pause):
    for next_done in asyncio.as_completed([get(), get()], timeout=100):
        if pause:
            next_done.close()
            await asyncio.sleep(100)
        await next_done


def through_a_closure(task):
    def stop(tasks):
        for each in tasks:
            each.cancel()

    tasks = {task}
    return lambda: stop(tasks)


def through_a_part(task):
    owner = types.SimpleNamespace(jobs=Jobs(task))
    return lambda: owner.jobs.expire()


async def serves(idle):
    async with await asyncio.start_server(print, sock=socket.create_server(("127.0.0.1", 0))):
        await idle()


async def serves_aiohttp():
    runner = aiohttp.web.AppRunner(aiohttp.web.Application())
    await runner.setup()
    try:
        await aiohttp.web.SockSite(runner, socket.create_server(("127.0.0.1", 0))).start()
        await event()
    finally:
        await runner.cleanup()


def long_timeout():
    return asyncio.timeout(100)


CAN_WAKE = {
    "shared": lambda: [shares(lambda queue: queue)],
    "a method is shared": lambda: [shares(lambda queue: queue.put_nowait)],
    "weakly shared": lambda: [shares(weakref.ref)],
    "a proxy is shared": lambda: [shares(weakref.proxy)],
    "an attribute of the task": lambda: [on_its_task()],
    "a context variable": lambda: [in_its_context()],
    "a weak reference's callback": lambda: [by_a_weak_callback()],
    "a timer": lambda: [by_a_timer()],
    "sleeping": lambda: [asyncio.sleep(100)],
    "a sleeping feeder": lambda: fed_by(lambda: asyncio.sleep(100)),
    "a feeder with a timeout": lambda: fed_by(lambda: under(long_timeout, get)),
    **{f"timeout: {wait.__name__}": lambda w=wait: [under(long_timeout, w)] for wait in (get, gathers, group)},
    **{f"anyio: {wait.__name__}": lambda w=wait: [under_anyio(w)] for wait in (get, group, anyio_group)},
    **{f"wait_for: {wait.__name__}": lambda w=wait: [waits_for(w)] for wait in (get, gathers, group, anyio_group)},
    "wait": lambda: [waits_a_while()],
    "aiohttp's timeout": lambda: [under_aiohttp()],
    "call_later: cancel": lambda: [cancelled_later(lambda task: task.cancel)],
    "call_later: a closure": lambda: [cancelled_later(lambda task: lambda: task.cancel())],
    "call_later: a method": lambda: [cancelled_later(lambda task: Jobs(task).expire)],
    "call_later: a helper in a closure": lambda: [cancelled_later(through_a_closure)],
    "call_later: a helper of a part": lambda: [cancelled_later(through_a_part)],
    "a race's loser": lambda: [races()],
    "a sleeping watchdog": lambda: [watched(watchdog)],
    "a watchdog object": lambda: [watched(lambda task: Watchdog(task).run())],
    "as_completed": lambda: [completes(pause=False)],
    "as_completed, between two results": lambda: [completes(pause=True)],
    "a server and a future": lambda: [serves(future)],
    "a server and an event": lambda: [serves(event)],
    "aiohttp's server": lambda: [serves_aiohttp()],
}


@pytest.mark.parametrize("case", CAN_WAKE)
def test_can_wake(run, case):
    assert run(stuck_among(*CAN_WAKE[case]())) == []


@proves
def test_other_kinds_change_no_proof(run):
    with leakguard.find_leaks(kinds=["exception", "blocking"], grace=0):
        assert run(stuck_among(*CAN_WAKE["call_later: a method"]())) == []
        assert run(stuck_among(gathers())) == ["event", "gathers", "get"]


@proves
def test_a_thread_saves_a_task_for_as_long_as_it_holds_the_queue(run):
    async def main():
        queue, leave = asyncio.Queue(), threading.Event()
        thread = threading.Thread(target=lambda held: leave.wait(), args=[queue])
        thread.start()
        task = asyncio.create_task(get(queue))
        del queue
        await settle()
        before = stuck([task])
        leave.set()
        thread.join()
        assert (before, stuck([task])) == ([], [task])

    run(main())


@proves
def test_a_timer_thread_is_a_timeout(run):
    async def main():
        task = asyncio.create_task(get())
        timer = threading.Timer(100, asyncio.get_running_loop().call_soon_threadsafe, [task.cancel])
        timer.start()
        await settle()
        before = stuck([task])
        timer.cancel()
        timer.join()
        assert (before, stuck([task])) == ([], [task])

    run(main())


@proves
def test_a_timeout_of_whoever_keeps_the_handle_saves_nothing(run):
    async def main():
        handles = {asyncio.create_task(get())}
        async with asyncio.timeout(100):
            await settle()
            assert stuck(handles) == [*handles]

    run(main())


@proves
def test_a_server_does_not_save_its_handlers(run):
    async def handle(reader, writer):
        handlers.append(asyncio.current_task())
        started.set()
        with contextlib.closing(writer):
            await event()

    async def main():
        async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
            with socket.create_connection(server.sockets[0].getsockname()):
                await started.wait()
                found = stuck(handlers)
                with contextlib.suppress(asyncio.CancelledError):
                    asyncio.get_running_loop().set_exception_handler(lambda *_: None)  # 3.12 logs the cancellation
                    handlers[0].cancel()
                    await handlers[0]
        assert found == handlers

    handlers, started = [], asyncio.Event()
    run(main())


def test_asyncio_may_rename_what_ends_a_sleep(project):
    program = """
        import asyncio

        async def main():
            task = asyncio.create_task(asyncio.Queue().get())
            asyncio.get_running_loop().call_later(100, print)
            await asyncio.sleep(0)
            del asyncio.futures._set_result_unless_cancelled
            import leakguard
            from leakguard._waits.stuck import stuck
            stuck([task])
            assert "an item from a queue" in leakguard.explain()

        asyncio.run(main())
    """
    assert project.python(project.write("program.py", program)).status == 0


def test_the_main_task_is_told_from_others(run):
    async def main():
        task = asyncio.create_task(get())
        assert (is_main(asyncio.current_task()), is_main(task)) == (True, False)

    run(main())


def test_none_of_the_users_code_runs(run):
    class Touchy:
        def __getattribute__(self, name):
            touched.append(name)

        __eq__ = __hash__ = __len__ = __bool__ = lambda *_: touched.append("operator")

    async def holds(thing):
        asyncio.get_running_loop().call_later(100, print, thing)
        await get()

    touched = []
    run(stuck_among(holds(Touchy())))
    assert touched == []


# Random programs. Each task waits for one gate, and opens the gates that it holds once it is past that.


async def make_gate(sort):
    """A way to wait, and a way to let everyone through."""
    if sort == "event":
        gate = asyncio.Event()
        return gate.wait, gate.set
    if sort == "queue":
        gate = asyncio.Queue()
        return gate.get, lambda: [gate.put_nowait(n) for n in range(20)]
    if sort == "future":
        gate = asyncio.Future()
        return lambda: asyncio.shield(gate), lambda: gate.done() or gate.set_result(None)
    gate = asyncio.Lock()
    await gate.acquire()
    held = [gate]

    async def through():
        async with gate:
            pass

    return through, lambda: held and held.pop().release()


class Program:
    """`release` sets off everything outside the tasks, and so shows which of them could really be woken."""

    def __init__(self, seed):
        self.random, self.tasks, self.triggers = random.Random(seed), [], []
        self.threads, self.go = [], threading.Event()

    @staticmethod
    async def step(wait, opens, timed):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(100 if timed else None):
                await wait()
        for open_gate in opens:
            open_gate()

    async def start(self):
        pick, loop = self.random, asyncio.get_running_loop()
        gates = [await make_gate(pick.choice(["event", "queue", "future", "lock"])) for _ in range(pick.randint(2, 9))]
        for _ in range(pick.randint(2, 12)):
            opens = [gate[1] for gate in pick.sample(gates, pick.randint(0, 2))]
            self.tasks.append(asyncio.create_task(self.step(pick.choice(gates)[0], opens, pick.random() < 0.07)))
        for _, open_gate in pick.sample(gates, pick.randint(0, 2)):
            holder = pick.choice(["variable", "timer", "thread", "weak"])
            if holder == "variable":
                self.triggers.append(open_gate)
            elif holder == "timer":
                loop.call_later(100, open_gate)
            elif holder == "thread":
                self.threads.append(threading.Thread(target=self.from_a_thread, args=[loop, open_gate]))
                self.threads[-1].start()
            else:
                weak = weakref.WeakMethod if hasattr(open_gate, "__self__") else weakref.ref
                self.triggers.append(lambda opener=weak(open_gate): opener() and opener()())  # noqa: B008

    def from_a_thread(self, loop, open_gate):
        self.go.wait()
        loop.call_soon_threadsafe(open_gate)

    async def release(self):
        for trigger in self.triggers:
            trigger()
        loop = asyncio.get_running_loop()
        loop.time = lambda now=loop.time: now() + 1000
        self.go.set()
        for thread in self.threads:
            thread.join()
        for _ in range(8):
            await settle()


@proves
def test_random_programs():
    async def trial(seed):
        program = Program(seed)
        await program.start()
        await settle()
        proved = set(stuck(program.tasks))
        await program.release()
        never_woken = {task for task in program.tasks if not task.done()}
        assert proved <= never_woken, seed
        return len(proved), len(never_woken), len(program.tasks)

    proved, never_woken, tasks = map(sum, zip(*(asyncio.run(trial(seed)) for seed in range(300)), strict=True))
    assert 0.2 * tasks < never_woken < 0.8 * tasks
    assert proved > 0.8 * never_woken


def test_a_busy_loop_on_another_thread_is_never_called_stuck():
    """Queues change hands and timeouts fire while the proof runs."""

    async def relay(queue):
        loop = asyncio.get_running_loop()
        while not stop.is_set():
            loop.call_soon(queue.put_nowait, None)
            await queue.get()
            queue = asyncio.Queue()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(group(), 0.001)

    async def main():
        loops.append(asyncio.get_running_loop())
        running.set()
        await asyncio.gather(*(relay(asyncio.Queue()) for _ in range(10)))

    stop, running, loops = threading.Event(), threading.Event(), []
    thread, interval = threading.Thread(target=asyncio.run, args=[main()]), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        running.wait()
        assert [task for _ in range(50) for task in stuck(asyncio.all_tasks(loops[0]))] == []
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()
