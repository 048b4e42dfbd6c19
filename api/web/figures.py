"""Charts, as the figures that plotly draws.

A colour is the name of a CSS variable, which the browser fills in for its theme. plotly reads tags in any
text and placeholders in a template, so users' text goes through `escaped`, and never into a template.
"""

import html
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from textwrap import wrap
from typing import Any

from shoal.api.formats import short_id
from shoal.api.web.marks import Mark, in_rows
from shoal.service.history.downsampling import Curve
from shoal.service.history.timelines import WorkPeriod
from shoal.text import node_name
from shoal.wire import Event, Unit

Figure = dict[str, Any]

SERIES_COLOURS = 8
EVENT_MARKERS = {
    "joined": ("triangle-up", "--good"),
    "retired": ("triangle-down", "--muted"),
    "paused": ("square", "--muted"),
    "notice": ("diamond", "--warn"),
    "lost": ("x", "--bad"),
    "restored": ("triangle-left", "--accent"),
    "skipped": ("circle", "--warn"),
    "differed": ("star", "--warn"),
}
"""The kinds of event that are marked on a curve, with the symbol and colour of each."""

_FEW_POINTS = 30
_BEST_FEW = 5
_ROW = 0.06
"""The part of a chart's height that a row of marks takes."""
_MOST_ROWS = 8


@dataclass(frozen=True)
class Series:
    """A named curve on a chart. A trial that was `stopped` early is dotted, and ends in a cross."""

    name: str
    curve: Curve
    colour: str
    stopped: bool = False
    unit: Unit = "samples"


def series_colour(index: int) -> str:
    return f"--series-{index % SERIES_COLOURS}"


def rank_colour(rank: int | None) -> str:
    """A trial's colour. The best few trials of a search stand out from the rest."""
    return series_colour(rank - 1) if rank and rank <= _BEST_FEW else "--faint"


def escaped(text: str) -> str:
    return html.escape(text, quote=False)


def curves(series: Sequence[Series], events: Sequence[Event] = ()) -> Figure:
    """Metrics by position. The events, and values that are not finite, are marked along the top."""
    data = [trace for one in series for trace in _series_traces(one)]
    marks = [*map(_event_mark, reversed(events)), *(mark for one in series for mark in _gaps(one))]
    positions = [mark.position for mark in marks] + [at for one in series for at in one.curve.samples]
    placed = in_rows(marks, max(positions, default=0) - min(positions, default=0))
    if placed:
        data.append(_along_top(placed))
    rows = 1 + max((row for _, row in placed), default=0)
    top = 1 - _ROW * min(rows, _MOST_ROWS)
    units = " or ".join(sorted({one.unit for one in series}))
    layout = {
        "xaxis": {"title": {"text": units or "samples"}, "rangemode": "nonnegative"},
        "yaxis": {"domain": [0, top - 0.02]},
        "yaxis2": {"domain": [top, 1], "visible": False, "range": [-0.5, rows - 0.5], "fixedrange": True},
        "shapes": [_vertical_line(event.samples, EVENT_MARKERS[event.kind][1], top) for event in events],
    }
    return {"data": data, "layout": layout}


def workers(periods: Sequence[WorkPeriod]) -> Figure:
    """Blocks over time, stacked so that their height is the job's workers, and coloured by node."""
    now = time.time()
    spans = [(period.began_at, period.ended_at or now, period) for period in periods if period.began_at]
    boxes: list[_Box] = []
    latest: dict[str, _Box] = {}
    for start, end in pairwise(sorted({at for began, ended, _ in spans for at in (began, ended)})):
        floor = 0
        for period in (period for began, ended, period in spans if began <= start < ended):
            if period.block not in latest or latest[period.block].floor != floor:
                latest[period.block] = _Box(period, floor, start, end)
                boxes.append(latest[period.block])
            latest[period.block].end = end
            floor += len(period.nodes)

    by_node = defaultdict(list)
    for box in boxes:
        names = (node_name(short_id(node), box.period.hosts.get(node)) for node in box.period.nodes)
        by_node[", ".join(dict.fromkeys(names))].append(box)
    most = max((box.floor + len(box.period.nodes) for box in boxes), default=1)
    layout = {
        "barmode": "overlay",
        "showlegend": len(by_node) <= SERIES_COLOURS,
        "uniformtext": {"mode": "hide", "minsize": 11},
        "xaxis": {"type": "date"},
        "yaxis": {"rangemode": "tozero", "dtick": math.ceil(most / 4), "title": {"text": "workers"}},
    }
    traces = [_bars(node, own, series_colour(index)) for index, (node, own) in enumerate(by_node.items())]
    return {"data": sorted(traces, key=lambda trace: trace["name"]), "layout": layout}


def tenant_use(use: Sequence[tuple[float, float]], limits: Mapping[str, float | None]) -> Figure:
    """What a tenant held, under lines for its `guarantee` and `ceiling` as they are now."""
    times_ms = [at * 1000 for at, _ in use]
    held = {
        "name": "in use",
        "x": times_ms,
        "y": [amount for _, amount in use],
        "mode": "lines",
        "line": {"color": "--accent", "width": 1.5},
        "fill": "tozeroy",
        "fillcolor": "--accent-wash",
    }
    styles = {"guarantee": {"color": "--good", "dash": "dash"}, "ceiling": {"color": "--bad", "dash": "dot"}}
    lines = [
        {"name": f"{name} now", "x": [times_ms[0], times_ms[-1]], "y": [amount] * 2, "mode": "lines"}
        | {"line": styles[name] | {"width": 1.5}}
        for name, amount in limits.items()
        if amount is not None
    ]
    top = max(1, *(amount for _, amount in use), *(amount or 0 for amount in limits.values()))
    layout = {"showlegend": True, "xaxis": {"type": "date"}, "yaxis": {"range": [0, 1.1 * top]}}
    return {"data": [held, *lines], "layout": layout}


def _series_traces(series: Series) -> list[Figure]:
    samples, name = series.curve.samples, escaped(series.name)
    values = [value if math.isfinite(value) else None for value in series.curve.values]
    position = "step %{x:,}" if series.unit == "steps" else "%{x:,} samples"
    shared = {"name": name, "hovertemplate": "<b>%{y:.7~g}</b> at " + position}
    traces: list[Figure] = [
        shared
        | {"x": samples, "y": values, "mode": "lines+markers" if len(samples) <= _FEW_POINTS else "lines"}
        | {"line": {"color": series.colour, "width": 1.75, "dash": "dot" if series.stopped else "solid"}}
        | {"marker": {"size": 4}}
    ]
    if series.stopped:
        cross = {"symbol": "x", "size": 9, "color": series.colour}
        traces.append(shared | {"x": samples[-1:], "y": values[-1:], "mode": "markers", "marker": cross})
    return traces


def _event_mark(event: Event) -> Mark:
    text = "<br>".join(map(escaped, wrap(event.message, 48)))
    return Mark(event.samples, text, *EVENT_MARKERS[event.kind])


def _gaps(series: Series) -> list[Mark]:
    points, text = zip(series.curve.samples, series.curve.values, strict=True), escaped(series.name)
    return [
        Mark(at, f"{text} is not finite", "circle-open", "--bad")
        for at, value in points
        if not math.isfinite(value)
    ]


def _along_top(placed: Sequence[tuple[Mark, int]]) -> Figure:
    marks, rows = zip(*placed, strict=True)
    symbols, colours = [mark.symbol for mark in marks], [mark.colour for mark in marks]
    return {
        "x": [mark.position for mark in marks],
        "y": rows,
        "yaxis": "y2",
        "mode": "markers",
        "marker": {"symbol": symbols, "color": colours, "size": 9},
        "hovertext": [mark.text for mark in marks],
        "hoverinfo": "text",
        "cliponaxis": False,
    }


def _vertical_line(samples: int, colour: str, top: float) -> Figure:
    ends = {"x0": samples, "x1": samples, "yref": "paper", "y0": 0, "y1": top}
    line = {"color": colour, "width": 1, "dash": "dot"}
    return {"type": "line", **ends, "layer": "below", "opacity": 0.6, "line": line}


@dataclass
class _Box:
    """A part of a work period in which the blocks below it stayed the same."""

    period: WorkPeriod
    floor: int
    start: float
    end: float


def _bars(node: str, boxes: Sequence[_Box], colour: str) -> Figure:
    return {
        "type": "bar",
        "orientation": "h",
        "name": escaped(node),
        "base": [box.start * 1000 for box in boxes],
        "x": [(box.end - box.start) * 1000 for box in boxes],
        "y": [box.floor + len(box.period.nodes) / 2 for box in boxes],
        "width": [len(box.period.nodes) for box in boxes],
        "text": [box.period.block for box in boxes],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "textfont": {"color": "--surface"},
        "hovertext": [f"{box.period.block}: {len(box.period.nodes)} on {escaped(node)}" for box in boxes],
        "hoverinfo": "text",
        "marker": {"color": colour, "line": {"color": "--surface", "width": 1}},
    }
