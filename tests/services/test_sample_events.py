import asyncio
import dataclasses
import json

import anyio
import pytest

from leakguard.samples import Event, EventSystem

pytestmark = pytest.mark.timeout(60)


def add(system, numbers):
    return [system.add(Event("test", str(number))) for number in numbers]


def numbers(events):
    return [int(event.subject) for event in events]


async def read(subscription, count):
    return numbers([await anext(subscription) for _ in range(count)])


def test_event_is_a_deeply_frozen_copy():
    details = {"nodes": [{"name": "a"}]}
    event = Event("test", "0", details=details, timestamp=1.0)
    details["nodes"][0]["name"] = "changed"
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.message = "changed"
    with pytest.raises(TypeError):
        event.details["nodes"][0]["name"] = "changed"
    assert event.details == {"nodes": ({"name": "a"},)}
    assert event in {event}
    assert json.loads(json.dumps(event.as_dict())) == {
        "kind": "test",
        "subject": "0",
        "message": "",
        "details": {"nodes": [{"name": "a"}]},
        "timestamp": 1.0,
    }


def test_event_names_the_detail_that_it_cannot_freeze():
    with pytest.raises(TypeError, match=r"details\['raw'\]\[1\] must be"):
        Event("test", "0", details={"raw": [1, bytearray()]})


async def test_full_channel_drops_and_counts():
    async with EventSystem(channel_size=2) as system:
        assert add(system, range(4)) == [True, True, False, False]
        await system.flush()
        assert add(system, [4]) == [True]
    assert (system.dropped, numbers(system.history().values())) == (2, [0, 1, 4])


def test_stopped_system_drops_and_counts():
    system = EventSystem()
    assert (add(system, [0]), system.dropped) == ([False], 1)


async def test_default_sizes():
    event = Event("test", "0")
    async with EventSystem() as system:
        assert sum(system.add(event) for _ in range(100_001)) == 100_000
        await system.flush()
        system.add(Event("test", "1", "x" * 2_000))
    history = system.history()
    assert (min(history), len(history), len(system.collect())) == (1, 100_000, 1_000)
    assert history[100_000].message == "x" * 1_024


async def test_dispatcher_works_unprompted(until):
    async with EventSystem() as system:
        for number in range(2):
            add(system, [number])
            await until(lambda number=number: number in system.history())
        assert numbers(system.collect()) == [0, 1]


@pytest.mark.parametrize(
    ("start", "count", "expected"),
    [(0, None, [4, 5, 6]), (0, 2, [4, 5]), (5, 1, [5]), (5, 9, [5, 6]), (7, None, []), (5, 0, [])],
)
async def test_history_by_id_and_count_after_it_wraps(start, count, expected):
    async with EventSystem(history_size=3) as system:
        add(system, range(7))
    history = system.history(start, count)
    assert list(history) == numbers(history.values()) == expected


async def test_full_store_keeps_the_oldest_until_collected():
    async with EventSystem(store_size=2) as system:
        add(system, range(3))
    assert (numbers(system.collect()), system.collect(), system.unstored) == ([0, 1], [], 1)


async def test_ids_go_on_after_a_restart():
    system = EventSystem()
    for number in range(2):
        async with system:
            add(system, [number])
    assert list(system.history()) == [0, 1]


@pytest.mark.parametrize(("history", "first"), [(None, 0), (9, 0), (2, 3), (0, 5)])
async def test_subscriber_gets_history_then_live_events_without_gap_or_repeat(history, first):
    async with EventSystem() as system:
        add(system, range(5))
        await system.flush()
        add(system, [5])
        async with system.subscribe(history) as subscription:
            add(system, [6])
            assert await read(subscription, 7 - first) == list(range(first, 7))


async def test_long_history_does_not_count_against_the_buffer():
    async with EventSystem(subscriber_buffer=2) as system:
        add(system, range(10))
        await system.flush()
        async with system.subscribe() as subscription:
            add(system, [10, 11])
            await system.flush()
            assert await read(subscription, 12) == list(range(12))


async def test_slow_subscriber_is_evicted_and_a_fast_one_follows_a_burst(settle):
    async with EventSystem() as system, system.subscribe() as fast:
        tasks = asyncio.all_tasks()
        async with system.subscribe() as slow:
            add(system, range(1_000))
            await read(fast, 1_000)
            assert not slow.evicted
            add(system, [1_000])
            await read(fast, 1)
            await settle()
            assert (slow.evicted, asyncio.all_tasks(), [event async for event in slow]) == (True, tasks, [])
        add(system, range(5_000))
        assert await read(fast, 5_000) == list(range(5_000))
        assert not fast.evicted


@pytest.mark.parametrize("cancelled", [False, True])
async def test_forwarder_ends_with_its_subscriber(cancelled):
    async with EventSystem() as system:
        tasks = asyncio.all_tasks()
        with anyio.CancelScope() as scope:
            async with system.subscribe() as subscription:
                assert len(asyncio.all_tasks() - tasks) == 1
                if cancelled:
                    scope.cancel()
                    await anext(subscription)
        assert asyncio.all_tasks() == tasks
        assert add(system, [0]) == [True]
    assert system.error is None


async def test_stop_ends_the_forwarder_and_the_waiting_reader(settle):
    async def read_all():
        return [event async for event in subscription]

    tasks = asyncio.all_tasks()
    async with EventSystem() as system, system.subscribe() as subscription:
        reader = asyncio.create_task(read_all())
        add(system, [0])
        await settle()
        await system.stop()
        assert (numbers(await reader), subscription.evicted, asyncio.all_tasks()) == ([0], False, tasks)


async def test_subscribing_needs_a_running_system():
    with pytest.raises(RuntimeError, match="EventSystem is stopped: start it first"):
        await EventSystem().subscribe().__aenter__()
