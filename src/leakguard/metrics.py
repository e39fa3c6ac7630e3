"""The monitor's counts for Prometheus. It needs the extra `prometheus`."""

import logging
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

try:
    from prometheus_client.core import Metric
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    _hint = "leakguard.metrics needs prometheus_client: pip install 'pytest-leakguard[prometheus]'"
    raise ModuleNotFoundError(_hint, name=error.name) from error

from leakguard._cpython.real import off_loop
from leakguard._monitor import series

if TYPE_CHECKING:
    from leakguard import Monitor

__all__ = ["PrometheusCollector"]

_log = logging.getLogger("leakguard.monitor")


class PrometheusCollector(Collector):
    """Exports the latest samples by `kind` and `function`. Register it with a `prometheus_client` registry.

    With no `monitor` it exports the sum over all the monitored processes of this service, so every worker gives the
    same page. At most `max_functions` get series of their own, and the rest are summed as `(other)`.
    """

    def __init__(self, monitor: "Monitor | None" = None, *, max_functions: int = series.MOST_FUNCTIONS) -> None:
        if type(max_functions) is not int or max_functions < 1:
            raise ValueError(f"max_functions: {max_functions!r} is not a whole number above 0")
        if monitor is not None and os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            _log.warning(
                "leakguard: PROMETHEUS_MULTIPROC_DIR is set, but PrometheusCollector(monitor) sees only this process; "
                "register PrometheusCollector(), with no monitor, beside your MultiProcessCollector"
            )
        self._monitor, self._most = monitor, max_functions
        self._series, self._lock = series.Series(max_functions), threading.Lock()
        self._has_warned = False

    def describe(self) -> Iterator[Metric]:
        is_sum = self._monitor is None
        families = series.ServiceSum([]).families(1) if is_sum else series.Series(1).families([])
        return map(_metric, (family._replace(samples=[]) for family in families))

    def collect(self) -> Iterator[Metric]:
        if self._monitor is not None:
            with self._lock:
                return map(_metric, self._series.families(self._monitor._latest()))
        with off_loop():
            total = series.ServiceSum.read()
        if not (total.answered or total.unanswered or self._has_warned):
            self._has_warned = True
            _log.warning("leakguard: no process of this service is monitored; use `leakguard run --monitor` or Monitor")
        return map(_metric, total.families(self._most))


def _metric(family: series.Family) -> Metric:
    metric = Metric(family.name.removesuffix("_total"), family.help, family.type)
    for labels, value in family.samples:
        metric.add_sample(family.name, labels, value)
    return metric
