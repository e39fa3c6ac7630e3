"""The grace's races, played through with a fake clock, fake schedulers and fake suspects."""

import pytest

from leakguard._core.kind import Living
from leakguard._core.ledger import Origin, Owner, Watch
from leakguard._cpython.names import Target
from leakguard._judge.grace import BURST, HANDOVER, Grace
from leakguard._judge.suspects import Suspect


class Thing:
    def __init__(self, function):
        self.function, self.alive, self.describable = function, True, True


class FakeKind(Living):
    name, loop = "fake", "a loop"

    def loop_of(self, origin, thing):
        return self.loop

    def target(self, origin, thing):
        return Target(thing.function, False)


class World:
    """Both the docket and the schedulers. `script` maps a turn's number to what happens in that turn."""

    convicts = True

    def __init__(self, grace=0.5):
        self.kind, self.owner = FakeKind(), self.new_owner(grace)
        self.now, self.turns, self.collections = 0.0, 0, 0
        self.busy, self.quiet, self.here, self.elsewhere = False, False, (), ()
        self.all, self.convicted, self.acquitted, self.script = [], [], [], {}
        self.while_describing = lambda: None

    def new_owner(self, grace):
        owner = Owner(Watch(frozenset(), "/", whole_run=True))
        owner.grace = grace
        return owner

    def start(self, function, owner=None, parent=None, *, thread=False):
        thing, owner = Thing(function), owner or self.owner
        origin = Origin.without_site(thing, (owner,))
        origin.parent = parent.origin.serial if parent else 0
        origin.running_since = self.now if thread else None
        self.all.append(Suspect(self.kind, origin, thing, owner))
        return self.all[-1]

    def suspects(self, since=0):
        return [each for each in self.all if each.thing.alive and not each.is_released and each.origin.serial > since]

    def convict(self, suspects):
        self.while_describing, happening = lambda: None, self.while_describing
        happening()
        for each in suspects:
            if each.thing.alive and each.thing.describable and not each.is_released:
                self.convicted.append(each.function)
                each.owner.reported = True
                each.release()

    def acquit(self, suspect):
        self.acquitted.append(suspect.function)

    def reported(self, owner):
        return set(self.convicted)

    def is_busy(self):
        return self.busy

    def is_quiet(self, seconds, suspects):
        return self.quiet

    def renewing_here(self):
        return self.here

    def renewing_elsewhere(self):
        return self.elsewhere

    def collect_garbage(self):
        self.collections += 1
        self.now += 10

    def play(self):
        grace, pause = Grace(self, self, lambda: self.now, self.suspects()), 0
        while pause is not None:
            self.now += pause or 0.00001
            self.turns += 1
            assert self.turns < 100_000
            self.script.get(self.turns, lambda: None)()
            pause = grace.step()
        assert not self.owner.is_being_judged
        return self.convicted


def end(suspect):
    suspect.thing.alive = False


def test_a_suspect_that_ends_in_time_is_acquitted_at_once():
    world = World()
    suspect = world.start("flush")
    world.script[100] = lambda: end(suspect)
    assert (world.play(), world.acquitted, world.turns) == ([], ["flush"], 101)


def test_a_survivor_gets_its_whole_grace_and_no_more():
    world = World()
    world.start("poll")
    assert (world.play(), world.acquitted, world.now) == (["poll"], [], pytest.approx(0.5, abs=0.002))


def test_quiet_ends_the_wait():
    world = World()
    world.start("blocked")
    world.quiet = True
    assert (world.play(), world.turns) == (["blocked"], 1)


def test_quiet_says_nothing_of_a_suspect_that_was_found_since():
    world = World()
    parent = world.start("shell")

    def leave_an_orphan():
        end(parent)
        orphan = world.start("orphan")
        world.quiet, world.script[3] = True, lambda: end(orphan)

    world.script[2] = leave_an_orphan
    assert (world.play(), world.acquitted) == ([], ["shell", "orphan"])


def test_each_owner_has_its_own_grace():
    world = World(grace=0.1)
    world.start("hasty")
    patient = world.start("patient", world.new_owner(1))
    world.script[500] = lambda: end(patient)
    assert (world.play(), world.acquitted) == (["hasty"], ["patient"])


def test_a_grace_of_zero_still_lets_a_cancellation_unwind():
    world = World(grace=0)
    suspect, world.busy = world.start("cancelled"), True
    world.script[BURST] = lambda: end(suspect)
    assert world.play() == []


def test_garbage_is_collected_once_and_its_time_does_not_count():
    world = World()
    world.start("pool worker")
    world.kind.loop = None
    assert (world.play(), world.collections, world.now) == (["pool worker"], 1, pytest.approx(10.5, abs=0.002))


def test_a_successor_that_a_callback_starts_is_found():
    world = World(grace=0)
    world.here = (world.owner,)
    world.script[BURST] = lambda: world.start("tick")
    assert world.play() == ["tick"]


def test_callbacks_that_start_nothing_get_one_burst():
    world = World()
    world.here = (world.owner,)
    assert (world.play(), world.turns) == ([], BURST + 1)


def test_a_callback_on_another_thread_gets_the_grace():
    world = World()
    world.elsewhere = (world.owner,)
    world.script[400] = lambda: world.start("late")
    assert (world.play(), world.now) == (["late"], pytest.approx(0.5 + HANDOVER, abs=0.003))


def test_a_chain_that_renews_during_its_verdict_counts_once_and_hides_no_other():
    world = World(grace=0)
    world.start("tick")
    world.here = (world.owner,)
    world.script |= {3: lambda: world.start("tick"), 5: lambda: world.start("tock")}
    assert world.play() == ["tick", "tock"]


def test_a_chain_that_is_between_generations_at_the_end_of_every_burst_is_found():
    world = World(grace=0)
    world.start("tick")
    world.busy, world.here = True, (world.owner,)
    for turn in range(BURST, 100_000, BURST + 1):
        world.script |= {turn: lambda: end(world.all[-1]), turn + 1: lambda: world.start("tick")}
    assert (world.play(), world.turns < 3 * BURST) == (["tick"], True)


def test_a_job_that_a_worker_has_yet_to_pick_up_is_waited_for():
    world = World(grace=0)
    job = world.start("job")
    job.thing.describable = False
    world.script[30] = lambda: setattr(job.thing, "describable", True)
    assert world.play() == ["job"]


def test_a_job_that_stays_queued_does_not_keep_us():
    world = World(grace=0)
    world.start("job").thing.describable = False
    assert (world.play(), world.now) == ([], pytest.approx(HANDOVER, abs=0.002))


def test_a_thread_that_hands_over_at_the_last_moment_is_one_leak():
    world = World(grace=0)
    first = world.start("relay", thread=True)
    world.script[1] = lambda: world.start("relay", parent=first, thread=True)
    assert world.play() == ["relay"]


@pytest.mark.parametrize(("stays", "leak"), [(True, "relay"), (False, "heir")])
def test_a_thread_that_starts_another_while_it_is_described_is_one_leak(stays, leak):
    world = World()
    first = world.start("relay", thread=True)

    def hand_over():
        world.start("heir", parent=first, thread=True)
        first.thing.alive = stays

    world.while_describing = hand_over
    assert world.play() == [leak]


def test_a_wait_with_no_verdict_convicts_nobody():
    world = World()
    world.start("poll")
    world.convicts = False
    assert (world.play(), len(world.suspects()), world.now) == ([], 1, pytest.approx(0.5, abs=0.002))
