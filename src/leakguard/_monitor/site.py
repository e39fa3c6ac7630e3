"""What a sample says. Nothing here refers to a live object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from leakguard._model import Frame

VERDICTS = ("stuck", "growing", "retained")


@dataclass(frozen=True, slots=True, kw_only=True)
class Site:
    """The tasks, threads or processes of one kind and function that one line started."""

    kind: str
    function: str
    created_by: Frame | None = None
    origin: Frame | None = None
    alive: int = 0
    started: int = 0
    oldest: float = 0.0
    waiting_on: str | None = None
    stack: tuple[Frame, ...] = ()
    exempt: bool = False
    verdict: Literal["stuck", "growing", "retained"] | None = None
    stuck: int = 0
    retained: int = 0
    callers: tuple[Frame, ...] = ()

    @property
    def _is_finding(self) -> bool:
        return self.verdict is not None and not self.exempt

    @property
    def _rank(self) -> tuple[object, ...]:
        """Findings first, the surest and then the largest."""
        verdict = (*VERDICTS, None).index(self.verdict)
        return not self._is_finding, verdict, -self.alive - self.retained, -self.started, self.kind, self.function


class Point(NamedTuple):
    """A site's counts at one time, in seconds since the monitor began."""

    at: float
    alive: int
    retained: int


class Process(NamedTuple):
    """All that `leakguard ps` is told."""

    pid: int
    command: str
    began: float  # by the wall clock
    seconds: float  # since then
    samples: int
    window: int
    sites: list[Site]
    histories: list[list[Point]]  # one for each site
    sources: Mapping[str, str]  # "file:line" to its text
    unwatched: list[str]

    @property
    def findings(self) -> list[Site]:
        return [site for site in self.sites if site._is_finding]
