"""What is promised of all five samples."""

import asyncio
import itertools

import pytest

from leakguard import samples
from leakguard.samples import (
    Event,
    EventPublisher,
    EventSystem,
    PartitionManager,
    Pod,
    QueueConfig,
    Scheduler,
    UserGroupCache,
)
from leakguard.service import State
from leakguard.testing import check_service

pytestmark = pytest.mark.timeout(120)

names = (f"name-{number}" for number in itertools.count())


async def discard(events):
    pass


async def own_group(user):
    return [user]


async def use_events(system):
    async with system.subscribe(history=0) as subscription:
        system.add(event := Event("test", next(names)))
        assert await anext(subscription) is event


async def use_publisher(publisher):
    before = publisher.published
    async with publisher.events as events:
        events.add(Event("test", next(names)))
    while publisher.published == before:
        await asyncio.sleep(0)


async def use_partitions(manager):
    manager.add_application(name := next(names), "root.temporary")
    manager.complete_application(name)
    while name in manager.applications or "root.temporary" in manager.queues:
        await asyncio.sleep(0)


async def use_cache(cache):
    assert await cache.groups(name := next(names)) == (name,)


async def use_scheduler(scheduler):
    scheduler.add_node(name := next(names), 1)
    await scheduler.add_pod(Pod(name))
    while scheduler.placements[name] is None:
        await asyncio.sleep(0)
    scheduler.remove_pod(name)
    scheduler.remove_node(name)


SOON = 1e-6
SAMPLES = {
    "EventSystem": (EventSystem, use_events, 1),
    "EventPublisher": (lambda: EventPublisher(EventSystem(), discard, interval=SOON), use_publisher, 1),
    "PartitionManager": (
        lambda: PartitionManager(queue_interval=SOON, application_interval=SOON, retention=SOON),
        use_partitions,
        2,
    ),
    "UserGroupCache": (lambda: UserGroupCache(own_group), use_cache, 1),
    "Scheduler": (lambda: Scheduler(interval=SOON), use_scheduler, 6),
}
each_sample = pytest.mark.parametrize(("factory", "exercise", "workers"), SAMPLES.values(), ids=SAMPLES)


def test_public_names():
    assert set(samples.__all__) == {*SAMPLES, "Event", "Pod", "QueueConfig", "Subscription"}


@each_sample
async def test_thousand_restarts_leave_nothing(factory, exercise, workers):
    tasks = asyncio.all_tasks()
    service = factory()
    for restart in range(1_001):
        async with service:
            assert len(asyncio.all_tasks() - tasks) == workers
            if restart % 100 == 0:
                await exercise(service)
        assert (service.state, asyncio.all_tasks()) == (State.STOPPED, tasks)


@each_sample
async def test_passes_check_service(factory, exercise, workers):
    starts = []

    async def counted(service):
        await exercise(service)
        starts.append(service.state)

    await check_service(factory, exercise=counted)
    assert set(starts) == {State.RUNNING}


@pytest.mark.parametrize("name", SAMPLES)
async def test_passes_check_service_with_its_defaults(name):
    def factory():
        made.append(EventPublisher(EventSystem(), discard) if name == "EventPublisher" else getattr(samples, name)())
        return made[-1]

    made = []
    await check_service(factory)
    assert {service.state for service in made} == {State.STOPPED}


@each_sample
async def test_works_again_on_another_loop(factory, exercise, workers, in_thread):
    async def run():
        async with service:
            await exercise(service)
        return service.state

    service = factory()
    assert [await run(), await in_thread(run()), await run()] == [State.STOPPED] * 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: EventSystem(channel_size=0), ValueError, "channel_size must be at least 1, not 0"),
        (lambda: EventSystem(store_size=1.5), TypeError, "store_size must be a whole number"),
        (lambda: EventSystem().add("text"), TypeError, "event must be of type Event"),
        (lambda: EventSystem().history(-1), ValueError, "start must be at least 0"),
        (lambda: Event("", "a"), ValueError, "kind must not be empty"),
        (lambda: Event("a", "b", details={1: 2}), TypeError, "each key of details must be of type str"),
        (lambda: EventPublisher(discard, EventSystem()), TypeError, "events must be of type EventSystem"),
        (lambda: EventPublisher(EventSystem(), []), TypeError, "sink must be callable"),
        (lambda: PartitionManager(queue_interval=float("nan")), ValueError, "queue_interval must be more than 0"),
        (lambda: PartitionManager().configure("root.a"), TypeError, "not one string"),
        (lambda: UserGroupCache(ttl="300"), TypeError, "ttl must be a number of seconds"),
        (lambda: Pod("a", queue="root..a"), ValueError, "must be dotted and start at root"),
        (lambda: QueueConfig(groups="dev"), TypeError, "not one string"),
        (lambda: Scheduler(queues={"root.a": 3}), TypeError, "must be of type QueueConfig"),
        (
            lambda: Scheduler(events=EventSystem(), publisher=EventPublisher(EventSystem(), discard)),
            ValueError,
            "publisher must publish the event system",
        ),
    ],
)
def test_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
