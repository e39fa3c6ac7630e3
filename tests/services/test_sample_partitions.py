import pytest

from leakguard.samples import EventSystem, PartitionManager

pytestmark = pytest.mark.timeout(60)

DAY = 24 * 60 * 60


async def test_every_ten_seconds_empty_queues_go_children_first(clock):
    async with EventSystem() as events, PartitionManager(events=events) as manager:
        manager.add_application("job", "root.a.b.c")
        manager.complete_application("job")
        await clock.advance(9)
        assert len(manager.queues) == 4
        await clock.advance(1)
        assert manager.queues == {"root": "managed"}
    removals = [(event.kind, event.subject) for event in events.collect()]
    assert removals == [("queue.removed", path) for path in ("root.a.b.c", "root.a.b", "root.a")]


def test_managed_and_busy_queues_stay_with_their_ancestors():
    manager = PartitionManager()
    manager.configure(["root.kept.leaf"])
    manager.add_application("job", "root.a.b.c")
    assert manager.remove_empty_queues() == []
    assert (manager.queues["root.kept"], manager.queues["root.a"]) == ("managed", "unmanaged")


def test_dropped_queue_drains_and_goes_once_empty():
    manager = PartitionManager()
    manager.configure(["root.old", "root.back"])
    manager.add_application("job", "root.old")
    manager.configure([])
    manager.configure(["root.back"])
    assert manager.queues == {"root": "managed", "root.back": "managed", "root.old": "draining"}
    assert manager.remove_empty_queues() == []
    manager.complete_application("job")
    assert manager.remove_empty_queues() == ["root.old"]


def test_bad_configuration_changes_nothing():
    manager = PartitionManager()
    manager.configure(["root.a"])
    with pytest.raises(ValueError, match=r"start at root.*'batch'"):
        manager.configure(["root.b", "batch"])
    assert manager.queues == {"root": "managed", "root.a": "managed"}


async def test_every_day_expired_applications_go(clock):
    async with PartitionManager(retention=60, clock=clock) as manager:
        for name in ("old", "recent", "active", "again"):
            manager.add_application(name, "root.a")
        manager.complete_application("old")
        manager.complete_application("again")
        manager.add_application("again", "root.b")
        await clock.advance(DAY - 1)
        manager.complete_application("recent")
        assert "old" in manager.applications
        await clock.advance(1)
        assert manager.applications == {"active": "active", "again": "active", "recent": "completed"}
        await clock.advance(DAY)
        assert "recent" not in manager.applications


def test_application_errors_name_the_application():
    manager = PartitionManager()
    manager.add_application("job", "root.a")
    with pytest.raises(ValueError, match=r"'job' is already active, in root\.a"):
        manager.add_application("job", "root.b")
    with pytest.raises(LookupError, match="no active application is named 'other'"):
        manager.complete_application("other")
