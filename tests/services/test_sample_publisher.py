import asyncio
import contextlib

import pytest

from leakguard.samples import Event, EventPublisher, EventSystem
from leakguard.service import State, StopTimeout

pytestmark = pytest.mark.timeout(60)


class Sink:
    """Does ``first`` in place of taking its first batch."""

    def __init__(self, first=None):
        self.first = first
        self.batches = []

    async def __call__(self, events):
        first, self.first = self.first, None
        if first:
            await first()
        else:
            self.batches.append([event.subject for event in events])


async def hang():
    await asyncio.Event().wait()


async def fail():
    raise ConnectionError


async def await_something_cancelled():
    raise asyncio.CancelledError


async def swallow_cancellation():
    with contextlib.suppress(asyncio.CancelledError):
        await hang()


async def fail_on_cancellation():
    try:
        await hang()
    finally:
        raise ConnectionError


async def test_pushes_every_two_seconds_and_skips_empty_batches(clock):
    sink = Sink()
    async with EventSystem() as events, EventPublisher(events, sink) as publisher:
        events.add(Event("test", "a"))
        await clock.advance(1.5)
        events.add(Event("test", "b"))
        assert sink.batches == []
        await clock.advance(0.5)
        assert sink.batches == [["a", "b"]]
        await clock.advance(2)
    assert (sink.batches, publisher.published, publisher.lost) == ([["a", "b"]], 2, 0)


@pytest.mark.parametrize("trouble", [fail, hang, await_something_cancelled])
async def test_survives_a_bad_sink(trouble, clock, caplog):
    sink = Sink(trouble)
    async with EventSystem() as events, EventPublisher(events, sink) as publisher:
        events.add(Event("test", "lost"))
        await clock.advance(2)
        await clock.advance(2)
        events.add(Event("test", "next"))
        await clock.advance(2)
        assert (publisher.state, sink.batches, publisher.lost) == (State.RUNNING, [["next"]], 1)
    assert "1 events were not published" in caplog.text


@pytest.mark.parametrize("events_stop_first", [False, True])
async def test_stop_flushes_what_was_only_just_added(events_stop_first):
    sink = Sink()
    async with EventSystem() as events, EventPublisher(events, sink):
        events.add(Event("test", "last"))
        if events_stop_first:
            await events.stop()
    assert sink.batches == [["last"]]


@pytest.mark.parametrize("trouble", [hang, swallow_cancellation, fail_on_cancellation])
async def test_batch_that_the_stop_interrupts_is_sent_again(trouble, clock):
    sink = Sink(trouble)
    async with EventSystem() as events, EventPublisher(events, sink) as publisher:
        events.add(Event("test", "a"))
        await clock.advance(2)
        events.add(Event("test", "b"))
    assert (publisher.state, sink.batches) == (State.STOPPED, [["a", "b"]])


async def test_hanging_sink_cannot_hold_up_the_stop(clock):
    async with EventSystem() as events, EventPublisher(events, Sink(hang)) as publisher:
        events.add(Event("test", "a"))
        stop = asyncio.create_task(publisher.stop())
        await clock.advance(2)
        assert (await stop, publisher.lost) == (True, 1)


async def test_stops_timeout_cancels_the_last_push_and_a_restart_sends_it(clock):
    sink = Sink(hang)
    async with EventSystem() as events, EventPublisher(events, sink) as publisher:
        events.add(Event("test", "a"))
        stop = asyncio.create_task(publisher.stop(timeout=1))
        await clock.advance(1)
        with pytest.raises(StopTimeout, match=r"(?s)hook on_drain.* in hang"):
            await stop
        assert (publisher.state, sink.batches) == (State.STOPPED, [])
        await publisher.start()
    assert sink.batches == [["a"]]


async def test_failed_publisher_still_pushes_what_is_stored():
    sink = Sink()
    async with EventSystem() as events, EventPublisher(events, sink) as publisher:
        events.add(Event("test", "a"))
        publisher.spawn(fail())
        with pytest.raises(ConnectionError):
            await publisher.wait()
    assert sink.batches == [["a"]]
