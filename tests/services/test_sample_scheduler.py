import asyncio
import itertools

import pytest

from leakguard.samples import EventPublisher, EventSystem, Pod, QueueConfig, Scheduler, UserGroupCache
from leakguard.service import State

pytestmark = pytest.mark.timeout(60)

OWNED = ["events", "publisher", "partitions", "users"]


class Held:
    """A binder or resolver that waits for the test."""

    def __init__(self, result=None):
        self.entered = asyncio.Event()
        self.released = asyncio.Event()
        self.result = result

    async def __call__(self, *arguments):
        self.entered.set()
        await self.released.wait()
        return self.result


def trace(scheduler, broken=None):
    """Log the hooks of the owned services, and make the ``broken`` one raise."""
    log = []

    def wrap(name, hook, original):
        async def traced():
            log.append((hook, name))
            await original()
            if (hook, name) == broken:
                raise OSError(name)

        return traced

    for name, hook in itertools.product(OWNED, ["on_start", "on_stop"]):
        service = getattr(scheduler, name)
        setattr(service, hook, wrap(name, hook, getattr(service, hook)))
    return log


def story(scheduler):
    return [(event.kind, event.subject) for event in scheduler.events.history().values()]


async def fill(scheduler, capacity, *pods):
    scheduler.add_node("node", capacity)
    for pod in pods:
        await scheduler.add_pod(Pod(pod))


async def test_starts_in_order_and_stops_in_reverse():
    scheduler = Scheduler()
    log = trace(scheduler)
    async with scheduler:
        assert log == [("on_start", name) for name in OWNED]
    assert log[4:] == [("on_stop", name) for name in reversed(OWNED)]


@pytest.mark.parametrize("index", range(4), ids=OWNED)
async def test_failed_start_is_rolled_back(index):
    tasks = asyncio.all_tasks()
    scheduler = Scheduler()
    log = trace(scheduler, broken=("on_start", OWNED[index]))
    with pytest.raises(OSError, match=OWNED[index]):
        await scheduler.start()
    assert log[index + 1 :] == [("on_stop", name) for name in reversed(OWNED[:index])]
    assert (scheduler.state, asyncio.all_tasks()) == (State.STOPPED, tasks)


async def test_failed_stop_still_stops_the_rest():
    scheduler = Scheduler()
    trace(scheduler, broken=("on_stop", "users"))
    await scheduler.start()
    with pytest.raises(OSError, match="users"):
        await scheduler.stop()
    assert {getattr(scheduler, name).state for name in OWNED} == {State.STOPPED}


@pytest.mark.parametrize("interval", [0.1, None])
async def test_fails_when_a_service_that_it_owns_does(interval):
    async def crash():
        raise OSError

    async with Scheduler(interval=interval) as scheduler, asyncio.timeout(30):
        scheduler.users.spawn(crash())
        with pytest.raises(RuntimeError, match="the scheduler's UserGroupCache failed"):
            await scheduler.wait()
        assert (scheduler.state, scheduler.events.state) == (State.FAILED, State.STOPPED)
        assert scheduler.error.__cause__ is scheduler.users.error


async def test_cycle_runs_by_itself_and_its_events_are_published(clock):
    published = []

    async def sink(events):
        published.extend(event.kind for event in events)

    async with Scheduler(publisher=EventPublisher(EventSystem(), sink)) as scheduler:
        await fill(scheduler, 1, "pod")
        await clock.advance(0.1)
        assert scheduler.placements == {"pod": "node"}
    assert published == ["node.added", "pod.added", "pod.allocated"]


async def test_pods_go_to_the_emptiest_node_and_a_big_one_blocks_nobody():
    async with Scheduler(interval=None) as scheduler:
        scheduler.add_node("a", 3)
        scheduler.add_node("b", 4)
        for name, size in [("huge", 5), ("one", 2), ("two", 2), ("three", 2), ("four", 2)]:
            await scheduler.add_pod(Pod(name, size))
        assert await scheduler.schedule() == {"one": "b", "two": "a", "three": "b"}
        assert scheduler.nodes == {"a": 1, "b": 0}


async def test_removing_a_pod_frees_its_room_and_its_share_of_the_limit():
    async with Scheduler(interval=None, queues={"root.default": QueueConfig(limit=1)}) as scheduler:
        await fill(scheduler, 5, "one", "two")
        assert await scheduler.schedule() == {"one": "node"}
        scheduler.remove_pod("one")
        assert await scheduler.schedule() == {"two": "node"}
        assert scheduler.nodes == {"node": 4}
        assert scheduler.partitions.applications == {"one": "completed", "two": "active"}


async def test_pods_of_a_removed_node_are_placed_again():
    async with Scheduler(interval=None) as scheduler:
        await fill(scheduler, 1, "pod")
        await scheduler.schedule()
        scheduler.remove_node("node")
        scheduler.add_node("spare", 1)
        assert await scheduler.schedule() == {"pod": "spare"}


async def test_bind_that_times_out_gives_the_room_back(clock):
    bind = Held()
    async with Scheduler(interval=None, bind=bind) as scheduler:
        await fill(scheduler, 1, "pod")
        cycle = asyncio.create_task(scheduler.schedule())
        await clock.advance(10)
        assert (await cycle, scheduler.nodes) == ({}, {"node": 1})
        bind.released.set()
        assert await scheduler.schedule() == {"pod": "node"}
    assert story(scheduler)[-2:] == [("pod.bind_failed", "pod"), ("pod.allocated", "pod")]


async def test_stop_during_a_bind_leaves_the_pod_waiting(clock):
    bind = Held()
    async with Scheduler(bind=bind) as scheduler:
        await fill(scheduler, 1, "pod")
        await clock.advance(0.1)
        assert bind.entered.is_set()
    assert (scheduler.placements, scheduler.nodes) == ({"pod": None}, {"node": 1})


@pytest.mark.parametrize(
    ("change", "placed"), [("node", {}), ("one", {"two": "node"}), ("two", {"one": "node"}), ("stop", {"one": "node"})]
)
async def test_cycle_notices_what_changed_during_a_bind(change, placed):
    bind = Held()
    async with Scheduler(interval=None, bind=bind) as scheduler:
        await fill(scheduler, 2, "one", "two")
        cycle = asyncio.create_task(scheduler.schedule())
        await bind.entered.wait()
        if change == "stop":
            await scheduler.stop()
        else:
            (scheduler.remove_node if change == "node" else scheduler.remove_pod)(change)
        bind.released.set()
        assert await cycle == placed
        assert {pod: node for pod, node in scheduler.placements.items() if node} == placed


async def test_reconfiguration_during_a_cycle_is_applied_after_it(settle):
    bind = Held()
    async with Scheduler(interval=None, bind=bind) as scheduler:
        await fill(scheduler, 3, "one", "two")
        cycle = asyncio.create_task(scheduler.schedule())
        await bind.entered.wait()
        change = asyncio.create_task(scheduler.reconfigure({"root.default": QueueConfig(limit=1)}))
        await settle()
        bind.released.set()
        assert await cycle == {"one": "node", "two": "node"}
        await change
        await scheduler.add_pod(Pod("three"))
        assert await scheduler.schedule() == {}
    assert story(scheduler)[3:6] == [
        ("pod.allocated", "one"),
        ("pod.allocated", "two"),
        ("scheduler.reconfigured", "root"),
    ]


@pytest.mark.parametrize("order", list(itertools.permutations(["node", "running", "new"])), ids="-".join)
async def test_pod_and_its_node_may_arrive_in_either_order(order):
    async with Scheduler(interval=None) as scheduler:
        for step in order:
            if step == "node":
                scheduler.add_node("node", 3)
            else:
                await scheduler.add_pod(Pod("running", 2, node="node") if step == "running" else Pod("new", 2))
            if step == "running":
                await scheduler.schedule()
        assert await scheduler.schedule() == {}
    assert (scheduler.placements, scheduler.nodes) == ({"running": "node", "new": None}, {"node": 1})
    assert story(scheduler).count(("pod.recovered", "running")) == 1


async def test_pod_whose_node_is_unknown_is_not_placed_elsewhere():
    async with Scheduler(interval=None) as scheduler:
        await fill(scheduler, 1)
        await scheduler.add_pod(Pod("early", node="late"))
        assert (await scheduler.schedule(), scheduler.placements) == ({}, {"early": None})


@pytest.mark.parametrize("replacement", [{}, {"root.dev": QueueConfig(groups=["ops"])}], ids=["dropped", "closed"])
async def test_admission_uses_one_snapshot_of_a_configuration_that_is_replaced(replacement):
    resolver = Held(["dev"])
    queues = {"root.dev": QueueConfig(groups=["dev"])}
    async with Scheduler(interval=None, queues=queues, users=UserGroupCache(resolver)) as scheduler:
        await fill(scheduler, 2)
        admission = asyncio.create_task(scheduler.add_pod(Pod("before", queue="root.dev", user="ada")))
        await resolver.entered.wait()
        await scheduler.reconfigure(replacement)
        scheduler.partitions.remove_empty_queues()
        resolver.released.set()
        await admission
        with pytest.raises(PermissionError if replacement else LookupError, match=r"root\.dev"):
            await scheduler.add_pod(Pod("after", queue="root.dev", user="ada"))
        assert await scheduler.schedule() == {"before": "node"}


async def test_closed_queue_refuses_a_pod_without_a_user():
    async with Scheduler(queues={"root.default": QueueConfig(groups=["dev"])}) as scheduler:
        with pytest.raises(PermissionError, match=r"groups \['dev'\]"):
            await scheduler.add_pod(Pod("pod"))


async def test_errors_name_the_node_or_pod():
    async with Scheduler() as scheduler:
        await fill(scheduler, 1, "pod")
        with pytest.raises(ValueError, match="already a node named 'node'"):
            scheduler.add_node("node", 1)
        with pytest.raises(ValueError, match="already a pod named 'pod'"):
            await scheduler.add_pod(Pod("pod"))
        for remove in (scheduler.remove_node, scheduler.remove_pod):
            with pytest.raises(LookupError, match="is named 'other'"):
                remove("other")
    with pytest.raises(RuntimeError, match="Scheduler is stopped: start it first"):
        scheduler.add_node("other", 1)
