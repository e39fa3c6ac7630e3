"""The manual's alert, in a real Prometheus, against three workers. `nox -s prometheus` runs it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import time
import urllib.parse
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif("PROMETHEUS" not in os.environ, reason="PROMETHEUS does not name the server's program")

SERVICE = """
import asyncio, os
import prometheus_client.multiprocess
import leakguard.metrics

registry = prometheus_client.CollectorRegistry()
prometheus_client.multiprocess.MultiProcessCollector(registry)
registry.register(leakguard.metrics.PrometheusCollector())
metrics, tasks = prometheus_client.make_asgi_app(registry), []

async def poll():
    await asyncio.sleep(1000)

async def follow(receive):
    while (await receive())["type"] != "http.disconnect":
        pass

async def app(scope, receive, send):
    if scope["path"] == "/metrics":
        return await metrics(scope, receive, send)
    await send({"type": "http.response.start", "status": 200, "headers": []})
    if scope["path"] == "/leak":
        tasks.append(asyncio.create_task(poll()))
    elif scope["path"] == "/events":
        await asyncio.create_task(follow(receive))
    await send({"type": "http.response.body", "body": b""})
"""
CONFIGURATION = """
global: {{scrape_interval: 1s, evaluation_interval: 1s}}
rule_files: [rules.yml]
scrape_configs:
  - {{job_name: worker, static_configs: [{{targets: ["127.0.0.1:{}"]}}]}}
  - {{job_name: port, static_configs: [{{targets: ["127.0.0.1:{}"]}}]}}
"""


def free_ports(number):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(number)]


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30))


def query(port, expression):
    """Each series' value, by its job. Empty until Prometheus is up."""
    with contextlib.suppress(ConnectionError), connect(port) as connection:
        connection.request("GET", "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        if (response := connection.getresponse()).status == 200:
            return {each["metric"]["job"]: float(each["value"][1]) for each in json.load(response)["data"]["result"]}
    return {}


def repeat_until(condition, action=lambda: None):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        action()
        time.sleep(0.05)


@pytest.fixture
def ports(project):
    """Those of the service and of Prometheus. The rule's `for` is scaled with the monitor's window."""
    service, metrics, prometheus = free_ports(3)
    manual = (Path(__file__).parents[2] / "docs/monitor.md").read_text()
    project.write("rules.yml", re.sub(r"for: \w+", "for: 3s", re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1]))
    project.write("prometheus.yml", CONFIGURATION.format(service, metrics))
    project.write("service.py", SERVICE)
    monitor = f"-m leakguard run --monitor --interval 0.3 --window 10 --blocking 10 --metrics {metrics}"
    server = f"uvicorn service:app --port {service} --workers 3 --lifespan off --log-level error"
    workers = project.start(*monitor.split(), *server.split(), env={"PROMETHEUS_MULTIPROC_DIR": str(project.root)})
    command = [os.environ["PROMETHEUS"], f"--web.listen-address=127.0.0.1:{prometheus}", "--log.level=error"]
    with subprocess.Popen(command, cwd=project.root) as scraper:
        try:
            # The main process, and its three workers
            repeat_until(lambda: query(prometheus, "leakguard_processes") == {"worker": 4, "port": 4})
            yield service, prometheus
        finally:
            scraper.terminate()
            workers.terminate()
            assert "internal error" not in project.finish(workers).output


def test_it_is_quiet_while_clients_arrive_and_fires_for_one_worker_that_leaks(ports):
    service, prometheus = ports
    with contextlib.ExitStack() as clients:

        def subscribe():
            for path in ("/events", "/"):  # a stream, and a connection that is kept alive
                (connection := clients.enter_context(connect(service))).request("GET", path)
                responses.append(connection.getresponse())

        def leak():
            to_one_worker.request("GET", "/leak")
            to_one_worker.getresponse().read()

        responses = []
        ages = 'leakguard_oldest_seconds{function="service.follow"} > 12'  # four windows
        repeat_until(lambda: len(query(prometheus, ages)) == 2, subscribe)
        assert min(query(prometheus, 'leakguard_alive{function="service.follow"}').values()) > 30
        assert query(prometheus, "max_over_time(leakguard_findings[5m])") == {}

        to_one_worker = clients.enter_context(connect(service))
        firing = 'ALERTS{alertstate="firing", function="service.poll", verdict="growing"}'
        repeat_until(lambda: query(prometheus, firing) == {"worker": 1, "port": 1}, leak)
        assert query(prometheus, "count by (job) (ALERTS)") == {"worker": 1, "port": 1}
