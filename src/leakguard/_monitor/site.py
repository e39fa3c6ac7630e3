"""What a sample says. Nothing here refers to a live object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from leakguard._model import Frame

SiteVerdict = Literal["blocked", "stuck", "growing", "died", "retained"]
VERDICTS: tuple[SiteVerdict, ...] = get_args(SiteVerdict)


@dataclass(frozen=True, slots=True, kw_only=True)
class Held:
    """Locks, permits or connections that one line took and has not given back."""

    noun: str
    count: int
    taken_at: Frame | None = None
    function: str | None = None  # of the task or thread that holds them; None if it has ended
    at: Frame | None = None  # where that is now


@dataclass(frozen=True, slots=True, kw_only=True)
class SiteWait:
    """The instances of a site that wait at one line."""

    at: Frame
    count: int
    waiting_on: str | None = None
    holders: tuple[Held, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Site:
    """The instances of one kind and function that one line started; or a growing container, or a blocking line."""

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
    verdict: SiteVerdict | None = None
    stuck: int = 0
    retained: int = 0
    callers: tuple[Frame, ...] = ()
    at: Frame | None = None
    waits: tuple[SiteWait, ...] = ()
    parent: str | None = None
    died: int = 0
    error: str | None = None
    held_by: str | None = None
    seconds: float | None = None

    @property
    def _is_finding(self) -> bool:
        return self.verdict is not None and not self.exempt

    @property
    def _key(self) -> tuple[object, ...]:
        return self.kind, self.function, self.at if self.kind == "blocking" else self.created_by

    @property
    def _rank(self) -> tuple[object, ...]:
        """Findings first, in the order of `VERDICTS`, and then the largest."""
        verdict = (*VERDICTS, None).index(self.verdict)
        return not self._is_finding, verdict, -self.alive - self.retained, -self.started, self.kind, self.function


class Point(NamedTuple):
    """A site's counts at one time, in seconds since the monitor began."""

    at: float
    alive: int
    retained: int


class Usage(NamedTuple):
    """The process's resident memory in bytes, and its open descriptors, at one time."""

    at: float
    memory: int
    descriptors: int


class Overview(NamedTuple):
    """All that `leakguard ps` is told about a process."""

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
    host: str = ""
    usage: tuple[Usage, ...] = ()

    @property
    def findings(self) -> list[Site]:
        return [site for site in self.sites if site._is_finding]

    def under(self, site: Site) -> list[Site]:
        """The sites that are part of this one's leak."""
        return [each for each in self.sites if site._is_finding and each.parent == site.function]
