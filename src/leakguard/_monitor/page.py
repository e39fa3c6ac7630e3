"""`leakguard ps --format html`: one file with no script, which fetches nothing."""

import datetime
import html
from collections.abc import Sequence

from leakguard._monitor import text
from leakguard._monitor.site import Point, Process, Site
from leakguard._report.words import plain

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --ink: #1b1f24; --dim: #59636e; --line: #d5dae0; --card: #fff; --page: #f5f6f8;
  --tone: #3468b0; --stuck: #b3261e; --growing: #a34e00; --retained: #6f42c1; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ee; --dim: #9aa4b0; --line: #353c45; --card: #1a1e24;
  --page: #101317; --tone: #7fb0f5; --stuck: #ff8a80; --growing: #ffb35c; --retained: #c3a2ff; } }
* { box-sizing: border-box; }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 72rem;
  margin: 0 auto; padding: 1.5rem 1rem; }
h1 { font-size: 1.5rem; margin: 0; } h2 { font-size: 1.05rem; margin: 1.8rem 0 .6rem; }
h3 { font-size: 1.05rem; margin: 0 0 .4rem; } p { margin: .3rem 0; }
code, pre { font: .9em ui-monospace, monospace; overflow-wrap: anywhere; white-space: pre-wrap; }
.dim, dt { color: var(--dim); }
.stuck { --tone: var(--stuck); } .growing { --tone: var(--growing); } .retained { --tone: var(--retained); }
.verdict { color: var(--tone); font-weight: 700; }
article { background: var(--card); border: 1px solid var(--line); border-left: 4px solid var(--tone);
  border-radius: 6px; padding: 1rem; margin-bottom: .8rem; display: grid; gap: .5rem 1.5rem;
  grid-template-columns: minmax(0, 1fr) 22rem; }
article details { grid-column: 1 / -1; } summary { cursor: pointer; } article summary { color: var(--dim); }
dl { display: grid; grid-template-columns: 6.5rem minmax(0, 1fr); gap: .2rem .5rem; margin: .6rem 0; }
dd { margin: 0; overflow-wrap: anywhere; }
pre { margin: .1rem 0 .2rem; padding: .2rem .5rem; background: var(--page); border-radius: 4px; }
figure { margin: 0; font-size: .8rem; color: var(--dim); }
figcaption { display: flex; justify-content: space-between; }
svg { display: block; width: 100%; height: 1.6rem; overflow: visible; border-bottom: 1px solid var(--line); }
figure svg { height: 6rem; border-top: 1px dashed var(--line); }
polyline { fill: none; stroke: var(--tone); stroke-width: 2; stroke-linecap: round; vector-effect: non-scaling-stroke; }
polygon { fill: var(--tone); opacity: .12; }
.sites { background: var(--card); border: 1px solid var(--line); border-radius: 6px; }
.sites details { border-top: 1px solid var(--line); } .sites dl { padding: 0 1rem 0 2rem; }
.row { display: grid; grid-template-columns: 1rem minmax(0, 1fr) 5rem 6rem 4.5rem 10rem; gap: .8rem;
  padding: .45rem .8rem; align-items: center; }
.row::before { content: ""; } summary.row::before { content: "\\25b8"; } [open] > .row::before { content: "\\25be"; }
summary.row:hover { background: var(--page); }
.n { text-align: right; font-variant-numeric: tabular-nums; }
@media (max-width: 46rem) { article { grid-template-columns: minmax(0, 1fr); } .wide { display: none; }
  .row { grid-template-columns: .6rem minmax(0, 1fr) 3.5rem 4rem; } }
</style>
"""


def page(process: Process) -> str:
    pairs = list(zip(process.sites, process.histories, strict=True))
    taken = datetime.datetime.fromtimestamp(process.began + process.seconds, datetime.UTC)
    conclusion = _escape(text.conclusion(process))
    parts = [
        _HEAD,
        f"<title>leakguard {process.pid:d}: {conclusion}</title>",
        f"<h1>{conclusion[0].upper()}{conclusion[1:]}</h1>",
        f'<p class="dim">Process {process.pid:d} at {taken:%Y-%m-%d %H:%M:%S} UTC, {text.watched(process)}</p>',
        f'<p class="dim"><code>{_escape(process.command)}</code></p>',
        *(f'<p class="verdict growing">Not watched: {_escape(what)}</p>' for what in process.unwatched),
        "<h2>Verdicts</h2>" if process.findings else "",
        *(_card(site, history, process) for site, history in pairs if site._is_finding),
        '<h2>All sites</h2><div class="sites"><div class="row dim"><span>function, and where it was started</span>'
        '<span class="n">alive</span><span class="n wide">started</span><span class="n wide">oldest</span>'
        "<span>over time</span></div>",
        *(_row(site, history, process) for site, history in pairs),
        "</div></html>",
    ]
    return "\n".join(parts).encode("ascii", "xmlcharrefreplace").decode()


def _escape(words: str) -> str:
    return html.escape(plain(words))


def _card(site: Site, history: Sequence[Point], process: Process) -> str:
    verdict, start = _escape(str(site.verdict)), site.origin or site.created_by
    source = start and process.sources.get(f"{start.file}:{start.line}")
    peak = max((_height(site, point) for point in history), default=0)
    return f"""<article class="{verdict}"><div>
<h3><span class="verdict">{verdict}</span> &middot; {_escape(text.amount(site))}</h3>
<p><code><b>{_escape(site.function)}</b></code></p>
<p><span class="dim">started at</span> <code>{_escape(text.start_of(site))}</code></p>
{f"<pre>{_escape(source)}</pre>" if source else ""}</div>
<figure>{peak:,}{_plot(site, history, process)}
<figcaption><span>{text.duration(process.seconds)} ago</span><span>now</span></figcaption></figure>
<details><summary>Stack and next step</summary>{_facts(site, process)}</details></article>"""


def _row(site: Site, history: Sequence[Point], process: Process) -> str:
    return f"""<details class="{_escape(str(site.verdict)) if site._is_finding else ""}"><summary class="row">
<span><code>{_escape(site.function)}</code> <span class="verdict">{_escape(text.status(site))}</span><br>
<small class="dim">{_escape(site.kind)} &middot; {_escape(text.start_of(site))}</small></span>
<span class="n">{site.alive:,}</span><span class="n wide">{site.started:,}</span>
<span class="n wide">{text.duration(site.oldest) if site.alive else "-"}</span>{_plot(site, history, process)}
</summary>{_facts(site, process)}</details>"""


def _facts(site: Site, process: Process) -> str:
    rows = (
        f"<dt>{label}</dt><dd>{_escape(words)}{f'<pre>{_escape(source)}</pre>' if source else ''}</dd>"
        for label, words, source in text.facts(site, process.sources, verbose=True)
    )
    return f"<dl>{''.join(rows)}</dl>"


def _height(site: Site, point: Point) -> int:
    return point.retained if site.verdict == "retained" else point.alive


def _plot(site: Site, history: Sequence[Point], process: Process) -> str:
    """Every plot spans the monitor's whole life, and rises from zero to its own peak."""
    heights = [_height(site, point) for point in history]
    peak = max(heights, default=0)
    xs = [round(100 * point.at / (process.seconds or 1), 2) for point in history] or [100]
    line = [f"{x},{100 - 100 * height / (peak or 1):.1f}" for x, height in zip(xs, heights, strict=False)]
    points = " ".join([*line, *line[-1:]])  # a line of no length is drawn as a dot
    return (
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img"><title>count over time, at most {peak:,}'
        f'</title><polygon points="{xs[0]},100 {points} {xs[-1]},100"/><polyline points="{points}"/></svg>'
    )
