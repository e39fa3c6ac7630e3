"""`leakguard ps --format html`: one file with no script, which fetches nothing."""

import datetime
import html
from collections.abc import Callable, Sequence

from leakguard._model import Frame
from leakguard._monitor import text
from leakguard._monitor.site import Overview, Point, Site
from leakguard._report.words import plain

_Points = Sequence[tuple[float, int]]  # seconds since the monitor began, and a height
_PLOTTED = ("stuck", "growing", "retained")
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
  margin: 0 auto; padding: 1.5rem 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin: 0; } h2 { font-size: 1.05rem; margin: 1.8rem 0 .6rem; }
h3 { font-size: 1.05rem; margin: 0 0 .4rem; } p { margin: .3rem 0; }
code, pre { font: .9em ui-monospace, monospace; overflow-wrap: anywhere; white-space: pre-wrap; }
.dim, dt { color: var(--dim); }
.stuck, .blocked, .died { --tone: var(--stuck); }
.growing { --tone: var(--growing); } .retained { --tone: var(--retained); }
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
.usage { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem; margin-top: 1rem; }
.usage svg { height: 3rem; } .usage b { color: var(--ink); }
.sites { background: var(--card); border: 1px solid var(--line); border-radius: 6px; }
.sites details { border-top: 1px solid var(--line); } .sites dl { padding: 0 1rem 0 2rem; }
.row { display: grid; grid-template-columns: 1rem minmax(0, 1fr) 5rem 6rem 4.5rem 10rem; gap: .8rem;
  padding: .45rem .8rem; align-items: center; }
.row::before { content: ""; } summary.row::before { content: "\\25b8"; } [open] > .row::before { content: "\\25be"; }
summary.row:hover { background: var(--page); }
.n { text-align: right; font-variant-numeric: tabular-nums; }
@media (max-width: 46rem) { article { grid-template-columns: minmax(0, 1fr); } .wide { display: none; }
  .row { grid-template-columns: .6rem minmax(0, 1fr) auto 3rem; gap: .5rem; padding: .45rem .6rem; }
  dl { display: block; } dt:not(:empty) { margin-top: .4rem; } .sites dl { padding: 0 .6rem; } }
</style>
"""


def page(overview: Overview) -> str:
    pairs = list(zip(overview.sites, overview.histories, strict=True))
    taken = datetime.datetime.fromtimestamp(overview.began + overview.seconds, datetime.UTC)
    conclusion, process = _escape(text.conclusion(overview)), f"Process {overview.pid:d} on {_escape(overview.host)}"
    memory = [(each.at, each.memory) for each in overview.usage]
    descriptors = [(each.at, each.descriptors) for each in overview.usage]
    parts = [
        _HEAD,
        f"<title>leakguard {overview.pid:d}: {conclusion}</title>",
        f"<h1>{conclusion[0].upper()}{conclusion[1:]}</h1>",
        f'<p class="dim">{process} at {taken:%Y-%m-%d %H:%M:%S} UTC, {text.watched(overview)}</p>',
        f'<p class="dim"><code>{_escape(overview.command)}</code></p>',
        *(f'<p class="verdict growing">Not watched: {_escape(what)}</p>' for what in overview.unwatched),
        f'<div class="usage">{_usage("Memory", memory, text.mebibytes, overview)}',
        f"{_usage('Descriptors', descriptors, '{:,}'.format, overview)}</div>",
        "<h2>Verdicts</h2>" if overview.findings else "",
        *(_card(site, history, overview) for site, history in pairs if site._is_finding),
        '<h2>All sites</h2><div class="sites"><div class="row dim"><span>function and its start</span>'
        '<span class="n">alive</span><span class="n wide">started</span><span class="n wide">oldest</span>'
        "<span>trend</span></div>",
        *(_row(site, history, overview) for site, history in pairs),
        "</div></html>",
    ]
    return "\n".join(parts).encode("ascii", "xmlcharrefreplace").decode()


def _escape(words: str) -> str:
    return html.escape(plain(words))


def _name(function: str) -> str:
    """A narrow screen breaks it at its dots."""
    return _escape(function).replace(".", ".<wbr>")


def _usage(label: str, points: _Points, spell: Callable[[int], str], overview: Overview) -> str:
    if not points:
        return ""
    return f"<figure>{label} <b>{spell(points[-1][1])}</b>{_plot(points, overview)}{_axis(overview)}</figure>"


def _axis(overview: Overview) -> str:
    return f"<figcaption><span>{text.duration(overview.seconds)} ago</span><span>now</span></figcaption>"


def _card(site: Site, history: Sequence[Point], overview: Overview) -> str:
    verdict, (label, line) = _escape(str(site.verdict)), text.lead_line(site)
    parts = [f"<p><code><b>{_name(site.function)}</b></code></p>"]
    parts += _line(label, line, overview)
    if site.verdict in ("stuck", "growing"):
        parts += _line("now at", site.at, overview)
    if site.verdict == "died":
        parts.append(f"<p>{_escape(site.error or '')}</p>")
    if site.seconds is not None:
        parts.append(f"<p>for up to {text.duration(site.seconds)}</p>")
    if site.verdict == "retained" and site.held_by:
        parts.append(f'<p><span class="dim">held by</span> <code>{_name(site.held_by)}</code></p>')
    points = _counts(site, history)
    peak = max((height for _, height in points), default=0)
    figure = f"<figure>{peak:,}{_plot(points, overview)}{_axis(overview)}</figure>" if site.verdict in _PLOTTED else ""
    return f"""<article class="{verdict}"><div>
<h3><span class="verdict">{verdict}</span> &middot; {_escape(text.amount(site))}</h3>{"".join(parts)}</div>{figure}
<details><summary>Stack and next step</summary>{_facts(site, overview)}</details></article>"""


def _line(label: str, frame: Frame | None, overview: Overview) -> list[str]:
    if frame is None:
        return []
    source = overview.sources.get(f"{frame.file}:{frame.line}")
    place = f'<p><span class="dim">{label}</span> <code>{_escape(text.where(frame))}</code></p>'
    return [place, f"<pre>{_escape(source)}</pre>"] if source else [place]


def _row(site: Site, history: Sequence[Point], overview: Overview) -> str:
    return f"""<details class="{_escape(str(site.verdict)) if site._is_finding else ""}"><summary class="row">
<span><code>{_name(site.function)}</code> <span class="verdict">{_escape(text.status(site))}</span><br>
<small class="dim">{_escape(site.kind)} &middot; {_escape(text.start_of(site))}</small></span>
<span class="n">{site.alive:,}</span><span class="n wide">{site.started:,}</span>
<span class="n wide">{text.duration(site.oldest) if site.alive else "-"}</span>{_plot(_counts(site, history), overview)}
</summary>{_facts(site, overview)}</details>"""


def _facts(site: Site, overview: Overview) -> str:
    rows = (
        f"<dt>{_escape(label)}</dt><dd>{_escape(words)}{f'<pre>{_escape(source)}</pre>' if source else ''}</dd>"
        for label, words, source in text.facts(site, overview, verbose=True)
    )
    return f"<dl>{''.join(rows)}</dl>"


def _counts(site: Site, history: Sequence[Point]) -> _Points:
    return [(point.at, point.retained if site.verdict == "retained" else point.alive) for point in history]


def _plot(points: _Points, overview: Overview) -> str:
    """Every plot spans the monitor's whole life, and rises from zero to its own peak."""
    peak = max((height for _, height in points), default=0)
    xs = [round(100 * at / (overview.seconds or 1), 2) for at, _ in points] or [100]
    line = [f"{x},{100 - 100 * height / (peak or 1):.1f}" for x, (_, height) in zip(xs, points, strict=False)]
    path = " ".join([*line, *line[-1:]])  # a line of no length is drawn as a dot
    return (
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img"><title>over time, at most {peak:,}'
        f'</title><polygon points="{xs[0]},100 {path} {xs[-1]},100"/><polyline points="{path}"/></svg>'
    )
