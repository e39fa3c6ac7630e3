import asyncio
import json

import pytest

from leakguard.samples import Event, EventSystem, Pod, Scheduler
from leakguard.service import Service


def get_events(events, start, count):
    return json.dumps([event.as_dict() for event in events.history(start, count).values()])


def get_nodes(scheduler):
    return json.dumps([{"name": name, "free": free} for name, free in scheduler.nodes.items()])


class MockResourceManager(Service):
    """Stands in for the cluster: submits pods to a scheduler, and runs a cycle for each."""

    async def on_start(self):
        self.pods = asyncio.Queue()
        self.scheduler = Scheduler(interval=None)
        await self.scheduler.start()
        self.spawn(self.submit())

    async def submit(self):
        while True:
            await self.scheduler.add_pod(await self.pods.get())
            await self.scheduler.schedule()
            self.pods.task_done()


async def test_nodes_show_their_free_room():
    async with MockResourceManager() as mock:
        mock.scheduler.add_node("node", 8)
        mock.pods.put_nowait(Pod("pod", size=3))
        await mock.pods.join()
        assert json.loads(get_nodes(mock.scheduler)) == [{"name": "node", "free": 5}]


@pytest.mark.parametrize(("start", "page"), [(0, ["a", "b"]), (2, ["c"]), (3, [])])
async def test_events_come_in_pages(start, page):
    events = EventSystem()
    await events.start()
    for node in "abc":
        events.add(Event("node.added", node))
    await events.flush()
    assert [event["subject"] for event in json.loads(get_events(events, start, 2))] == page
