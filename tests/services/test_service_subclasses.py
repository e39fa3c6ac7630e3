"""Subclasses that use the names of Service's members for purposes of their own."""

import asyncio
import dataclasses
import functools
import sys
from unittest import mock

import pytest

from leakguard.samples import Event, EventPublisher, EventSystem, Scheduler
from leakguard.service import Service, State, StopTimeout, run

pytestmark = pytest.mark.timeout(60)

NAMES = ["wait", "supervise", "start_child", "on_drain", "run"]


def plain(self):
    self.called = True


async def other_signature(self, node):
    self.called = True


async def optional_argument(self, node=None):
    self.called = True


SHAPES = [None, 5, plain, other_signature, optional_argument, property(plain), staticmethod(other_signature)]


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


@pytest.mark.parametrize("place", ["class", "later base", "instance"])
@pytest.mark.parametrize("member", SHAPES, ids=lambda shape: getattr(shape, "__name__", type(shape).__name__))
async def test_own_members_are_kept_and_never_called(member, place):
    members = dict.fromkeys(NAMES, member)
    bases = (Own, type("Mixin", (), members if place == "later base" else {}))
    service = type("Old", bases, members if place == "class" else {})()
    if place == "instance":
        vars(service).update(members)
    async with Service() as parent:
        await parent.start_child(service)
    assert (service.log, service.called) == (["before", State.STOPPED], False)
    if member in (None, 5):
        assert [getattr(service, name) for name in NAMES] == [member] * len(NAMES)


async def test_callback_named_on_drain_is_not_the_hook():
    service = Service()
    service.on_drain = mock.AsyncMock()
    async with service:
        pass
    service.on_drain.assert_not_called()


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
async def test_dataclass_field_gets_no_default_from_the_base_class(slots):
    @dataclasses.dataclass(slots=slots)
    class Poller(Service):
        wait: float
        url: str

    async with Poller(1.5, "/health") as poller:
        assert poller.wait == 1.5


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs deferred annotations")
def test_dataclass_field_beside_a_forward_reference():
    @dataclasses.dataclass
    class Poller(Service):
        wait: float
        fallback: Poller | None  # noqa: F821

    assert Poller(1.5, None).wait == 1.5


async def test_subclasses_of_the_samples_keep_their_members():
    class Publisher(EventPublisher):
        on_drain = None

    class Planner(Scheduler):
        start_child = None

    sink = mock.AsyncMock()
    async with Planner(publisher=Publisher(EventSystem(), sink)) as scheduler:
        scheduler.events.add(event := Event("test", "last"))
    sink.assert_awaited_once_with([event])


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


def test_run_uses_its_own_stop_and_none_of_its_other_members(in_main):
    class Old(Own):
        wait = run = on_drain = None

        async def on_start(self):
            await super().on_start()
            self.spawn(functools.partial(Service.stop, self))

    in_main(run, service := Old())
    assert service.log == ["before", State.STOPPED]
