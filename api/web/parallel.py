"""Parallel coordinates, from plain lines: plotly's own need WebGL, and `eval`, which the pages forbid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.api.web.figures import Figure, escaped, rank_colour
from shoal.api.web.rendering import format_number, format_setting
from shoal.search_space import Space, Variable
from shoal.search_spec import Search
from shoal.search_wire import Trial

_MOST_TICKS = 8
_ABSENT = -0.12
"""The height of a trial on the axis of a variable that it does not have."""


@dataclass(frozen=True)
class _Axis:
    height: Callable[[Any], float]
    """Where a value lies, from 0 at the bottom to 1 at the top."""
    ticks: dict[float, str]


def coordinates(search: Search, leaderboard: Sequence[Trial]) -> Figure:
    """An axis for each variable and one for the metric; a line for each trial with a value."""
    space = Space(search)
    drawn = [
        (trial, space.cells(trial.settings)) for trial in reversed(leaderboard) if trial.value is not None
    ]
    values = [trial.value for trial in leaderboard if trial.value is not None] or [0]
    axes = [
        _axis(
            [one for one in space.variables if one.name == name],
            [cells[name] for _, cells in drawn if name in cells],
        )
        for name in space.columns
    ]
    for name, axis in zip(space.columns, axes, strict=True):
        if any(name not in cells for _, cells in drawn):
            axis.ticks[_ABSENT] = "unused"
    axes.append(_scale(min(values), max(values)))
    titles = [*(name.removeprefix("params.") for name in space.columns), search.metric or ""]
    lines = []
    for trial, cells in drawn:
        point = {x: cells[name] for x, name in enumerate(space.columns) if name in cells}
        point[len(axes) - 1] = trial.value
        described = [f"{titles[x]}: {format_setting(value)}" for x, value in point.items()]
        lines.append(
            {
                "x": list(range(len(axes))),
                "y": [axis.height(point[x]) if x in point else _ABSENT for x, axis in enumerate(axes)],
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
    lowest = min(0, *(y for axis in axes for y in axis.ticks))
    titled = {"tickvals": list(range(len(axes))), "ticktext": [escaped(title[:24]) for title in titles]}
    layout = {
        "margin": {"l": 0, "r": 0},
        "xaxis": titled | {"showgrid": True, "gridcolor": "--muted", "showline": False, "fixedrange": True},
        "yaxis": {"visible": False, "range": [lowest - 0.06, 1.06]},
        "annotations": labels,
    }
    return {"data": lines, "layout": layout}


def _axis(variables: list[Variable], seen: list[Any]) -> _Axis:
    """For the variables that share a name, each under another choice. Trials have had the `seen` values."""
    listed = [
        one.label(index)
        for one in variables
        for index in range(len(one.listed))
        if () not in one.inner.get(index, {})
    ]
    ranges = [one.dimension for one in variables if not one.listed]
    numbers: list[Any] = [*listed, *(bound for one in ranges for bound in one.bounds)]
    if ranges and all(type(value) in (int, float) for value in numbers):
        is_log = min(numbers) > 0 and any(one.loguniform for one in ranges)
        return _scale(min(numbers), max(numbers), is_log=is_log)
    names = list(dict.fromkeys(map(format_setting, [*listed, *seen]))) or [""]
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
