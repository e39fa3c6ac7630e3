"""Seeded traffic, in the default window of 30 samples. Time is counted in samples, which are 10 s apart by default."""

import collections
import math
import random

import pytest

from leakguard._monitor.growth import GrowthModel

WINDOW, SAMPLES, FOR_EVER = 30, 600, math.inf


def arrivals(pick, mean):
    if mean > 30:
        return max(0, round(pick.gauss(mean, mean**0.5)))
    count, time = 0, pick.expovariate(1)
    while time < mean:
        count, time = count + 1, time + pick.expovariate(1)
    return count


def wave(now):
    """A day is 300 samples here, so it climbs far more steeply than a real one."""
    return 1.05 - math.cos(2 * math.pi * now / 300)


# Each gives the lifetimes of what starts just before sample `now`.
def requests(pick, now):
    return [pick.expovariate(10) for _ in range(arrivals(pick, 40))]


def daily_waves(pick, now):
    return [pick.expovariate(1) for _ in range(arrivals(pick, 40 * wave(now)))]


def rising_load(pick, now):
    return [3] * (now // 10)


def bursts(pick, now):
    return [pick.uniform(20, 60) for _ in range(100)] if now % 100 in range(40, 48) else []


def pool_that_fills(pick, now):
    return [FOR_EVER] * pick.randint(1, 4) if 100 < now <= 115 else []


def pool_that_recycles(pick, now):
    return [90] * 4 if now % 90 < 10 else []


def connections(pick, now):
    return [pick.expovariate(1 / 40) for _ in range(arrivals(pick, 4 * wave(now)))]


def few_long_connections(pick, now):
    return [pick.uniform(5, 120) for _ in range(arrivals(pick, 0.15))]


def heavy_tailed_connections(pick, now):
    return [pick.lognormvariate(1, 1.5) for _ in range(arrivals(pick, 10 * wave(now)))]


def one_in_a_thousand(pick, now):
    """Of 500 requests in each sample."""
    return [FOR_EVER] * arrivals(pick, 500 / 1000)


def verdicts(seed, *sources, samples=SAMPLES, window=WINDOW):
    """The samples at which a site with all this traffic is growing."""
    pick, growth, found = random.Random(seed), GrowthModel(window), []
    alive, ending = collections.Counter(), collections.defaultdict(list)
    for now in range(1, samples + 1):
        for lifetime in (each for source in sources for each in source(pick, now)):
            alive[now] += 1
            if lifetime < FOR_EVER:
                ending[max(now, math.ceil(now - pick.random() + lifetime))].append(now)
        alive.subtract(ending.pop(now, ()))
        alive = +alive
        growth.add(now, dict(alive))
        found += [now] * growth.is_growing
    return found


SHORT = [requests, daily_waves, rising_load, pool_that_fills]
LONG = [bursts, pool_that_recycles, heavy_tailed_connections]


@pytest.mark.parametrize("sources", [*([each] for each in SHORT + LONG), [*SHORT, *LONG, connections]])
def test_healthy_traffic_is_never_growing(sources):
    assert [found for seed in range(4) if (found := verdicts(seed, *sources))] == []


@pytest.mark.parametrize("source", [connections, few_long_connections])
def test_connections_that_outlive_the_window_are_not_growing_once_some_have_ended(source):
    """Until then, they are in every way like a leak."""
    assert [now for seed in range(8) for now in verdicts(seed, source) if now > 150] == []


@pytest.mark.parametrize("among", [[], SHORT], ids=["alone", "among requests"])
def test_one_leak_in_a_thousand_requests_is_found_and_stays_found(among):
    for seed in range(4):
        found = verdicts(seed, one_in_a_thousand, *among)
        assert found[0] <= 2 * WINDOW
        assert len(found) > 0.9 * (SAMPLES - found[0])


def test_a_leak_among_long_connections_of_its_own_site_is_found_once_it_has_outlived_them():
    assert verdicts(1, one_in_a_thousand, connections, requests, *LONG, samples=1200)[-1] > 600


@pytest.mark.parametrize("window", [2, 3, 5, 8, 30])
def test_a_steady_leak_is_growing_from_the_first_full_window_for_as_long_as_it_is_there(window):
    found = verdicts(0, lambda pick, now: [FOR_EVER] * (now <= 50), samples=100, window=window)
    assert found == list(range(window, 101))


def test_a_leak_that_is_cleared_is_no_longer_growing():
    assert verdicts(0, lambda pick, now: [59.5 - now] * (now < 59), samples=100)[-1] < 60


@pytest.mark.parametrize("among", [[], [requests]], ids=["alone", "among requests"])
@pytest.mark.parametrize("period", [WINDOW // 2, 2 * WINDOW, 40 * WINDOW])
def test_a_periodic_job_that_leaks_is_growing_from_its_fourth_burst(period, among):
    def job(pick, now):
        return [FOR_EVER] * 50 * (now % period == 0)

    samples = 5 * period
    found = verdicts(0, job, *among, samples=samples)
    assert 4 * period <= found[0] < 4 * period + 10
    assert found == list(range(found[0], samples + 1))


def test_a_periodic_job_whose_tasks_end_a_few_periods_later_is_not_growing():
    assert verdicts(0, lambda pick, now: [170] * 50 * (now % 60 == 0), samples=1000) == []


def test_a_small_pool_that_fills_at_each_peak_is_not_growing():
    assert verdicts(0, lambda pick, now: [FOR_EVER] * (now % 60 == 0 and now < 500)) == []
