"""A benchmark as one HTML page, which holds no script and fetches nothing."""

from collections.abc import Iterator
from html import escape
from typing import Any

from edgerun.bench.charts import Points, line_chart, route_map
from edgerun.bench.measure import Benchmark
from edgerun.bench.tables import Table, headline, tables

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5b6575; --paper: #fff; --faint: #e6e9ef;
        --mark: #2563c9; --alarm: #c62f2f }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa4b5; --paper: #14181f; --faint: #272e3a;
        --mark: #6ea3f5; --alarm: #f27a7a } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 950px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em; margin: 0 } h2 { font-size: 1em; margin: 1.4em 0 .2em }
p { color: var(--soft); margin: .3em 0 } p.broken { color: var(--alarm); font-weight: 600 }
.table { overflow-x: auto; margin-top: 1.4em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2em 0 .2em 1.6em; text-align: right; border-bottom: 1px solid var(--faint) }
tr > :first-child { text-align: left; padding-left: 0 }
svg { width: 100%; font-size: 11px } text { fill: var(--soft) }
.row { text-anchor: end; dominant-baseline: middle } .time { text-anchor: middle }
.grid { stroke: var(--faint) } .empty { fill: var(--faint) } .mark { fill: var(--mark) }
.line { fill: none; stroke: var(--mark); stroke-width: 1.3; stroke-linejoin: round }
.limit { stroke: var(--alarm); stroke-dasharray: 5 4 }
"""


def html_report(run: Benchmark, summary: dict[str, Any]) -> str:
    title, machine = escape(f"edgerun bench: {summary['bundle']}"), summary["machine"]
    times, *other_tables = map(_table, tables(summary))
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title>\n<style>{_STYLE}</style>\n<h1>{title}</h1>",
            _paragraph(headline(summary)),
            *(f'<p class="broken">Limit broken: {escape(limit)}.</p>' for limit in summary["broken_limits"]),
            times,
            *_charts(run, summary),
            *other_tables,
            "<h2>Versions</h2>",
            _paragraph(f"{versions}. Plan {summary['plan_sha256'][:12]}, measured on {machine['date']}."),
            "</html>\n",
        ]
    )


def _charts(run: Benchmark, summary: dict[str, Any]) -> Iterator[str]:
    frames = run.frames
    start_ns, end_ns = frames[0].arrived_ns, frames[-1].ended_ns
    span_s, starts_s = (end_ns - start_ns) / 1e9, [(frame.arrived_ns - start_ns) / 1e9 for frame in frames]
    timed = list(zip(starts_s, frames, strict=True))

    def chart(name: str, points: Points, limit: float | None, absent: str) -> str:
        title = f"{name}, limit {limit:g}" if limit else name
        return f"<h2>{title}</h2>" + (line_chart(name, points, span_s, limit) if points else _paragraph(absent))

    def readings(name: str) -> Points:
        during = [sample for sample in run.samples if start_ns <= sample.time_ns <= end_ns]
        return [((s.time_ns - start_ns) / 1e9, value) for s in during if (value := getattr(s, name)) is not None]

    yield chart("End-to-end latency (ms)", [(at_s, f.latency_ms) for at_s, f in timed], summary["deadline_ms"], "")
    budgets = [(at_s, frame.budget) for at_s, frame in timed if frame.budget is not None]
    yield chart("Budget", budgets, None, "The model has no budgets.")
    yield chart("Power (W)", readings("power_w"), summary["power_cap_w"], "No sensor read the power.")
    yield chart("Temperature (°C)", readings("temp_c"), summary["temp_limit_c"], "No sensor read the temperature.")

    yield "<h2>Layers that ran</h2>"
    names = dict.fromkeys(name for frame in frames for name in frame.route)
    rows = {name: [(at_s, frame.route.get(name, 0)) for at_s, frame in timed] for name in names}
    if not rows:
        yield _paragraph("The model makes no decisions.")
        return
    yield route_map("Layers that ran", rows, dict(zip(starts_s, [*starts_s[1:], span_s], strict=True)), span_s)
    yield _paragraph("Filled where a gate opened. A loop, a switch or a pruning is shaded by its count, index or size.")


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "".join([row("th", table.columns), *(row("td", cells) for cells in table.rows)])
    return f'<div class="table"><table>{rows}</table></div>' + (_paragraph(table.note) if table.note else "")
