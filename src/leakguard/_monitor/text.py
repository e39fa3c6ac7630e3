"""A process's sites in words: for the terminal, the log and the page."""

from collections.abc import Iterator, Mapping, Sequence

from leakguard._model import KINDS, Frame
from leakguard._monitor.site import Process, Site
from leakguard._report.groups import Fact
from leakguard._report.terminal import fact_lines
from leakguard._report.words import count, plain

_MOST_ROWS, _MOST_FRAMES = 40, 3
_NEXT_STEP = {
    "stuck": "nothing can wake them: cancel them when their owner ends, or give the wait a timeout",
    "growing": "the old ones do not end: stop each when whatever it serves has ended",
    "retained": "something keeps them after they finish: drop each handle in a done callback",
}


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def where(frame: Frame) -> str:
    return f"{frame._short_file}:{frame.line}"


def start_of(site: Site) -> str:
    start = site.origin or site.created_by
    return where(start) if start else "unknown" if site.started else "before the monitor began"


def amount(site: Site) -> str:
    """How many of what its verdict is about."""
    noun = KINDS[site.kind].noun if site.kind in KINDS else site.kind
    if site.verdict == "retained":
        return count(site.retained, f"finished {noun}")
    if site.verdict == "stuck" and site.stuck < site.alive:
        return f"{site.stuck:,} of {count(site.alive, noun)}"
    return count(site.alive, noun)


def headline(site: Site) -> str:
    return plain(f"{site.verdict}: {amount(site)} of {site.function}")


def facts(site: Site, sources: Mapping[str, str], *, verbose: bool) -> Iterator[Fact]:
    def line(label: str, frame: Frame) -> Fact:
        return Fact(label, f"{where(frame)} in {frame.function}", sources.get(f"{frame.file}:{frame.line}", ""))

    if start := site.origin or site.created_by:
        yield line("started at", start)
    else:
        yield Fact("started at", start_of(site))
    for index, caller in enumerate(site.callers):
        yield line("" if index else "called from", caller)
    if site.created_by and site.created_by != start:
        yield line("through", site.created_by)
    own = [frame for frame in site.stack if frame._in_project]
    for index, frame in enumerate(site.stack if verbose else (own or site.stack)[-_MOST_FRAMES:]):
        yield line("" if index else "now at", frame)
    if site.waiting_on:
        yield Fact("waiting on", site.waiting_on)
    oldest = f", the oldest for {duration(site.oldest)}" if site.alive else ""
    yield Fact("count", f"{site.alive:,} alive{oldest}; {site.started:,} started")
    if site.verdict in _NEXT_STEP:
        yield Fact("next step", _NEXT_STEP[site.verdict])


def finding(site: Site, sources: Mapping[str, str], *, verbose: bool = False) -> list[str]:
    return [headline(site), *fact_lines(facts(site, sources, verbose=verbose))]


def conclusion(process: Process) -> str:
    if findings := process.findings:
        return f"{count(len(findings), 'site')} with a verdict"
    caveats = ["not all was watched"] if process.unwatched else []
    if process.samples < process.window:
        caveats.append(f"growth is judged after {process.window} samples")
    return "no verdict" + "".join(f"; {caveat}" for caveat in caveats)


def watched(process: Process) -> str:
    return f"monitored for {duration(process.seconds)}, {count(process.samples, 'sample')}"


def status(site: Site) -> str:
    return ", ".join(filter(None, [site.verdict, "exempt" if site.exempt else None]))


def report(process: Process, *, verbose: bool = False) -> Iterator[str]:
    for site in process.findings:
        yield from (*finding(site, process.sources, verbose=verbose), "")
    shown = process.sites if verbose else process.sites[: max(_MOST_ROWS, len(process.findings))]
    rows = map(_row, shown)
    yield from _table([("alive", "started", "oldest", "kind", "verdict", "function", "started at"), *rows], numbers=3)
    if rest := len(process.sites) - len(shown):
        yield f"and {count(rest, 'smaller site')}, which -v lists"
    yield ""
    yield from (f"leakguard: not watched: {plain(what)}" for what in process.unwatched)
    yield f"leakguard: process {process.pid}, {watched(process)}: {conclusion(process)}"


def _row(site: Site) -> tuple[str, ...]:
    numbers = f"{site.alive:,}", f"{site.started:,}", duration(site.oldest) if site.alive else "-"
    return *numbers, site.kind, status(site) or "-", site.function, start_of(site)


def listing(processes: Sequence[Process]) -> Iterator[str]:
    rows = [
        (str(each.pid), f"{sum(site.alive for site in each.sites):,}", str(len(each.findings)), each.command)
        for each in processes
    ]
    yield from _table([("pid", "alive", "verdicts", "command"), *rows], numbers=3)


def _table(rows: Sequence[Sequence[str]], *, numbers: int) -> Iterator[str]:
    """The first `numbers` columns are set to the right."""
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 70) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{'>' if n < numbers else '<'}{widths[n]}}" for n, cell in enumerate(row))
        yield "  ".join(cells).rstrip()
