"""A process's sites in words: for the terminal, the log and the page."""

from collections.abc import Callable, Iterator, Sequence

from leakguard._model import KINDS, Frame
from leakguard._monitor.site import Held, Overview, Site, Usage
from leakguard._report.groups import Fact
from leakguard._report.terminal import fact_lines
from leakguard._report.words import count, plain

_MOST_ROWS, _MOST_FRAMES, _MOST_WAITS, _MOST_LARGE = 40, 3, 4, 10
_LARGE = 10  # instances
_BARS, _MOST_BARS = "_.-=#", 24
_NEXT_STEP = {
    "blocked": "nothing else ran on the loop meanwhile: use an async call, or asyncio.to_thread",
    "stuck": "nothing can wake them: cancel them when their owner ends, or give the wait a timeout",
    "growing": "the old ones do not end: stop each when whatever it serves has ended",
    "died": "nobody retrieved the exception: catch it, await the task, or restart it under a supervisor",
    "retained": "something keeps them after they finish: drop each handle in a done callback",
}
_NEXT_STEP_IF_GROWING = {
    "resource": "the old ones are not closed: use a with block, or share one",
    "object": "memory grows with it: remove each item when it has served, or give the container a bound",
}


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def where(frame: Frame) -> str:
    return f"{frame._short_file}:{frame.line}"


def lead_line(site: Site) -> tuple[str, Frame | None]:
    """The line to change, with its label."""
    if site.kind == "blocking":
        return "held at", site.at
    if site.verdict == "died":
        return "raised at", site.at
    return "opened at" if site.kind == "resource" else "started at", site.origin or site.created_by


def start_of(site: Site) -> str:
    if start := site.at if site.kind == "blocking" else site.origin or site.created_by:
        return where(start)
    return "-" if site.kind == "object" else "unknown" if site.started else "before the monitor began"


def _noun(site: Site) -> str:
    return KINDS[site.kind].noun if site.kind in KINDS else "item"


def amount(site: Site) -> str:
    """How many of what its verdict is about."""
    noun = _noun(site)
    if site.verdict == "retained":
        return count(site.retained, f"finished {noun}")
    if site.verdict == "stuck" and site.stuck < site.alive:
        return f"{site.stuck:,} of {count(site.alive, noun)}"
    return count({"died": site.died, "blocked": site.started}.get(site.verdict or "", site.alive), noun)


def headline(site: Site) -> str:
    what = f"{amount(site)} {'in' if site.kind == 'object' else 'of'} {site.function}"
    return plain(f"{site.verdict}: {what}" if site.verdict else what)


def facts(site: Site, overview: Overview, *, verbose: bool) -> Iterator[Fact]:
    def line(label: str, frame: Frame, words: str = "{}") -> Fact:
        source = overview.sources.get(f"{frame.file}:{frame.line}", "")
        return Fact(label, words.replace("{}", f"{where(frame)} in {frame.function}", 1), source)

    if site.kind == "blocking" or site.verdict == "died":
        for index, frame in enumerate(_frames(site, verbose)[::-1]):
            yield line("called from" if index == 1 else "" if index else lead_line(site)[0], frame)
    if site.error:
        yield Fact("error", site.error if site.verdict == "died" else f"{site.died:,} died of {site.error}")
    if site.kind not in ("blocking", "object"):
        yield from _start(site, line)
        if site.verdict != "died":
            yield from _whereabouts(site, line, verbose)
    for child in overview.under(site):
        yield Fact("with", f"{count(child.alive or child.retained, _noun(child))} of {child.function}")
        yield from _waits(child, line, 1)
    if site.held_by:
        yield Fact("held by", site.held_by)
    yield Fact("count", _counts(site))
    if site.verdict is not None:
        by_kind = _NEXT_STEP_IF_GROWING.get(site.kind) if site.verdict == "growing" else None
        yield Fact("next step", by_kind or _NEXT_STEP[site.verdict])


def _start(site: Site, line: Callable[..., Fact]) -> Iterator[Fact]:
    label, start = "opened at" if site.kind == "resource" else "started at", site.origin or site.created_by
    yield line(label, start) if start else Fact(label, start_of(site))
    for index, caller in enumerate(site.callers):
        yield line("" if index else "called from", caller)
    if site.created_by and site.created_by != start:
        yield line("through", site.created_by)


def _frames(site: Site, verbose: bool) -> Sequence[Frame]:
    """Outermost first. In brief, the last is the site's `at`, and own code if there is any."""
    if verbose or site.at is None or site.at not in site.stack:
        return site.stack if verbose else site.stack[-_MOST_FRAMES:]
    outer = site.stack[: len(site.stack) - 1 - site.stack[::-1].index(site.at)]
    return [*(frame for frame in outer if frame._in_project and site.at._in_project), site.at][-_MOST_FRAMES:]


def _whereabouts(site: Site, line: Callable[..., Fact], verbose: bool) -> Iterator[Fact]:
    for index, frame in enumerate(_frames(site, verbose)):
        yield line("" if index else "now at", frame)
    if site.waiting_on:
        yield Fact("waiting on", site.waiting_on)
    if len(site.waits) > 1:
        yield from _waits(site, line, len(site.waits) if verbose else _MOST_WAITS)
    elif site.waits:
        yield from _holders(site.waits[0].holders, line)


def _waits(site: Site, line: Callable[..., Fact], most: int) -> Iterator[Fact]:
    for wait in site.waits[:most]:
        yield line(f"{wait.count:,} at", wait.at, f"{{}}, waiting on {wait.waiting_on}" if wait.waiting_on else "{}")
        yield from _holders(wait.holders, line)
    if rest := sum(wait.count for wait in site.waits[most:]):
        yield Fact(f"{rest:,} at", "other lines")


def _holders(holders: Sequence[Held], line: Callable[..., Fact]) -> Iterator[Fact]:
    for held in holders:
        holder = held.function or "a task or thread that has ended"
        yield Fact("held by", f"{holder}: {count(held.count, held.noun)}")
        if held.taken_at:
            yield line("  taken at", held.taken_at)
        if held.at:
            yield line("  now at", held.at)


def _counts(site: Site) -> str:
    if site.kind == "blocking":
        return f"{count(site.started, 'time')}, for up to {duration(site.seconds or 0)}{'; still held' * site.alive}"
    if site.kind == "object":
        return f"{count(site.alive, 'item')}, growing for {duration(site.oldest)}"
    oldest = f", the oldest for {duration(site.oldest)}" if site.alive else ""
    return f"{site.alive:,} alive{oldest}; {site.started:,} started"


def finding(site: Site, overview: Overview, *, verbose: bool = False) -> list[str]:
    return [headline(site), *fact_lines(facts(site, overview, verbose=verbose))]


def conclusion(overview: Overview) -> str:
    if findings := overview.findings:
        return f"{count(len(findings), 'site')} with a verdict"
    caveats = ["not all was watched"] if overview.unwatched else []
    if overview.samples < overview.window:
        caveats.append(f"growth is judged after {overview.window} samples")
    return "no verdict" + "".join(f"; {caveat}" for caveat in caveats)


def watched(overview: Overview) -> str:
    return f"monitored for {duration(overview.seconds)}, {count(overview.samples, 'sample')}"


def status(site: Site) -> str:
    return ", ".join(filter(None, [site.verdict, "exempt" if site.exempt else None, site.parent and "child"]))


def report(overview: Overview, *, verbose: bool = False) -> Iterator[str]:
    for site in overview.findings:
        yield from (*finding(site, overview, verbose=verbose), "")
    others = [site for site in overview.sites if not site._is_finding]
    large = [site for site in others if site.alive >= _LARGE and site.waits and not site.parent][:_MOST_LARGE]
    for site in [site for site in others if site.stack] if verbose else large:
        yield from (*finding(site, overview, verbose=verbose), "")
    shown = overview.sites if verbose else overview.sites[: max(_MOST_ROWS, len(overview.findings))]
    rows = map(_row, shown)
    yield from _table([("alive", "started", "oldest", "kind", "verdict", "function", "started at"), *rows], numbers=3)
    if rest := len(overview.sites) - len(shown):
        yield f"and {count(rest, 'smaller site')}, which -v lists"
    yield ""
    if overview.usage:
        yield _trend("memory", overview.usage, lambda each: each.memory, mebibytes)
        yield _trend("descriptors", overview.usage, lambda each: each.descriptors, "{:,}".format)
    yield from (f"leakguard: not watched: {plain(what)}" for what in overview.unwatched)
    yield f"leakguard: process {overview.pid} on {plain(overview.host)}, {watched(overview)}: {conclusion(overview)}"


def _trend(label: str, usage: Sequence[Usage], value: Callable[[Usage], int], spell: Callable[[int], str]) -> str:
    """The bars run from the least to the most."""
    values = [*map(value, usage)]
    least, most = min(values), max(values)
    shown = values[:: -(len(values) // _MOST_BARS + 1)][::-1]
    bars = "".join(_BARS[(each - least) * len(_BARS) // (most - least + 1)] for each in shown)
    earlier = f"{spell(values[0])} {duration(usage[-1].at - usage[0].at)} ago"
    return f"{label:<13}{spell(values[-1])} now" + (f", {earlier}, at most {spell(most)}  {bars}" if values[1:] else "")


def _row(site: Site) -> tuple[str, ...]:
    numbers = f"{site.alive:,}", f"{site.started:,}", duration(site.oldest) if site.alive else "-"
    return *numbers, site.kind, status(site) or "-", site.function, start_of(site)


def listing(overviews: Sequence[Overview]) -> Iterator[str]:
    def row(each: Overview) -> tuple[str, ...]:
        alive = sum(site.alive for site in each.sites if site.kind not in ("object", "blocking"))
        return str(each.pid), f"{alive:,}", str(len(each.findings)), each.command

    yield from _table([("pid", "alive", "verdicts", "command"), *map(row, overviews)], numbers=3)


def _table(rows: Sequence[Sequence[str]], *, numbers: int) -> Iterator[str]:
    """The first `numbers` columns are aligned to the right."""
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 70) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{'>' if n < numbers else '<'}{widths[n]}}" for n, cell in enumerate(row))
        yield "  ".join(cells).rstrip()
