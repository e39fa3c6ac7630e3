"""Throws starts, stops, cancellations and crashes at a service, one turn of the loop at a time."""

import asyncio

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from leakguard.service import Service, State

TURNS = st.integers(0, 4)
FATES = st.sampled_from(["return", "return", "return", "raise", "stop"])


class Planned(Exception):
    pass


class Puppet(Service):
    def __init__(self):
        self.plan = {"on_start": (1, "return"), "cleanup": (1, "return"), "on_stop": (1, "return")}
        self.runs = []  # the workers of each
        self.starts = self.stops = 0
        self.breaches = []

    def alive(self):
        return [worker for run in self.runs for worker in run if not worker.done()]

    async def act(self, part):
        turns, fate = self.plan[part]
        for _ in range(turns):
            await asyncio.sleep(0)
        await self.meet(fate)

    async def meet(self, fate):
        if fate == "raise":
            raise Planned
        if fate == "stop":
            await self.stop()

    async def on_start(self):
        if self.alive() or self.starts != self.stops:
            self.breaches.append("started over a live run")
        self.orders = asyncio.Queue()
        self.runs.append([self.spawn(self.work()), self.spawn(self.work())])
        await self.act("on_start")
        self.starts += 1

    async def on_stop(self):
        self.stops += 1
        if self.alive() or self.starts != self.stops:
            self.breaches.append("on_stop out of turn")
        await self.act("on_stop")

    async def work(self):
        try:
            while True:
                await self.meet(await self.orders.get())
        finally:
            await self.act("cleanup")

    async def checked_stop(self):
        workers = self.alive()
        await self.stop()
        if not all(worker.done() for worker in workers):
            self.breaches.append("stop returned before the workers ended")


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.loop_errors = []
        self.loop.set_exception_handler(lambda loop, context: self.loop_errors.append(context))
        self.service = Puppet()
        self.calls = []
        self.starts = []

    @initialize(eager=st.booleans())
    def choose_factory(self, eager):
        if eager:
            self.loop.set_task_factory(getattr(asyncio, "eager_task_factory", None))

    def turn(self, turns):
        for _ in range(turns):
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()

    @rule(turns=TURNS)
    def start(self, turns):
        self.starts.append(self.loop.create_task(self.service.start()))
        self.calls.append(self.starts[-1])
        self.turn(turns)

    @rule(turns=TURNS)
    def stop(self, turns):
        self.calls.append(self.loop.create_task(self.service.checked_stop()))
        self.turn(turns)

    @rule(index=st.integers(0, 3), turns=TURNS)
    def cancel_a_caller(self, index, turns):
        if pending := [call for call in self.calls if not call.done()]:
            pending[index % len(pending)].cancel()
        self.turn(turns)

    @rule(order=st.sampled_from(["raise", "stop"]), turns=TURNS)
    def order_a_worker(self, order, turns):
        if self.service.runs:
            self.service.orders.put_nowait(order)
        self.turn(turns)

    @rule(part=st.sampled_from(["on_start", "cleanup", "on_stop"]), turns=TURNS, fate=FATES)
    def change_the_plan(self, part, turns, fate):
        self.service.plan[part] = turns, fate

    @invariant()
    def at_most_one_set_of_workers(self):
        service = self.service
        assert service.breaches == self.loop_errors == []
        assert all(worker.done() for run in service.runs[:-1] for worker in run)
        if service.state in (State.STOPPED, State.FAILED):
            assert (service.alive(), service.starts) == ([], service.stops)
        if service.state is State.FAILED:
            assert isinstance(service.error, Planned)
        if service.state is State.RUNNING:
            assert asyncio.all_tasks(self.loop) - set(self.calls) == set(service.alive())

    def drain(self):
        for _ in range(2000):
            if all(call.done() for call in self.calls):
                return
            self.turn(1)
        raise AssertionError("deadlock")

    def teardown(self):
        try:
            self.drain()
            self.stop(0)
            self.drain()
            assert asyncio.all_tasks(self.loop) == set()
            errors = {type(call.exception()) for call in self.calls if not call.cancelled()}
            assert errors <= {type(None), Planned}
            won = [call for call in self.starts if not call.cancelled() and not call.exception() and call.result()]
            assert len(won) == self.service.starts == self.service.stops
            self.at_most_one_set_of_workers()
        finally:
            self.loop.close()


@pytest.mark.timeout(120)
def test_no_sequence_doubles_the_workers_deadlocks_or_leaves_anything(caplog):
    caplog.set_level("CRITICAL", "leakguard.service")
    quick = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=100,
        stateful_step_count=30,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=quick)
