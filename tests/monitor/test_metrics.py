"""The collector, read back through Prometheus's own parser."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from leakguard import Monitor
from leakguard.metrics import PrometheusCollector


def scraper(monitor, **options):
    def scrape(metric):
        families = text_string_to_metric_families(generate_latest(registry).decode())
        samples = [each for family in families for each in family.samples if each.name == f"leakguard_{metric}"]
        return {
            each.labels["function"].removeprefix(f"{__name__}."): each.value
            for each in samples
            if each.labels["kind"] == "task" and each.labels["function"].startswith((f"{__name__}.job", "(other)"))
        }

    registry = CollectorRegistry()
    registry.register(PrometheusCollector(monitor, **options))
    return scrape


@pytest.fixture
async def start():
    def start(name):
        async def job():
            await asyncio.sleep(1000)

        job.__qualname__ = name
        tasks.append(asyncio.create_task(job()))

    tasks = []
    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_the_series_and_a_name_that_stays_text(start):
    name = 'job"} 1\nleakguard_alive{\\'
    async with Monitor(interval=None, window=2) as monitor:
        scrape = scraper(monitor)
        start(name)
        assert scrape("alive") == {name: 1}
        monitor.sample()
        start(name)
        monitor.sample()
        assert scrape("alive") == scrape("started_total") == {name: 2}
        assert (scrape("stuck"), scrape("findings")) == ({name: 0}, {name: 1})
        assert scrape("oldest_seconds")[name] > 0
    assert (scrape("alive"), scrape("started_total")) == ({name: 0}, {name: 2})


async def test_series_are_bounded_and_a_late_finding_still_gets_its_own(start):
    async with Monitor(interval=None, window=3) as monitor:
        scrape = scraper(monitor, max_functions=8)
        for number in range(30):
            start(f"job{number}")
        totals = []
        for _ in range(3):
            start("job_late")
            monitor.sample()
            totals.append(scrape("started_total"))
        alive = scrape("alive")
    assert len(alive) <= 9
    assert "job_late" not in totals[0]
    assert alive["job_late"] == 3
    assert [sum(each.values()) for each in totals] == [31, 32, 33]
    assert all(totals[-1][name] >= total for name, total in totals[0].items())


def test_without_the_extra_the_error_names_it(project):
    result = project.python("-c", "import sys; sys.modules['prometheus_client'] = None; import leakguard.metrics")
    assert "pytest-leakguard[prometheus]" in result.last_line
