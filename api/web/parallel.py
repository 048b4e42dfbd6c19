"""Parallel coordinates, from plain lines: plotly's own need WebGL, and `eval`, which the pages forbid."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.api.formats import format_among, shortened
from shoal.api.leaderboard import Leaderboard, format_settings_among
from shoal.api.web.figures import Figure, escaped, rank_colour
from shoal.search_space import Variable

_MOST_TICKS = 8
_LONGEST_LABEL = 16
"""So many characters fit between two axes. `pages.css` keeps the axes far enough apart."""
_MOST_TITLE_LINES = 4
_ABSENT = -0.12
"""The height of a trial on the axis of a variable that it does not have."""


@dataclass(frozen=True)
class _Axis:
    height: Callable[[Any], float]
    """Where a value lies, from 0 at the bottom to 1 at the top."""
    ticks: dict[float, str]


def coordinates(board: Leaderboard, metric: str) -> Figure:
    """An axis for each variable and one for the metric; a line for each trial with a value."""
    columns = board.space.columns
    drawn = [(one, board.cells[one.number]) for one in reversed(board.trials) if one.value is not None]
    values = [trial.value for trial in board.trials if trial.value is not None] or [0]
    axes = []
    for name in columns:
        seen = [cells[name] for _, cells in drawn if name in cells]
        axes.append(_axis([one for one in board.space.variables if one.name == name], seen))
        if len(seen) < len(drawn):
            axes[-1].ticks[_ABSENT] = "unused"
    axes.append(_scale(min(values), max(values)))
    titles = [*(name.removeprefix("params.") for name in columns), metric]
    lines = []
    for trial, cells in drawn:
        point = [(name in cells, cells.get(name)) for name in columns] + [(True, trial.value)]
        texts = [*(board.setting(trial, name) for name in columns), board.format_value(trial.value or 0)]
        described = [
            shortened(f"{title}: {text}", 80) for title, text in zip(titles, texts, strict=True) if text
        ]
        lines.append(
            {
                "x": list(range(len(axes))),
                "y": [
                    axis.height(at) if has else _ABSENT for axis, (has, at) in zip(axes, point, strict=True)
                ],
                "mode": "lines+markers",
                "marker": {"size": 5},
                "line": {"color": rank_colour(trial.rank), "width": 1.75}
                | {"dash": "dot" if trial.stopped_early else "solid"},
                "hovertext": "<br>".join([f"<b>trial {trial.number}</b>", *map(escaped, described)]),
                "hoverinfo": "text",
            }
        )
    return {"data": lines, "layout": _layout(axes, titles)}


def _layout(axes: Sequence[_Axis], titles: Sequence[str]) -> Figure:
    """Each axis has its labels to its left, in a strip of its own."""
    beside = {"showarrow": False, "bgcolor": "--surface", "xanchor": "right", "xshift": -5}
    labels = [
        {"x": x, "y": y, "text": escaped(text)} | beside
        for x, axis in enumerate(axes)
        for y, text in axis.ticks.items()
    ]
    lowest = min(0, *(y for axis in axes for y in axis.ticks))
    titled = {"tickvals": list(range(len(axes))), "ticktext": list(map(_wrapped, titles)), "tickangle": 0}
    grid = {"showgrid": True, "gridcolor": "--muted", "showline": False, "fixedrange": True}
    return {
        "margin": {"l": 0, "r": 0},
        "xaxis": titled | grid | {"range": [-1, len(axes) - 0.5]},
        "yaxis": {"visible": False, "range": [lowest - 0.06, 1.06]},
        "annotations": labels,
    }


def _wrapped(title: str) -> str:
    """Breaks a title into lines, after a separator where there is one."""
    line = rf".{{1,{_LONGEST_LABEL}}}$|.{{6,{_LONGEST_LABEL - 1}}}[._/ -]|.{{{_LONGEST_LABEL}}}"
    lines = re.findall(line, shortened(title, _LONGEST_LABEL * (_MOST_TITLE_LINES - 1)), re.DOTALL)
    return "<br>".join(map(escaped, lines))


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
    if ranges and all(map(_is_number, numbers)):
        is_log = min(numbers) > 0 and any(one.loguniform for one in ranges)
        return _scale(min(numbers), max(numbers), is_log=is_log)
    # Numbers ascend, however they were listed. Other values lie below them, in the listed order.
    values: list[Any] = [*listed, *seen]
    values.sort(key=lambda value: value if _is_number(value) else -math.inf)
    written = format_settings_among(values)
    names = list(dict.fromkeys(map(written, values))) or [""]
    heights = {name: (index + 0.5) / len(names) for index, name in enumerate(names)}
    labelled = names[:: math.ceil(len(names) / _MOST_TICKS)]
    ticks = {heights[name]: label for name, label in zip(labelled, _labels(labelled), strict=True)}
    return _Axis(lambda value: heights[written(value)], ticks)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _labels(names: list[str]) -> list[str]:
    """Short forms of different names that differ too. A long name is shown where it parts from the others."""
    labels = []
    for name in names:
        shared = max((_shared_length(name, other) for other in names if other != name), default=0)
        start = min(shared - _LONGEST_LABEL // 2, len(name) - _LONGEST_LABEL + 1)
        label = name if shared < _LONGEST_LABEL - 1 or len(name) <= _LONGEST_LABEL else f"…{name[start:]}"
        labels.append(label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…")
    if len(set(labels)) < len(labels):  # They differ in several places that lie far apart.
        return [f"{number}: {label[:-3]}" for number, label in enumerate(labels, 1)]
    return labels


def _shared_length(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (left, right) in pairs if left != right), min(len(one), len(other)))


def _scale(low: float, high: float, *, is_log: bool = False) -> _Axis:
    written = format_among([low, middle := math.sqrt(low * high) if is_log else (low + high) / 2, high])
    if low == high:
        return _Axis(lambda _: 0.5, {0.5: written(low)})
    place: Callable[[float], float] = math.log if is_log else float
    ticks = {0: written(low), 0.5: written(middle), 1: written(high)}
    return _Axis(lambda value: (place(value) - place(low)) / (place(high) - place(low)), ticks)
