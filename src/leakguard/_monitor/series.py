"""Sites as Prometheus's metrics: those of one monitor, or the sum over a service."""

import collections
import contextlib
import functools
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import psutil

from leakguard._monitor import document, endpoint, service
from leakguard._monitor.server import BackgroundServer
from leakguard._monitor.site import VERDICTS, Site
from leakguard._report.words import plain

MOST_FUNCTIONS = 100
_OTHER = "(other)"
_ANSWER_WITHIN, _REQUEST_WITHIN = 2.0, 1.0
_LONGEST_REQUEST = 16_384
_Labels = tuple[str, str]  # kind and function


class Family(NamedTuple):
    name: str
    type: Literal["gauge", "counter"]
    help: str
    samples: list[tuple[dict[str, str], float]]


class Series:
    """At most `most` functions get series of their own. One keeps its series, so that no counter falls."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._named: set[_Labels] = set()
        self._counted: collections.Counter[_Labels] = collections.Counter()  # each function's starts at the last call
        self._started: collections.Counter[_Labels] = collections.Counter()  # each series' total

    def families(self, sites: Iterable[Site]) -> list[Family]:
        series: dict[_Labels, list[Site]] = {labels: [] for labels in self._started}
        counted: collections.Counter[_Labels] = collections.Counter()
        for site in sites:
            key = plain(site.kind), plain(site.function)
            # A quarter of the places are saved for findings.
            if len(self._named) < (self._most if site._is_finding else self._most - self._most // 4):
                self._named.add(key)
            series.setdefault(self._labels(key), []).append(site)
            counted[key] += site.started
        for key, started in counted.items():
            earlier = self._counted[key]  # it is higher if the monitor was restarted
            self._started[self._labels(key)] += started - earlier if started >= earlier else started
        self._counted = counted

        def gauge(name: str, about: str, value: Callable[[list[Site]], float]) -> Family:
            return Family(name, "gauge", about, [(_named(labels), value(each)) for labels, each in series.items()])

        findings: list[tuple[dict[str, str], float]] = [
            (_named(labels) | {"verdict": verdict}, found)
            for labels, each in series.items()
            for verdict in VERDICTS
            if (found := sum(site._is_finding and site.verdict == verdict for site in each))
        ]
        starts: list[tuple[dict[str, str], float]] = [(_named(labels), self._started[labels]) for labels in series]
        return [
            gauge("leakguard_alive", "How many are alive.", lambda each: sum(site.alive for site in each)),
            Family("leakguard_started_total", "counter", "How many have been started.", starts),
            gauge("leakguard_stuck", "Tasks that nothing can wake.", lambda each: sum(site.stuck for site in each)),
            gauge(
                "leakguard_oldest_seconds",
                "The age of the oldest that is alive.",
                lambda each: max((site.oldest for site in each), default=0),
            ),
            Family("leakguard_findings", "gauge", "Sites that have this verdict and are not exempt.", findings),
        ]

    def _labels(self, key: _Labels) -> _Labels:
        return key if key in self._named else (key[0], _OTHER)


def _named(labels: _Labels) -> dict[str, str]:
    return {"kind": labels[0], "function": labels[1]}


class ServiceSum(NamedTuple):
    """The latest samples of a service's monitored processes."""

    sites: list[Site]
    answered: int = 0
    unanswered: int = 0

    @classmethod
    def read(cls) -> "ServiceSum":
        sites, answered, unanswered = [], 0, 0
        for pid in service.members() if endpoint.IS_SUPPORTED else ():
            try:
                overviews = [*map(document.parse, endpoint.read(pid, endpoint.LATEST, _ANSWER_WITHIN))]
            except (OSError, ValueError, psutil.Error):
                unanswered += psutil.pid_exists(pid)
                continue
            if overviews:
                sites += max(overviews, key=lambda overview: len(overview.findings)).sites
                answered += 1
        return cls(sites, answered, unanswered)

    def families(self, most: int) -> list[Family]:
        """They depend on no earlier call, so every process of the service gives the same."""
        ordered = sorted(self.sites, key=lambda site: (not site._is_finding, site.kind, site.function))
        return [
            *Series(most).families(ordered),
            Family("leakguard_processes", "gauge", "Monitored processes in these sums.", [({}, self.answered)]),
            Family("leakguard_unanswered", "gauge", "Monitored processes that are left out.", [({}, self.unanswered)]),
        ]


class MetricsServer(BackgroundServer):
    """Serves `run --monitor --metrics`.

    It does without prometheus_client, which reads its settings on import, before the program could have made them.
    """

    allow_reuse_address = not psutil.WINDOWS  # there it would share a port that is in use

    def __init__(self, address: tuple[str, int], fault: Callable[[Exception], None]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, fault)

    def reply(self, client: socket.socket) -> bytes:
        request = b""
        client.settimeout(_REQUEST_WITHIN)
        with contextlib.suppress(TimeoutError):
            for _ in range(4):  # so that a slow client cannot hold up the next for long
                if b"\r\n\r\n" not in request:
                    request += self.thread.wait(functools.partial(client.recv, _LONGEST_REQUEST))
        if not request.startswith((b"GET ", b"HEAD ")):
            return b"HTTP/1.0 405 Method Not Allowed\r\nAllow: GET, HEAD\r\nContent-Length: 0\r\n\r\n"
        body = "".join(_exposition(ServiceSum.read().families(MOST_FUNCTIONS))).encode()
        head = "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
        return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + (body if request.startswith(b"GET") else b"")


def _exposition(families: list[Family]) -> Iterator[str]:
    """Prometheus's text format. `plain` has removed the line breaks."""
    for name, type_name, about, samples in families:
        yield f"# HELP {name} {about}\n# TYPE {name} {type_name}\n"
        for labels, value in samples:
            quoted = {key: text.replace("\\", "\\\\").replace('"', '\\"') for key, text in sorted(labels.items())}
            pairs = ",".join(f'{key}="{text}"' for key, text in quoted.items())
            yield f"{name}{{{pairs}}} {float(value)}\n" if pairs else f"{name} {float(value)}\n"
