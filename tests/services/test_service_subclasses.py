"""Subclasses that override Service's methods, or are decorated."""

import asyncio
import dataclasses
import functools
from unittest import mock

import pytest

from leakguard.samples import Event, EventPublisher, EventSystem
from leakguard.service import Service, State, StopTimeout, run

pytestmark = pytest.mark.timeout(60)


class Own(Service):
    """Has its own spawn(), and a stop() with no timeout."""

    called = False

    async def on_start(self):
        self.log = []
        self.spawn(asyncio.Event().wait)

    def spawn(self, function):
        return super().spawn(function())

    async def stop(self):
        self.log.append("before")
        changed = await super().stop()
        self.log.append(self.state)
        return changed


async def test_a_parent_calls_its_childs_own_stop():
    async with Service() as parent:
        service = await parent.start_child(Own())
    assert service.log == ["before", State.STOPPED]


async def test_on_drain_is_a_hook_like_the_others():
    class Plain(Service):
        def on_drain(self):
            pass

    async with Service() as service:
        service.on_drain = mock.AsyncMock()
    service.on_drain.assert_awaited_once_with()
    with pytest.raises(TypeError, match=r"Plain\.on_drain must be defined with `async def`"):
        async with Plain():
            pass


async def test_decorated_on_drain_is_the_hook():
    def traced(method):
        return functools.wraps(method)(lambda *arguments: method(*arguments))

    class Traced(Own):
        @traced
        async def on_drain(self):
            self.called = True

    async with Traced() as service:
        pass
    assert service.called


@pytest.mark.parametrize("slots", [False, True])
async def test_dataclass(slots):
    @dataclasses.dataclass(slots=slots)
    class Poller(Service):
        url: str

    async with Poller("/health") as poller:
        assert (poller.url, poller.state) == ("/health", State.RUNNING)


async def test_publishers_subclass_can_add_an_event_as_it_stops():
    class Publisher(EventPublisher):
        async def on_stop(self):
            self.events.add(last)
            await super().on_stop()

    sink, last = mock.AsyncMock(), Event("test", "last")
    async with EventSystem() as events, Publisher(events, sink):
        pass
    sink.assert_awaited_once_with([last])


async def test_own_spawn_is_not_used_for_supervised_workers():
    done = asyncio.Event()

    async def work():
        done.set()

    async with Own() as service:
        service.supervise(work)
        await done.wait()
    assert service.error is None


async def test_timeout_names_a_childs_own_stop_and_the_child_is_stopped_even_if_that_forgets_to():
    class Forgetful(Service):
        async def stop(self):
            await released.wait()

    released = asyncio.Event()
    async with Service() as parent:
        child = await parent.start_child(Forgetful())
        stop = asyncio.create_task(parent.stop())
        for _ in range(5):
            await asyncio.sleep(0)
        with pytest.raises(StopTimeout, match=r"child Forgetful\n.* in .*Forgetful.stop"):
            await parent.stop(timeout=0)
        released.set()
        await stop
    assert child.state is State.STOPPED


def test_run_uses_its_own_stop(in_main):
    class Brief(Own):
        async def on_start(self):
            await super().on_start()
            self.spawn(functools.partial(Service.stop, self))

    in_main(run, service := Brief())
    assert service.log == ["before", State.STOPPED]
