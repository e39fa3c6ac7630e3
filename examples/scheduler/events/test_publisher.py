import asyncio

import pytest

from leakguard.samples import Event


class Sink:
    def __init__(self):
        self.batches = asyncio.Queue()
        self.down = False

    async def __call__(self, batch):
        self.batches.put_nowait(batch)
        if self.down:
            raise ConnectionError("the sink is down")


@pytest.fixture
def sink():
    return Sink()


@pytest.mark.parametrize("count", [1, 10, 1_000])
async def test_events_arrive_in_one_batch(publisher, sink, count):
    for number in range(count):
        publisher.events.add(Event("pod.added", f"pod-{number}"))
    assert len(await sink.batches.get()) == count


async def test_long_message_is_cut(publisher, sink):
    publisher.events.add(Event("pod.bind_failed", "pod", "x" * 5_000))
    [event] = await sink.batches.get()
    assert len(event.message) == 1_024


async def test_publishing_goes_on_after_an_outage(publisher, sink):
    for down in (True, False):
        sink.down = down
        publisher.events.add(Event("pod.added", "pod"))
        await sink.batches.get()
    assert (publisher.lost, publisher.published) == (1, 1)
