"""The drain, the stop's timeout, children, jobs that may fail, and wait()."""

import asyncio
import contextlib
import inspect

import pytest

import leakguard
from leakguard.service import Service, State, StopTimeout
from leakguard.testing import check_service

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("task_factory")]


async def forever():
    await asyncio.Event().wait()


async def fail(error):
    await asyncio.sleep(0)
    raise error


async def stubborn(released):
    while not released.is_set():
        with contextlib.suppress(asyncio.CancelledError):
            await released.wait()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (offset,) = [index for index, line in enumerate(lines) if text in line]
    return f"{__file__}:{first + offset} in {function.__qualname__}"


def logged(caplog):
    return [record.exc_info[1] for record in caplog.records]


class Part(Service):
    """Logs its hooks and its worker's end. A keyword named after a hook is awaited in that hook."""

    def __init__(self, name="part", log=None, children=(), **hooks):
        self.name, self.log, self.parts, self.hooks = name, [] if log is None else log, children, hooks

    async def hook(self, hook):
        self.log.append(f"{self.name} {hook}")
        if hook in self.hooks:
            await self.hooks[hook]()

    async def on_start(self):
        self.worker = self.spawn(forever(), name=self.name)
        self.worker.add_done_callback(lambda _: self.log.append(f"{self.name} worker"))
        for child in self.parts:
            assert await self.start_child(child) is child
        await self.hook("start")

    async def on_drain(self):
        await self.hook("drain")

    async def on_stop(self):
        await self.hook("stop")


class Mailer(Service):
    async def on_start(self):
        self.outbox, self.sent = asyncio.Queue(), []
        self.spawn(self.deliver())

    async def on_drain(self):
        await self.outbox.join()

    async def deliver(self):
        while True:
            await self.send(await self.outbox.get())

    async def send(self, mail):
        await asyncio.sleep(0)
        self.sent.append(mail)
        self.outbox.task_done()


class Dispatcher(Mailer):
    async def deliver(self):
        while True:
            self.spawn(self.send(await self.outbox.get()), critical=False)
            await asyncio.sleep(0)


# The drain


@pytest.mark.parametrize("kind", [Mailer, Dispatcher])
async def test_every_queued_mail_is_sent(kind):
    async with kind() as mailer:
        for mail in range(5):
            mailer.outbox.put_nowait(mail)
    assert (mailer.state, mailer.sent) == (State.STOPPED, [0, 1, 2, 3, 4])


async def test_outsider_cannot_add_work_during_the_drain(until):
    released = asyncio.Event()
    async with Part(drain=released.wait) as service:
        stop = asyncio.create_task(service.stop())
        await until(lambda: "part drain" in service.log)
        with pytest.raises(RuntimeError, match="Part is stopping"):
            service.spawn(forever())
        with pytest.raises(RuntimeError, match="Part is stopping: it can start a child only"):
            await service.start_child(Part())
        released.set()
        assert await stop is True


async def test_drain_that_raises_does_not_cut_the_stop_short(caplog):
    first, second = OSError("drain"), OSError("stop")
    service = Part(drain=lambda: fail(first), stop=lambda: fail(second))
    await service.start()
    with pytest.raises(OSError, match="drain"):
        await service.stop()
    assert (service.state, service.log[-2:], logged(caplog)) == (State.STOPPED, ["part worker", "part stop"], [second])


async def test_drain_is_skipped_after_a_failure():
    async with Part() as service:
        service.spawn(fail(OSError("lost")))
        with pytest.raises(OSError, match="lost"):
            await service.wait()
    assert service.log == ["part start", "part worker", "part stop"]


async def test_failure_cancels_the_drain():
    async def drain():
        service.spawn(fail(OSError()))
        await forever()

    async with Part(drain=drain) as service:
        pass
    assert (service.state, service.log[-1]) == (State.FAILED, "part stop")


async def test_cancelled_block_still_drains():
    async def hold():
        async with mailer:
            mailer.outbox.put_nowait("mail")
            asyncio.current_task().cancel()
            await forever()

    mailer = Mailer()
    await asyncio.wait([asyncio.create_task(hold())])
    assert mailer.sent == ["mail"]


# The timeout


async def test_timeout_names_the_worker_that_swallows_its_cancellation(settle):
    released = asyncio.Event()
    async with Service() as service:
        service.spawn(forever(), name="obedient")
        service.spawn(stubborn(released), name="stubborn")
        await settle()
        stop = asyncio.create_task(service.stop())
        await settle()
        try:
            with pytest.raises(TimeoutError) as raised:
                await service.stop(timeout=0.01)
            await settle()
            assert (service.state, stop.done()) == (State.STOPPING, False)
        finally:
            released.set()
        assert raised.type is StopTimeout
        assert str(raised.value).splitlines() == [
            "Service did not stop within 0.01 s. Still running:",
            "  worker 'stubborn'",
            f"    {line_of(stubborn, 'await')}",
        ]
        assert (await stop, service.state) == (True, State.STOPPED)


@pytest.mark.parametrize("hook", ["start", "drain", "stop"])
@pytest.mark.parametrize("nested", [False, True], ids=["own", "child's"])
async def test_timeout_names_the_hook(hook, nested, clock):
    released = asyncio.Event()
    part = Part(**{hook: lambda: stubborn(released)})
    service = Part("parent", children=[part]) if nested else part
    start = asyncio.create_task(service.start())
    await clock.advance(0)
    stop = asyncio.create_task(service.stop(timeout=5))
    await clock.advance(4.5)
    assert not stop.done()
    await clock.advance(0.5)
    released.set()
    text = str(stop.exception())
    assert ("\n  child Part\n" in text, f"\n{'  ' * (1 + nested)}hook on_{hook}\n" in text) == (nested, True)
    assert line_of(stubborn, "await") in text
    await asyncio.gather(start, service.wait())
    assert part.log[-1] == "part stop"


async def test_workers_are_cancelled_at_the_timeout_even_if_the_drain_goes_on(until):
    released = asyncio.Event()
    async with Part(drain=lambda: stubborn(released)) as service:
        with pytest.raises(StopTimeout):
            await service.stop(timeout=0.01)
        await until(service.worker.done)
        assert (service.state, "part stop" in service.log) == (State.STOPPING, False)
        released.set()


@pytest.mark.parametrize("caller", ["waits", "is cancelled", "is a worker"])
async def test_timeout_ends_every_drain_in_the_family(caller, clock):
    async with Part(children=[Part(drain=forever), Part(drain=forever)]) as service:
        call = service.stop(timeout=5)
        stop = service.spawn(call) if caller == "is a worker" else asyncio.create_task(call)
        await clock.advance(1)
        if caller == "is cancelled":
            stop.cancel()
        await clock.advance(3)
        assert service.state is State.STOPPING
        await clock.advance(1)
        await asyncio.gather(stop, service.wait(), return_exceptions=True)
    assert [part.log[1:] for part in service.parts] == [
        ["part worker", "part stop"],
        ["part drain", "part worker", "part stop"],
    ]


async def test_hooks_own_timeout_error_is_no_stop_timeout():
    service = Part(stop=lambda: fail(TimeoutError()))
    await service.start()
    with pytest.raises(TimeoutError) as raised:
        await service.stop(timeout=30)
    assert raised.type is TimeoutError


async def test_stop_leaves_no_timer():
    async with leakguard.no_leaks(kinds=["task", "timer"], grace=0), Part() as service:
        service.supervise(lambda: fail(OSError()), backoff=1000)
        await asyncio.sleep(0.001)
        await service.spawn(service.stop(timeout=1000))
    assert service.state is State.STOPPED


# Children


async def test_children_stop_last_and_in_reverse():
    log = []
    async with Part("parent", log, [Part("a", log), Part("b", log)]):
        assert log == ["a start", "b start", "parent start"]
    assert log[3:] == [f"{name} {step}" for name in ("parent", "b", "a") for step in ("drain", "worker", "stop")]


async def test_failed_start_stops_the_children_started_so_far():
    log = []
    parent = Part("parent", log, [Part("a", log), Part("b", log, start=lambda: fail(OSError("refused")))])
    with pytest.raises(OSError, match="refused"):
        await parent.start()
    assert log[2:] == ["b worker", "parent worker", "a drain", "a worker", "a stop"]
    assert (parent.state, parent.error) == (State.STOPPED, None)


async def test_failed_grandchild_fails_the_whole_family():
    error = OSError("lost")
    sibling, leaf = Part(), Part()
    async with Part(children=[sibling, Part(children=[leaf])]) as parent:
        leaf.spawn(fail(error))
        with pytest.raises(OSError, match="lost"):
            await parent.wait()
        assert (parent.state, parent.error, leaf.state, sibling.state) == (
            State.FAILED,
            error,
            State.FAILED,
            State.STOPPED,
        )
        assert (await parent.start(), parent.error, leaf.state) == (True, None, State.RUNNING)


async def test_parent_learns_of_a_failure_before_the_child_has_stopped(until):
    released = asyncio.Event()
    async with Part(children=[child := Part(stop=released.wait)]) as parent:
        child.spawn(fail(OSError()))
        await until(lambda: child.error)
        assert (parent.state, parent.error) == (State.STOPPING, child.error)
        released.set()


async def test_child_that_fails_cancels_its_parents_on_start():
    async def start():
        child.spawn(fail(OSError("lost")))
        await forever()

    parent = Part(children=[child := Part(), Part(start=start)])
    with pytest.raises(OSError, match="lost"):
        await parent.start()
    assert (parent.state, asyncio.current_task().cancelling()) == (State.FAILED, 0)


async def test_parent_may_do_without_a_child_that_does_not_start():
    async def crash():
        child.spawn(fail(OSError("refused")))
        await forever()

    async with Part() as parent:
        with pytest.raises(OSError, match="refused"):
            await parent.start_child(child := Part(start=crash))
    assert (parent.state, child.state) == (State.STOPPED, State.FAILED)


async def test_child_can_be_stopped_and_restarted_by_hand_and_is_free_after_its_parent():
    async with Part(children=[child := Part()]) as parent:
        await child.stop()
        await child.start()
        assert parent.state is State.RUNNING
    assert child.state is State.STOPPED
    parent.parts = []
    async with parent, child:
        child.spawn(fail(OSError()))
        await asyncio.gather(child.wait(), return_exceptions=True)
        assert parent.state is State.RUNNING


async def test_errors_of_childrens_stops_stop_nothing_and_none_is_lost(caplog):
    errors = [OSError("a"), OSError("b")]
    parent = Part(children=[Part(stop=lambda error=error: fail(error)) for error in errors])
    await parent.start()
    with pytest.raises(OSError, match="b"):
        await parent.stop()
    assert ({part.state for part in parent.parts}, logged(caplog)) == ({State.STOPPED}, errors[:1])


@pytest.mark.parametrize("hook", ["start", "drain", "stop"])
@pytest.mark.parametrize("first", ["child", "parent"])
async def test_child_can_stop_its_parent(hook, first):
    parent = Part(children=[child := Part(**{hook: lambda: asyncio.gather(parent.stop())})])
    await parent.start()
    await (child if first == "child" else parent).stop()
    await parent.wait()
    assert parent.state is child.state is State.STOPPED


@pytest.mark.parametrize("turns", range(12))
async def test_child_that_starts_while_its_parent_stops_is_not_left_running(turns):
    class Late(Part):
        async def start(self):
            for _ in range(turns):
                await asyncio.sleep(0)
            return await super().start()

    async with Service() as parent:
        start = asyncio.create_task(parent.start_child(child := Late()))
        await asyncio.sleep(0)
    (outcome,) = await asyncio.gather(start, return_exceptions=True)
    assert outcome is child or "stopped while its child Late was starting" in str(outcome)
    assert (child.state, child.log[-1]) == (State.STOPPED, "part stop")


# Jobs that may fail


async def test_job_that_may_fail_is_logged_and_stops_nothing(caplog, settle):
    error = OSError()
    async with Part() as service:
        service.spawn(fail(error), name="thumbnail", critical=False)
        await settle()
        assert (service.state, service.error, logged(caplog)) == (State.RUNNING, None, [error])
    assert "worker 'thumbnail' raised" in caplog.text


# wait()


async def test_wait_returns_once_it_has_stopped_and_is_safe_to_cancel(settle):
    service = Part()
    await service.wait()
    async with service:
        cancelled, waiting = asyncio.create_task(service.wait()), asyncio.create_task(service.wait())
        await settle()
        cancelled.cancel()
        await settle()
        assert (service.state, waiting.done()) == (State.RUNNING, False)
    assert await waiting is None


async def test_wait_raises_the_error_of_the_run_that_it_waited_for():
    async def restart():
        with contextlib.suppress(OSError):
            await service.wait()
        await service.start()

    async with Part() as service:
        service.spawn(fail(error := OSError()))
        assert await asyncio.gather(restart(), service.wait(), return_exceptions=True) == [None, error]


async def test_wait_from_inside_is_refused():
    service = Part(start=lambda: service.wait())
    with pytest.raises(RuntimeError, match=r"own worker, hook or child cannot wait\(\)"):
        await service.start()


# All of it


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda service: service.stop("5"), TypeError, "timeout must be a number of seconds, not '5'"),
        (lambda service: service.stop(float("nan")), ValueError, "timeout must be 0 seconds or more"),
        (lambda service: service.supervise(forever()), TypeError, r"takes a function, as in supervise\(self.work\)"),
        (lambda service: service.supervise(list), TypeError, "factory must return a coroutine"),
        (lambda service: service.supervise(forever, restarts=1.5), TypeError, "restarts must be a whole number"),
        (lambda service: service.supervise(forever, restarts=-1), ValueError, "restarts must be 0 or more"),
        (lambda service: service.supervise(forever, backoff=-1), ValueError, "backoff must be 0 seconds or more"),
        (lambda service: service.supervise(forever, max_backoff=None), TypeError, "max_backoff must be a number"),
        (lambda service: Part().supervise(forever), RuntimeError, "Part is stopped"),
        (lambda service: service.start_child(Part), TypeError, "takes an instance of Service"),
        (lambda service: service.start_child(service), ValueError, "cannot be its own child"),
        (lambda service: service.parts[0].start_child(service), ValueError, "cannot be its own child or descendant"),
    ],
)
async def test_bad_call_is_named_and_changes_nothing(call, error, message):
    async with Part(children=[Part()]) as service:
        with pytest.raises(error, match=message):
            await call(service)
        assert service.state is State.RUNNING


async def test_service_that_uses_everything_passes_check_service():
    class Shop(Service):
        async def on_start(self):
            self.mailer = await self.start_child(Dispatcher())
            self.orders, self.connected = asyncio.Queue(), False
            self.supervise(self.consume, backoff=0.001)
            self.spawn(fail(OSError()), critical=False)

        async def on_drain(self):
            await self.orders.join()

        async def consume(self):
            if not self.connected:
                self.connected = True
                raise ConnectionError
            while True:
                self.mailer.outbox.put_nowait(await self.orders.get())
                self.orders.task_done()

        async def stop(self):
            changed = await super().stop(timeout=30)
            assert not changed or self.mailer.outbox.empty()
            return changed

    async def order(shop):
        shop.orders.put_nowait("book")
        await shop.orders.join()
        await shop.mailer.outbox.join()
        assert shop.mailer.sent[-1] == "book"

    await check_service(Shop, exercise=order)
