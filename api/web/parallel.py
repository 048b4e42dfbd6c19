"""Parallel coordinates, from plain lines: plotly's own need WebGL, and `eval`, which the pages forbid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.api.web.figures import Figure, escaped, rank_colour
from shoal.api.web.rendering import format_number, format_setting
from shoal.search_spec import Dimension, Search
from shoal.search_wire import Trial

_MOST_TICKS = 8


@dataclass(frozen=True)
class _Axis:
    height: Callable[[Any], float]
    """Where a value lies, from 0 at the bottom to 1 at the top."""
    ticks: dict[float, str]


def coordinates(search: Search, leaderboard: Sequence[Trial]) -> Figure:
    """An axis for each field of the space and one for the metric; a line for each trial with a value."""
    scores = [(trial, trial.value) for trial in reversed(leaderboard) if trial.value is not None]
    values = [value for _, value in scores] or [0]
    axes = [*map(_axis, search.space.values()), _scale(min(values), max(values))]
    titles = [*(field.removeprefix("params.") for field in search.space), search.metric]
    lines = []
    for trial, value in scores:
        point = [*(trial.settings[field] for field in search.space), value]
        described = [f"{title}: {format_setting(one)}" for title, one in zip(titles, point, strict=True)]
        lines.append(
            {
                "x": list(range(len(axes))),
                "y": [axis.height(one) for axis, one in zip(axes, point, strict=True)],
                "mode": "lines+markers",
                "marker": {"size": 5},
                "line": {"color": rank_colour(trial.rank), "width": 1.75}
                | {"dash": "dot" if trial.stopped_early else "solid"},
                "hovertext": "<br>".join([f"<b>trial {trial.number}</b>", *map(escaped, described)]),
                "hoverinfo": "text",
            }
        )
    labels = [
        {"x": x, "y": y, "text": escaped(text[:16]), "showarrow": False, "bgcolor": "--surface"}
        | ({"xanchor": "left", "xshift": 5} if axis is axes[-1] else {"xanchor": "right", "xshift": -5})
        for x, axis in enumerate(axes)
        for y, text in axis.ticks.items()
    ]
    titled = {"tickvals": list(range(len(axes))), "ticktext": [escaped(title[:24]) for title in titles]}
    layout = {
        "margin": {"l": 0, "r": 0},
        "xaxis": titled | {"showgrid": True, "gridcolor": "--muted", "showline": False, "fixedrange": True},
        "yaxis": {"visible": False, "range": [-0.06, 1.06]},
        "annotations": labels,
    }
    return {"data": lines, "layout": layout}


def _axis(dimension: Dimension) -> _Axis:
    if dimension.values is None:
        low, high = dimension.bounds
        return _scale(low, high, is_log=dimension.loguniform is not None)
    names = list(dict.fromkeys(map(format_setting, dimension.values)))
    heights = {name: (index + 0.5) / len(names) for index, name in enumerate(names)}
    ticks = {heights[name]: name for name in names[:: math.ceil(len(names) / _MOST_TICKS)]}
    return _Axis(lambda value: heights[format_setting(value)], ticks)


def _scale(low: float, high: float, *, is_log: bool = False) -> _Axis:
    if low == high:
        return _Axis(lambda _: 0.5, {0.5: format_number(low)})
    place: Callable[[float], float] = math.log if is_log else float
    middle = math.sqrt(low * high) if is_log else (low + high) / 2
    ticks = {0: format_number(low), 0.5: format_number(middle), 1: format_number(high)}
    return _Axis(lambda value: (place(value) - place(low)) / (place(high) - place(low)), ticks)
