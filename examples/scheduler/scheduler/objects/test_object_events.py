import pytest

from leakguard.samples import EventSystem, PartitionManager


@pytest.fixture
def events():
    return EventSystem()


@pytest.fixture
async def partition(events):
    await events.start()
    async with PartitionManager(events=events, retention=1, clock=iter(range(100)).__next__) as partition:
        yield partition


async def reported(events, kind):
    await events.flush()
    return [event.subject for event in events.history().values() if event.kind == kind]


@pytest.mark.parametrize(
    "removed", [["root.a"], ["root.a.b", "root.a"], ["root.a.b.c", "root.a.b", "root.a"]], ids=lambda paths: paths[0]
)
async def test_removed_queues_are_reported_children_first(partition, events, removed):
    partition.add_application("job", removed[0])
    partition.complete_application("job")
    partition.remove_empty_queues()
    assert await reported(events, "queue.removed") == removed


@pytest.mark.parametrize("completed", [[], ["one"], ["one", "two"]], ids=len)
async def test_only_completed_applications_are_reported_expired(partition, events, completed):
    for name in ("one", "two"):
        partition.add_application(name, "root.batch")
    for name in completed:
        partition.complete_application(name)
    partition.remove_expired_applications()
    assert await reported(events, "application.expired") == completed
