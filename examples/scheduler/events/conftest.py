import pytest

from leakguard.samples import EventPublisher, EventSystem


@pytest.fixture
async def events():
    system = EventSystem(history_size=3)
    await system.start()
    return system


@pytest.fixture
async def publisher(events, sink):
    publisher = EventPublisher(events, sink, interval=0.001)
    await publisher.start()
    return publisher
