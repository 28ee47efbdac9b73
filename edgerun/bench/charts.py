"""Inline SVG charts over a shared time axis. Their size does not grow with the number of frames."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape

Points = Sequence[tuple[float, float]]  # seconds and a value

_LEFT_PX, _PLOT_PX, _RIGHT_PX = 170, 760, 20
_TOP_PX, _HEIGHT_PX, _AXIS_PX = 10, 130, 26
_ROW_PX = 14
_LABEL_CHARACTERS = 26
_MOST_DOTS = 200
_MAP_CELL_PX = 2


def line_chart(label: str, points: Points, span_s: float, limit: float | None = None) -> str:
    """Each pixel column keeps its lowest and highest value, so that no spike is lost."""
    peak = max(value for _, value in points)
    # A far limit would flatten the line.
    limit = limit if limit and limit <= 4 * peak else None
    ticks = _ticks(min(0, *(value for _, value in points)), max(peak, limit or 0))

    def y(value: float) -> str:
        return f"{_TOP_PX + _HEIGHT_PX * (ticks[-1] - value) / (ticks[-1] - ticks[0]):.1f}"

    def rule(value: float, kind: str) -> str:
        return f'<path class="{kind}" d="M{_LEFT_PX} {y(value)}h{_PLOT_PX}"/>'

    parts = [rule(tick, "grid") + _label(f"{tick:g}", y(tick)) for tick in ticks]
    corners = [
        (_LEFT_PX + column, y(value))
        for column, values in _columns(points, span_s, 1)
        for value in sorted({min(values), max(values)}, key=values.index)
    ]
    parts.append(f'<polyline class="line" points="{" ".join(f"{x},{height}" for x, height in corners)}"/>')
    if len(points) <= _MOST_DOTS:
        parts += [f'<circle class="mark" cx="{x}" cy="{height}" r="2"/>' for x, height in corners]
    if limit:
        parts.append(rule(limit, "limit"))
    return _svg(label, parts, _HEIGHT_PX, span_s)


def route_map(label: str, rows: Mapping[str, Points], ends_s: Mapping[float, float], span_s: float) -> str:
    """A row for each decision, shaded by its value over its largest. `ends_s` maps a frame's start to its end."""
    parts = []
    for row, (name, points) in enumerate(rows.items()):
        top_px, largest = _TOP_PX + row * _ROW_PX, max(value for _, value in points) or 1
        parts.append(_label(name, str(top_px + _ROW_PX // 2)))
        parts.append(f'<rect class="empty" x="{_LEFT_PX}" y="{top_px}" width="{_PLOT_PX}" height="{_ROW_PX - 2}"/>')
        cells: dict[int, list[float]] = defaultdict(list)
        for start_s, value in points:
            first, last = (_column(time_s, span_s, _MAP_CELL_PX) for time_s in (start_s, ends_s[start_s]))
            for column in range(first, max(last, first + 1), _MAP_CELL_PX):
                cells[column].append(value / largest)
        shades = (round(statistics.fmean(cells.get(column, [0])), 1) for column in range(0, _PLOT_PX, _MAP_CELL_PX))
        left_px = _LEFT_PX
        for shade, run in itertools.groupby(shades):
            width_px = _MAP_CELL_PX * len(list(run))
            if shade:
                box = f'x="{left_px}" y="{top_px}" width="{width_px}" height="{_ROW_PX - 2}"'
                parts.append(f'<rect class="mark" {box} opacity="{shade}"/>')
            left_px += width_px
    return _svg(label, parts, len(rows) * _ROW_PX, span_s)


def _column(time_s: float, span_s: float, width_px: int) -> int:
    return int(time_s / span_s * _PLOT_PX) // width_px * width_px


def _columns(points: Points, span_s: float, width_px: int) -> Iterator[tuple[int, list[float]]]:
    for column, group in itertools.groupby(points, lambda point: _column(point[0], span_s, width_px)):
        yield column, [value for _, value in group]


def _ticks(low: float, high: float) -> list[float]:
    """About five round values that cover the range."""
    high = high if high > low else low + 1
    magnitude = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * 5.001 >= high - low)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _label(text: str, y: str) -> str:
    shown = text if len(text) <= _LABEL_CHARACTERS else f"…{text[1 - _LABEL_CHARACTERS :]}"
    return f'<text class="row" x="{_LEFT_PX - 8}" y="{y}">{escape(shown)}<title>{escape(text)}</title></text>'


def _svg(label: str, parts: list[str], height_px: int, span_s: float) -> str:
    baseline_px = _TOP_PX + height_px + 18
    axis = [
        f'<text class="time" x="{_LEFT_PX + _PLOT_PX * tick / span_s:.0f}" y="{baseline_px}">{tick:g} s</text>'
        for tick in _ticks(0, span_s)
        if tick <= span_s
    ]
    size = f"{_LEFT_PX + _PLOT_PX + _RIGHT_PX} {_TOP_PX + height_px + _AXIS_PX}"
    return f'<svg role="img" aria-label="{escape(label)}" viewBox="0 0 {size}">{"".join(parts + axis)}</svg>'
