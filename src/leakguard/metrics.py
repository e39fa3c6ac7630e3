"""A monitor's counts for Prometheus. It needs the extra `prometheus`."""

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    _hint = "leakguard.metrics needs prometheus_client: pip install 'pytest-leakguard[prometheus]'"
    raise ModuleNotFoundError(_hint, name=error.name) from error

from leakguard._monitor.site import VERDICTS

if TYPE_CHECKING:
    from leakguard import Monitor, Site

__all__ = ["PrometheusCollector"]

_OTHER = "(other)"


class PrometheusCollector(Collector):
    """Exports the monitor's latest sample by `kind` and `function`. Register it with a `prometheus_client` registry.

    At most `max_functions` get series of their own, and the rest are summed as `(other)`. A function keeps its series,
    so that counters never fall. A quarter of the places are saved for functions with a verdict.
    """

    def __init__(self, monitor: "Monitor", *, max_functions: int = 100) -> None:
        if type(max_functions) is not int or max_functions < 1:
            raise ValueError(f"max_functions: {max_functions!r} is not a whole number above 0")
        self._monitor, self._most = monitor, max_functions
        self._named: set[tuple[str, str]] = set()
        self._counted: dict[tuple[str, str], int] = {}  # each function's starts at the last scrape
        self._started: dict[tuple[str, str], int] = {}  # each series' total
        self._lock = threading.Lock()

    def describe(self) -> Iterator[Metric]:
        return self._families({})

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            series: dict[tuple[str, str], list[Site]] = {labels: [] for labels in self._started}
            counted: dict[tuple[str, str], int] = {}
            for site in self._monitor._latest():
                key = site.kind, site.function.encode(errors="backslashreplace").decode()
                if len(self._named) < (self._most if site._is_finding else self._most - self._most // 4):
                    self._named.add(key)
                series.setdefault(self._labels(key), []).append(site)
                counted[key] = counted.get(key, 0) + site.started
            for key, started in counted.items():
                earlier, labels = self._counted.get(key, 0), self._labels(key)
                more = started - earlier if started >= earlier else started  # the monitor was restarted
                self._started[labels] = self._started.get(labels, 0) + more
            self._counted = counted
            return iter([*self._families(series)])

    def _labels(self, key: tuple[str, str]) -> tuple[str, str]:
        return key if key in self._named else (key[0], _OTHER)

    def _families(self, series: "dict[tuple[str, str], list[Site]]") -> Iterator[Metric]:
        names = ["kind", "function"]
        alive = GaugeMetricFamily("leakguard_alive", "Tasks, threads or processes that are alive.", labels=names)
        started = CounterMetricFamily("leakguard_started", "How many have been started.", labels=names)
        stuck = GaugeMetricFamily("leakguard_stuck", "Tasks that nothing can wake.", labels=names)
        oldest = GaugeMetricFamily("leakguard_oldest_seconds", "The age of the oldest that is alive.", labels=names)
        findings = GaugeMetricFamily(
            "leakguard_findings", "Sites that have this verdict and are not exempt.", labels=[*names, "verdict"]
        )
        for labels, sites in series.items():
            alive.add_metric(labels, sum(site.alive for site in sites))
            started.add_metric(labels, self._started[labels])
            stuck.add_metric(labels, sum(site.stuck for site in sites))
            oldest.add_metric(labels, max((site.oldest for site in sites), default=0))
            for verdict in VERDICTS:
                if found := sum(site._is_finding and site.verdict == verdict for site in sites):
                    findings.add_metric([*labels, verdict], found)
        yield from (alive, started, stuck, oldest, findings)
