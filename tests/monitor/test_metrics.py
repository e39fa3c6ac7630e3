"""The collector, read back through Prometheus's own parser."""

import ast
import asyncio
import socket
import urllib.request

import psutil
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
    raw = 'job"} 1\nleakguard_alive{\x1b\\'
    name = raw.replace("\n", "\\n").replace("\x1b", "\\x1b")
    async with Monitor(interval=None, window=2) as monitor:
        scrape = scraper(monitor)
        start(raw)
        assert scrape("alive") == {name: 1}
        monitor.sample()
        start(raw)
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


WORKERS = """
import asyncio, multiprocessing, os, sys

async def poll():
    await asyncio.sleep(1000)

def work(leaks, ready, pipe):
    import prometheus_client.multiprocess
    import leakguard.metrics

    async def main():
        registry = prometheus_client.CollectorRegistry()
        prometheus_client.multiprocess.MultiProcessCollector(registry)
        registry.register(leakguard.metrics.PrometheusCollector())
        tasks = [asyncio.create_task(poll()) for _ in range(leaks)]
        await asyncio.to_thread(ready.wait)
        pipe.send(prometheus_client.generate_latest(registry).decode())
        await asyncio.Future()

    asyncio.run(main())

if __name__ == "__main__":
    spawn, fork = map(multiprocessing.get_context, ("spawn", "fork"))
    ready, pipes = spawn.Barrier(2), [spawn.Pipe() for _ in range(2)]
    for context, leaks, (_, pipe) in zip((spawn, fork), (3, 40), pipes):
        context.Process(target=work, args=(leaks, ready, pipe), daemon=True).start()
    for pipe, _ in pipes:
        print(repr(pipe.recv()), flush=True)
    input()
"""


def test_every_worker_and_the_metrics_port_give_the_sum_over_the_service_alone(project, tmp_path):
    def read(page):
        samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
        wanted = [each for each in samples if each.labels.get("function", ".poll").endswith(".poll")]
        return {name: sum(each.value for each in wanted if each.name == f"leakguard_{name}") for name in expected}

    expected = {"alive": 43, "started_total": 43, "processes": 3, "unanswered": 0}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    project.write("service.py", WORKERS)
    command = (
        "-W",
        "ignore",
        "-m",
        "leakguard",
        "run",
        "--monitor",
        "--interval",
        "1000",
        "--metrics",
        port,
        "service.py",
    )
    with Monitor(interval=None):  # it is no part of that service
        child = project.start(*command, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
        try:
            pages = [ast.literal_eval(child.stdout.readline()) for _ in range(2)]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as reply:
                pages.append(reply.read().decode())
            listening = [each.laddr for each in psutil.net_connections() if each.pid == child.pid and not each.raddr]
            taken = project.python(*command)
        finally:
            project.finish(child, "\n")
    assert [*map(read, pages)] == [expected] * 3
    assert listening == [("127.0.0.1", port)]
    assert (taken.status, "--metrics: cannot listen" in taken.output) == (4, True)


def test_one_monitors_collector_warns_in_a_multiprocess_service(monkeypatch, caplog):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", "metrics")
    PrometheusCollector(Monitor())
    assert "register PrometheusCollector(), with no monitor" in caplog.text
