import pytest

from leakguard.samples import PartitionManager


@pytest.fixture
async def make_partition():
    async def make(*queues, **options):
        partition = PartitionManager(**options)
        partition.configure(queues)
        await partition.start()
        return partition

    return make


@pytest.mark.parametrize("queue", ["root.batch", "root.batch.nightly", "root.team.batch.nightly"])
async def test_configured_queue_stays_though_empty(make_partition, queue):
    partition = await make_partition(queue)
    assert partition.remove_empty_queues() == []
    assert partition.queues[queue] == "managed"


@pytest.mark.parametrize("queue", ["root.ada", "root.users.ada", "root.batch.ada"])
async def test_queue_made_on_demand_goes_with_its_application(make_partition, queue):
    partition = await make_partition("root.batch")
    partition.add_application("job", queue)
    assert partition.remove_empty_queues() == []
    partition.complete_application("job")
    assert queue in partition.remove_empty_queues()
    assert list(partition.queues) == ["root", "root.batch"]


async def test_dropped_queue_drains(make_partition):
    partition = await make_partition("root.batch")
    partition.add_application("job", "root.batch")
    partition.configure([])
    assert partition.queues["root.batch"] == "draining"


@pytest.mark.parametrize(("age", "expired"), [(59, []), (60, ["job"]), (3_600, ["job"])])
async def test_completed_application_expires(make_partition, age, expired):
    times = iter([0, age])
    partition = await make_partition("root.batch", retention=60, clock=lambda: next(times))
    partition.add_application("job", "root.batch")
    partition.complete_application("job")
    assert partition.remove_expired_applications() == expired


async def test_partitions_share_nothing(make_partition):
    one, other = await make_partition(), await make_partition()
    one.add_application("job", "root.batch")
    assert (other.applications, list(other.queues)) == ({}, ["root"])
