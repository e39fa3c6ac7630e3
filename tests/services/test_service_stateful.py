"""Throws every call, cancellations and crashes at a service and its child, one turn of the loop at a time."""

import asyncio

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from leakguard.service import Service, State, StopTimeout

TURNS = st.integers(0, 4)
PARTS = ["on_start", "on_drain", "cleanup", "on_stop"]
FATES = st.sampled_from(["return", "return", "return", "raise", "stop"])


class Planned(Exception):
    pass


class Puppet(Service):
    def __init__(self, child=None):
        self.child = child
        self.root = self
        self.family = [self]
        if child:
            child.root = self
            self.family.append(child)
        self.plan = dict.fromkeys(PARTS, (1, "return"))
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
            await self.root.stop()

    async def on_start(self):
        if self.alive() or self.starts != self.stops:
            self.breaches.append("started over a live run")
        self.orders = asyncio.Queue()
        self.runs.append([])
        self.runs[-1] += [self.spawn(self.work()), self.spawn(self.work(), critical=False)]
        self.supervise(self.attempt, restarts=1, backoff=0)
        if self.child:
            await self.start_child(self.child)
        await self.act("on_start")
        self.starts += 1

    async def on_drain(self):
        if self.starts != self.stops + 1:
            self.breaches.append("on_drain out of turn")
        await self.act("on_drain")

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

    async def attempt(self):
        self.runs[-1].append(asyncio.current_task())
        await self.work()

    async def checked(self, call, *arguments):
        workers = [worker for each in self.family for worker in each.alive()]
        await call(*arguments)
        if not all(worker.done() for worker in workers):
            self.breaches.append(f"{call.__name__} returned before the workers ended")


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.loop_errors = []
        self.loop.set_exception_handler(lambda loop, context: self.loop_errors.append(context))
        self.service = Puppet(Puppet())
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

    @rule(turns=TURNS, timeout=st.sampled_from([None, 0, 1000]))
    def stop(self, turns, timeout):
        self.calls.append(self.loop.create_task(self.service.checked(self.service.stop, timeout)))
        self.turn(turns)

    @rule(turns=TURNS)
    def wait(self, turns):
        self.calls.append(self.loop.create_task(self.service.checked(self.service.wait)))
        self.turn(turns)

    @rule(turns=st.integers(5, 40))
    def let_it_run(self, turns):
        self.turn(turns)

    @rule(index=st.integers(0, 3), turns=TURNS)
    def cancel_a_caller(self, index, turns):
        if pending := [call for call in self.calls if not call.done()]:
            pending[index % len(pending)].cancel()
        self.turn(turns)

    @rule(who=st.integers(0, 1), orders=st.lists(st.sampled_from(["raise", "stop"]), max_size=4), turns=TURNS)
    def order_workers(self, who, orders, turns):
        if (service := self.service.family[who]).runs:
            for order in orders:
                service.orders.put_nowait(order)
        self.turn(turns)

    @rule(who=st.integers(0, 1), part=st.sampled_from(PARTS), turns=TURNS, fate=FATES)
    def change_the_plan(self, who, part, turns, fate):
        self.service.family[who].plan[part] = turns, fate

    @invariant()
    def at_most_one_set_of_workers(self):
        parent, child = self.service.family
        for service in parent, child:
            assert service.breaches == self.loop_errors == []
            assert all(worker.done() for run in service.runs[:-1] for worker in run)
            if service.state in (State.STOPPED, State.FAILED):
                assert (service.alive(), service.starts) == ([], service.stops)
            if service.state is State.FAILED:
                assert isinstance(service.error, Planned)
        if parent.state in (State.STOPPED, State.FAILED):
            assert child.state in (State.STOPPED, State.FAILED)
        if parent.state is State.RUNNING:
            assert (child.state, child.error) == (State.RUNNING, None)
            tasks = asyncio.all_tasks(self.loop) - set(self.calls)
            workers = {task for task in tasks if task.get_name() == "Puppet.attempt"}
            assert len(workers) <= 4  # a supervisor and an attempt, for each of the two
            assert tasks == workers | {*parent.alive(), *child.alive()}

    def finish(self, calls):
        for _ in range(2000):
            if all(call.done() for call in calls):
                return
            self.turn(1)
        raise AssertionError("deadlock")

    def teardown(self):
        try:
            self.finish(self.starts)
            self.stop(0, None)
            self.finish(self.calls)
            assert asyncio.all_tasks(self.loop) == set()
            errors = {type(call.exception()) for call in self.calls if not call.cancelled()}
            assert errors <= {type(None), Planned, StopTimeout}
            won = [call for call in self.starts if not call.cancelled() and not call.exception() and call.result()]
            assert len(won) <= self.service.starts == self.service.stops  # a crash can follow on_start's return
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
