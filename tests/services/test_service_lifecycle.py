"""Service on one loop: each row of the documented table, and the corners between the rows."""

import asyncio
import contextvars
import dataclasses
import gc
import inspect
import weakref

import anyio
import pytest

from leakguard import service as service_module
from leakguard.service import Service, State

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("task_factory")]


class Gate:
    """A hook that a test can hold open."""

    def __init__(self, error=None):
        self.entered = asyncio.Event()
        self.opened = asyncio.Event()
        self.error = error

    async def __call__(self):
        self.entered.set()
        await self.opened.wait()
        if self.error:
            raise self.error


class Probe(Service):
    def __init__(self, starting=None, stopping=None):
        self.starting = starting
        self.stopping = stopping
        self.log = []
        self.workers = []

    async def on_start(self):
        self.log.append("on_start")
        self.workers.append(self.spawn(self.work(), name="probe"))
        if self.starting:
            await self.starting()

    async def on_stop(self):
        self.log.append("on_stop")
        if self.stopping:
            await self.stopping()

    async def work(self):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            self.log.append("worker ended")


ONE_RUN = ["on_start", "worker ended", "on_stop"]


async def fail(error):
    raise error


async def on_cancel(cleanup):
    try:
        await asyncio.Event().wait()
    finally:
        await cleanup()


def logged(caplog):
    return [record.exc_info[1] for record in caplog.records]


async def test_public_names():
    assert service_module.__all__ == ["Service", "State", "StopTimeout", "run"]
    public = " ".join(name for name in dir(Service) if not name.startswith("_"))
    assert public == "degraded error on_drain on_start on_stop spawn start start_child state stop supervise wait"


async def test_states_of_one_run():
    seen = []

    async def note():
        seen.append(service.state)

    service = Probe(note, note)
    await note()
    assert await service.start() is True
    await note()
    assert await service.stop() is True
    await note()
    assert seen == [State.STOPPED, State.STARTING, State.RUNNING, State.STOPPING, State.STOPPED]
    assert service.log == ONE_RUN


async def test_owns_exactly_its_workers_and_leaves_no_task():
    before = asyncio.all_tasks()
    async with Probe() as service:
        [worker] = asyncio.all_tasks() - before
        assert worker is service.workers[0]
        assert type(worker) is asyncio.Task
        assert worker.get_coro().cr_code is Probe.work.__code__
        assert worker.get_name() == "probe"
    assert asyncio.all_tasks() == before


async def test_needless_calls_do_nothing():
    service = Probe()
    calls = service.stop, service.start, service.start, service.stop, service.stop
    assert [await call() for call in calls] == [False, True, False, True, False]
    assert service.log == ONE_RUN


@pytest.mark.parametrize("verb", ["start", "stop"])
async def test_one_caller_wins_and_the_others_wait(verb, settle):
    gate = Gate()
    service = Probe(starting=gate) if verb == "start" else Probe(stopping=gate)
    if verb == "stop":
        await service.start()
    calls = [asyncio.create_task(getattr(service, verb)()) for _ in range(3)]
    await settle()
    assert not any(call.done() for call in calls)
    gate.opened.set()
    assert await asyncio.gather(*calls) == [True, False, False]
    await service.stop()
    assert service.log == ONE_RUN


async def test_start_while_stopping_runs_afterwards(settle):
    service = Probe(stopping=Gate())
    await service.start()
    calls = asyncio.gather(service.stop(), service.start())
    await settle()
    assert (service.state, service.log) == (State.STOPPING, ONE_RUN)
    service.stopping.opened.set()
    assert await calls == [True, True]
    assert service.state is State.RUNNING
    await service.stop()


async def test_stop_while_starting_runs_afterwards(settle):
    service = Probe(starting=Gate())
    calls = asyncio.gather(service.start(), service.stop(), service.stop())
    await settle()
    assert (service.state, service.log) == (State.STARTING, ["on_start"])
    service.starting.opened.set()
    assert await calls == [True, True, False]
    assert (service.state, service.log) == (State.STOPPED, ONE_RUN)


async def test_failed_start_stops_its_workers_and_skips_on_stop():
    service = Probe(starting=lambda: fail(OSError("port in use")))
    with pytest.raises(OSError, match="port in use"):
        await service.start()
    assert (service.state, service.error, service.log) == (State.STOPPED, None, ["on_start", "worker ended"])


async def test_cancelled_start_stops_its_workers_however_often_it_is_cancelled():
    service = Probe(starting=Gate())
    start = asyncio.create_task(service.start())
    await service.starting.entered.wait()
    while start.cancel():
        await asyncio.sleep(0)
    assert start.cancelled()
    assert (service.state, service.log) == (State.STOPPED, ["on_start", "worker ended"])


async def test_start_that_is_closed_unfinished_is_rolled_back(until):
    service = Probe(starting=Gate())
    start = service.start()
    contextvars.copy_context().run(start.send, None)
    start.close()
    await until(lambda: service.state is State.STOPPED)
    assert service.log == ["on_start", "worker ended"]


async def test_caller_that_waited_for_a_cancelled_start_makes_its_own(settle):
    service = Probe(starting=Gate())
    first, second = asyncio.create_task(service.start()), asyncio.create_task(service.start())
    await settle()
    first.cancel()
    service.starting.opened.set()
    assert await second is True
    assert first.cancelled()
    assert [worker.done() for worker in service.workers] == [True, False]
    await service.stop()


async def test_stop_that_waited_for_a_failed_start_changed_nothing(settle):
    service = Probe(starting=Gate(OSError()))
    calls = asyncio.gather(service.start(), service.stop(), return_exceptions=True)
    await settle()
    service.starting.opened.set()
    assert await calls == [service.starting.error, False]


async def test_error_of_on_stop_goes_to_the_winner_alone(caplog):
    error = OSError()
    service = Probe(stopping=lambda: fail(error))
    await service.start()
    assert await asyncio.gather(service.stop(), service.stop(), return_exceptions=True) == [error, False]
    assert (service.state, service.error, logged(caplog)) == (State.STOPPED, None, [])


async def test_on_stop_that_raises_cancellation_still_stops():
    service = Probe(stopping=lambda: service.workers[0])
    await service.start()
    with pytest.raises(asyncio.CancelledError):
        await service.stop()
    assert service.state is State.STOPPED


@pytest.mark.parametrize("error", [None, OSError()], ids=["returns", "raises"])
async def test_stop_completes_when_its_caller_is_cancelled(error, caplog):
    service = Probe(stopping=Gate(error))
    await service.start()
    stop = asyncio.create_task(service.stop())
    await service.stopping.entered.wait()
    stop.cancel()
    await asyncio.wait([stop])
    assert (stop.cancelled(), service.state) == (True, State.STOPPING)
    service.stopping.opened.set()
    assert await service.stop() is False
    assert (service.state, logged(caplog)) == (State.STOPPED, [error] if error else [])


async def test_stop_cancelled_while_it_waits_for_a_start_still_happens(settle, until):
    service = Probe(starting=Gate())
    start, stop = asyncio.create_task(service.start()), asyncio.create_task(service.stop())
    await settle()
    stop.cancel()
    service.starting.opened.set()
    assert await start is True
    await until(lambda: service.state is State.STOPPED)
    assert service.log == ONE_RUN


async def test_cancelled_anyio_scope_does_not_cut_the_block_short():
    with anyio.CancelScope() as scope:
        async with Probe() as service:
            scope.cancel()
            await anyio.sleep_forever()
    assert (service.state, service.log) == (State.STOPPED, ONE_RUN)


async def test_block_that_raises_stops_the_service():
    with pytest.raises(KeyError):
        async with Probe() as service:
            raise KeyError
    assert service.log == ONE_RUN


async def test_worker_that_stops_the_service_is_cancelled_at_its_next_wait(until):
    async def worker():
        service.log.append(await service.stop())
        await asyncio.Event().wait()

    async with Probe() as service:
        task = service.spawn(worker())
        await until(lambda: service.state is State.STOPPED)
        assert task.cancelled()
        assert service.log == ["on_start", True, "worker ended", "on_stop"]


async def test_worker_that_does_nothing_but_stop_is_still_cancelled(until):
    async def worker():
        while True:
            await service.stop()

    async with Probe() as service:
        service.spawn(worker())
        await until(lambda: service.state is State.STOPPED)
        assert service.log == ONE_RUN


@pytest.mark.parametrize("wrap", [lambda call: call, asyncio.shield, asyncio.gather], ids=["bare", "shield", "gather"])
@pytest.mark.parametrize("place", ["on_start", "worker", "cleanup", "on_stop"])
async def test_stop_from_inside_does_not_deadlock(place, wrap, until):
    async def stop():
        await wrap(service.stop())

    service = Probe(starting=stop if place == "on_start" else None, stopping=stop if place == "on_stop" else None)
    assert await service.start() is True
    if place == "worker":
        service.spawn(stop())
    elif place == "cleanup":
        service.spawn(on_cancel(stop))
    if place in ("cleanup", "on_stop"):
        assert await service.stop() is True
    await until(lambda: service.state is State.STOPPED)
    assert service.log == ONE_RUN


async def test_stop_from_a_worker_that_on_start_waits_for(until):
    service = Probe(starting=lambda: service.spawn(service.stop()))
    assert await service.start() is True
    await until(lambda: service.state is State.STOPPED)
    assert service.log == ONE_RUN


async def test_separate_task_made_by_a_worker_waits_for_the_stop():
    async def stop():
        return await service.stop(), service.state

    async def worker():
        await asyncio.sleep(0)
        return asyncio.create_task(stop())

    async with Probe() as service:
        separate = await service.spawn(worker())
        assert await separate == (True, State.STOPPED)


async def test_owned_service_can_stop_its_owner_from_its_cleanup():
    child = Probe(stopping=lambda: parent.stop())
    parent = Probe(starting=child.start, stopping=child.stop)
    await parent.start()
    child.spawn(on_cancel(parent.stop))
    assert await parent.stop() is True
    assert parent.log == child.log == ONE_RUN


async def test_start_from_on_start_is_needless():
    async def again():
        service.log.append(await service.start())

    service = Probe(starting=again)
    async with service:
        assert service.log == ["on_start", False]


async def test_start_from_on_stop_is_refused():
    service = Probe(stopping=lambda: service.start())
    await service.start()
    with pytest.raises(RuntimeError, match=r"Probe cannot be restarted by its own .* separate task"):
        await service.stop()
    assert service.state is State.STOPPED


async def test_crash_stops_the_service_and_a_start_recovers_it(caplog, until):
    error = ValueError()
    async with Probe() as service:
        service.spawn(fail(error), name="doomed")
        await until(lambda: service.state is State.FAILED)
        assert (service.error, service.log, logged(caplog)) == (error, ONE_RUN, [error])
        assert "Probe is stopping because its worker 'doomed' raised" in caplog.text
        assert (await service.stop(), service.state) == (False, State.FAILED)
        assert (await service.start(), service.state, service.error) == (True, State.RUNNING, None)


async def test_two_crashes_are_both_logged_and_stop_it_once(caplog, until):
    errors = [ValueError(), KeyError()]
    async with Probe() as service:
        for error in errors:
            service.spawn(fail(error))
        await until(lambda: service.state is State.FAILED)
    assert (service.error, service.log, logged(caplog)) == (errors[0], ONE_RUN, errors)


async def test_crash_cancels_the_on_start_that_waits_for_the_worker(caplog):
    async def wait_until_ready():
        service.spawn(fail(error))
        await asyncio.Event().wait()

    error = ValueError()
    service = Probe(starting=wait_until_ready)
    async with asyncio.timeout(30):
        with pytest.raises(ValueError, match=r"^$") as raised:
            await service.start()
    assert (raised.value, error.__context__, asyncio.current_task().cancelling()) == (error, None, 0)
    assert (service.state, service.error, logged(caplog)) == (State.FAILED, error, [error])
    assert (await service.stop(), service.log) == (False, ["on_start", "worker ended"])


@pytest.mark.parametrize("reaction", ["ready first", "swallows", "raises"])
async def test_start_raises_the_crash_whatever_on_start_makes_of_it(reaction, caplog):
    async def worker(ready):
        await asyncio.sleep(0)
        if reaction == "ready first":
            ready.set()
        raise error

    async def starting():
        service.spawn(worker(ready := asyncio.Event()))
        try:
            await ready.wait()
        except asyncio.CancelledError:
            if reaction == "raises":
                raise second from None

    error, second = ValueError("crash"), OSError()
    service = Probe(starting=starting)
    with pytest.raises(ValueError, match="crash"):
        await service.start()
    assert (service.state, asyncio.current_task().cancelling()) == (State.FAILED, 0)
    assert (service.log, logged(caplog)) == (
        (ONE_RUN[:2], [error, second]) if reaction == "raises" else (ONE_RUN, [error])
    )


async def test_crash_during_start_does_not_swallow_the_callers_own_cancellation():
    service = Probe(starting=Gate())
    start = asyncio.create_task(service.start())
    await service.starting.entered.wait()
    service.spawn(fail(ValueError())).add_done_callback(lambda _: start.cancel())
    await asyncio.wait([start])
    assert (start.cancelled(), service.state) == (True, State.FAILED)


async def test_crash_during_stop_fails_it():
    error = ValueError()
    async with Probe() as service:
        service.spawn(on_cancel(lambda: fail(error)))
    assert (service.state, service.error, service.log) == (State.FAILED, error, ONE_RUN)


async def test_crash_is_kept_when_the_worker_calls_stop_on_its_way_out(until):
    async def worker():
        try:
            raise ValueError
        finally:
            await service.stop()

    async with Probe() as service:
        service.spawn(worker())
        await until(lambda: service.state is State.FAILED)
    assert isinstance(service.error, ValueError)


async def test_error_of_on_stop_after_a_crash_is_logged(caplog, until):
    crash, second = ValueError(), OSError()
    async with Probe(stopping=lambda: fail(second)) as service:
        service.spawn(fail(crash))
        await until(lambda: service.state is State.FAILED)
    assert (service.error, logged(caplog)) == (crash, [crash, second])


async def test_workers_that_return_or_are_cancelled_are_let_go(settle):
    async with Probe() as service:
        returned = weakref.ref(service.spawn(asyncio.sleep(0)))
        service.workers.pop().cancel()
        await settle()
        assert (service.state, returned()) == (State.RUNNING, None)


@pytest.mark.parametrize("when", ["stopped", "stopping", "failed"])
async def test_refused_spawn_closes_the_coroutine(when, until):
    service = Probe(stopping=Gate())
    if when != "stopped":
        await service.start()
        service.spawn(fail(ValueError()))
        if when == "failed":
            service.stopping.opened.set()
        await until(lambda: service.state is State(when))
    coro = service.work()
    with pytest.raises(RuntimeError, match=f"Probe is {when}"):
        service.spawn(coro)
    assert inspect.getcoroutinestate(coro) == inspect.CORO_CLOSED
    service.stopping.opened.set()
    await service.stop()


async def test_spawn_wants_a_coroutine():
    async with Probe() as service:
        with pytest.raises(TypeError, match=r"Probe.spawn\(\) takes a coroutine"):
            service.spawn(service.work)


async def test_hook_must_be_async():
    class Plain(Service):
        def on_start(self):
            pass

    with pytest.raises(TypeError, match=r"Plain\.on_start must be defined with `async def`"):
        await Plain().start()


async def test_subclass_may_be_a_frozen_dataclass_and_use_any_private_name():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Service):
        _state: str = "mine"
        _lock: str = "mine"

    async with Frozen() as one:
        assert (one.state, Frozen().state, one._state) == (State.RUNNING, State.STOPPED, "mine")


async def test_run_leaves_no_trace_in_the_callers_context_and_no_reference():
    before = dict(contextvars.copy_context())
    async with Probe() as service:
        assert dict(contextvars.copy_context()) == before
    gone = weakref.ref(service)
    del service
    await asyncio.sleep(0)
    gc.collect()
    assert gone() is None
