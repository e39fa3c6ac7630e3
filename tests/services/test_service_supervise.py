"""Supervised workers."""

import asyncio
import itertools
import random

import pytest

import leakguard
from leakguard.service import Service, State, StopTimeout

pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("task_factory")]


async def forever():
    await asyncio.Event().wait()


async def fail(error):
    await asyncio.sleep(0)
    raise error


class Consumer:
    """Each attempt lasts the next of ``lives`` seconds and then raises. The one after the last goes on."""

    def __init__(self, *lives):
        self.lives, self.began = list(lives), []

    async def consume(self):
        self.began.append(asyncio.get_running_loop().time())
        if not self.lives:
            await forever()
        await asyncio.sleep(self.lives.pop(0))
        raise ConnectionError(len(self.began))


async def test_supervised_worker_survives_disconnects_with_doubling_delays(clock, caplog):
    consumer = Consumer(0, 0, 0)
    async with Service() as service:
        service.supervise(consumer.consume, backoff=1)
        for _ in range(60):
            await clock.advance(0.125)
        assert (service.state, len(caplog.records)) == (State.RUNNING, 3)
    first, second, third = (later - earlier for earlier, later in itertools.pairwise(consumer.began))
    assert 0.5 <= first <= 1 <= second <= 2 <= third <= 4


@pytest.mark.parametrize("restarts", [0, 3])
async def test_too_many_failures_in_a_row_fail_the_service(restarts):
    async with Service() as service:
        service.supervise(Consumer(*[0] * 9).consume, restarts=restarts, backoff=0)
        with pytest.raises(ConnectionError, match=str(restarts + 1)):
            await service.wait()


@pytest.mark.parametrize(("life", "state"), [(99, State.FAILED), (100, State.RUNNING)])
async def test_attempt_that_lasts_resets_the_count_and_the_delay(life, state, clock):
    consumer = Consumer(0, life)
    async with Service() as service:
        service.supervise(consumer.consume, restarts=1, backoff=1)
        for seconds in (1, life, 1):
            await clock.advance(seconds)
        assert (service.state, consumer.began[2:]) == (state, [102] if state is State.RUNNING else [])


async def test_stop_during_the_delay_starts_no_attempt(clock):
    consumer = Consumer(0)
    async with Service() as service:
        service.supervise(consumer.consume)
        await clock.advance(0)
    await clock.advance(1)
    assert (service.state, consumer.began) == (State.STOPPED, [0])


async def test_supervised_worker_restarts_during_the_drain():
    async def work():
        await draining.wait()
        if errors:
            raise errors.pop()
        done.set()

    class Draining(Service):
        async def on_drain(self):
            draining.set()
            await done.wait()

    draining, done, errors = asyncio.Event(), asyncio.Event(), [OSError()]
    async with Draining() as service:
        service.supervise(work, backoff=0)
    assert (service.state, errors) == (State.STOPPED, [])


async def test_factory_that_raises_on_a_restart_counts_as_a_failure():
    attempts = [fail(OSError())]
    async with Service() as service:
        service.supervise(attempts.pop, restarts=3, backoff=0)
        with pytest.raises(IndexError):
            await service.wait()


async def test_report_names_the_factorys_coroutine_after_a_restart(until):
    consumer = Consumer(0, 0)
    async with Service() as service:
        async with leakguard.find_leaks(grace=0) as leaks:
            service.supervise(lambda: consumer.consume(), backoff=0, name="redis")
            await until(lambda: len(consumer.began) == 3)
        assert [(leak.name, leak.function) for leak in leaks] == 2 * [("redis", f"{__name__}.Consumer.consume")]


async def test_defaults_outlive_a_long_outage_with_capped_and_random_delays(clock):
    consumer, seeded = Consumer(*[0] * 30), random.getstate()
    async with Service() as service:
        service.supervise(consumer.consume)
        while len(consumer.began) <= 30 and service.state is State.RUNNING:
            await clock.advance(1)
        assert (service.state, service.degraded) == (State.RUNNING, set())
    capped = [later - earlier for earlier, later in itertools.pairwise(consumer.began[10:])]
    assert 15 <= min(capped) < max(capped) <= 30
    assert random.getstate() == seeded


@pytest.mark.parametrize("victim", ["a future that it awaits", "the attempt's task"])
@pytest.mark.parametrize("restarts", [None, 0])
async def test_any_other_cancellation_is_a_failure(victim, restarts, settle):
    async def work():
        future = asyncio.get_running_loop().create_future()
        victims.append(future if "future" in victim else asyncio.current_task())
        await future

    victims = []
    async with Service() as service:
        service.supervise(work, restarts=restarts, backoff=0, name="redis")
        await settle()
        victims[0].cancel()
        await settle()
        assert (service.state, len(victims)) == ((State.RUNNING, 2) if restarts is None else (State.FAILED, 1))
    assert restarts is None or "'redis', or something that it awaited, was cancelled" in str(service.error)


async def test_task_group_whose_child_fails_is_restarted(settle):
    async def work():
        async with asyncio.TaskGroup() as group:
            group.create_task(consumer.consume())

    consumer = Consumer(0, 0)
    async with Service() as service:
        service.supervise(work, backoff=0)
        await settle()
        assert len(consumer.began) == 3


@pytest.mark.parametrize("moment", ["at once", "in an attempt", "in a cleanup that raises", "in the delay"])
async def test_cancelling_the_task_ends_the_attempts(moment, clock):
    async def work():
        log.append("began")
        try:
            await (fail(OSError()) if moment == "in the delay" else forever())
        finally:
            await (fail(OSError()) if "cleanup" in moment else asyncio.sleep(0))

    log, before = [], asyncio.all_tasks()
    async with Service() as service:
        task = service.supervise(work)
        if moment != "at once":
            await clock.advance(0)
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), asyncio.all_tasks()) == (True, before)
        await clock.advance(100)
        assert (service.state, service.degraded) == (State.RUNNING, set())
        assert len(log) <= 1


async def test_drain_can_stop_the_intake():
    class Shop(Service):
        async def on_start(self):
            self.orders, self.taken = asyncio.Queue(), asyncio.Event()
            self.intake = self.supervise(self.take)
            self.spawn(self.fulfil())

        async def on_drain(self):
            self.intake.cancel()
            await self.orders.join()

        async def take(self):
            while True:
                self.orders.put_nowait(1)
                self.orders.put_nowait(2)
                self.taken.set()
                await asyncio.sleep(0)

        async def fulfil(self):
            while await self.orders.get():
                await asyncio.sleep(0)
                self.orders.task_done()

    async with Shop() as shop:
        await shop.taken.wait()
    assert (shop.orders.empty(), shop.error) == (True, None)


async def test_degraded_names_the_waiting_workers_of_the_whole_family(clock):
    assert Service().degraded == set()
    async with Service() as parent:
        child = await parent.start_child(Service())
        parent.supervise(Consumer(0).consume, backoff=1)
        parent.supervise(forever, name="healthy")
        child.supervise(Consumer(0).consume, backoff=10, name="redis")
        await clock.advance(0)
        assert (parent.degraded, child.degraded) == ({"Consumer.consume", "redis"}, {"redis"})
        await clock.advance(1)
        assert parent.degraded == {"redis"}
    assert parent.degraded == child.degraded == set()


async def test_stop_cancels_an_attempt_once_and_names_it_once(settle):
    async def work():
        try:
            await forever()
        finally:
            await released.wait()
            counts.append(asyncio.current_task().cancelling())

    released, counts = asyncio.Event(), []
    async with Service() as service:
        service.supervise(work, name="redis")
        await settle()
        with pytest.raises(StopTimeout) as raised:
            await service.stop(timeout=0.01)
        released.set()
    assert (counts, str(raised.value).count("worker 'redis'")) == ([1], 1)


@pytest.mark.leakguard(enabled=False)
def test_attempt_that_stops_the_service_as_the_runner_cancels_everything(in_main):
    class Tidy(Service):
        async def work(self):
            try:
                began.set()
                await forever()
            finally:
                await self.stop()

    async def main():
        await service.start()
        service.supervise(service.work)
        await began.wait()

    service, began = Tidy(), asyncio.Event()
    in_main(asyncio.run, main())
    assert service.state is State.STOPPED
