"""A search's space as a list of variables, some of which exist only when others have certain values.

A distribution inside a listed value and a key with `when` both become such a conditional variable.
"""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from pydantic import JsonValue, ValidationError

from shoal.document import Location, dotted
from shoal.errors import Invalid
from shoal.search_spec import KINDS, MAX_VALUES, Dimension, Search, Settings

MAX_VARIABLES = 200

_DRAWN = "*"
"""Stands for a drawn part of a listed value, in tables."""


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    """A dotted field. Variables under different choices may have the same."""
    dimension: Dimension
    conditions: dict["Variable", set[int]]
    """It exists only at points where each of these has one of those coordinates."""
    inner: dict[int, dict[Location, "Variable"]] = field(default_factory=dict)
    """For a listed value, by its index: the variables that are drawn inside it, by their place."""

    def exists_at(self, point: "Point") -> bool:
        return all(point.get(other) in allowed for other, allowed in self.conditions.items())

    def label(self, index: int) -> JsonValue:
        """A listed value without its drawn parts, which have columns of their own.

        `{kind: mlp, width: {integer: [64, 512]}}` is just `mlp`.
        """
        drawn = self.inner.get(index, {})
        value = _replaced(self.listed[index], dict.fromkeys(drawn, _DRAWN))
        if not (self.inner and isinstance(value, dict)):
            return value
        fixed = {key: item for key, item in value.items() if (key,) not in drawn}
        match list(fixed.values()):
            case [str(name)]:
                return name
        return fixed or value

    @property
    def listed(self) -> list[JsonValue]:
        return self.dimension.values or []

    @property
    def options(self) -> Sequence[int] | None:
        """Its coordinates, less those of a choice's repeated values. None if it is continuous."""
        if bounds := self.dimension.integer:
            return range(bounds[0], bounds[1] + 1)
        if self.dimension.grid:
            return range(len(self.listed))
        texts = [canonical(value) for value in self.listed]
        return [index for index, text in enumerate(texts) if texts.index(text) == index] or None


Point = dict[Variable, Any]
"""A coordinate for each variable that exists there: the index of a listed value, or else a number."""


def canonical(value: JsonValue) -> str:
    """A text that two values share only if a script cannot tell them apart. To Python, `0 == False`."""
    return json.dumps(value, sort_keys=True)


def has_nested_distribution(search: Search) -> bool:
    return any(any(_distributions_in(one.values or [])) for one in search.space.values())


class Space:
    """Raises `Invalid` if the search's nested distributions or conditions make no sense."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._by_key: dict[str, Variable] = {}
        self.variables: list[Variable] = []
        """Each comes after those that it depends on."""
        for key in search.space:
            self._add_key(key, ())

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(variable.name for variable in self.variables))

    def points(self, coordinates: Callable[[Variable], Iterable[Any]]) -> Iterator[Point]:
        """Every combination of the given coordinates. A variable that is given none is left out."""

        def extended(point: Point, position: int) -> Iterator[Point]:
            if position == len(self.variables):
                yield point
                return
            variable, is_left_out = self.variables[position], True
            for coordinate in coordinates(variable) if variable.exists_at(point) else ():
                is_left_out = False
                yield from extended(point | {variable: coordinate}, position + 1)
            if is_left_out:
                yield from extended(point, position + 1)

        return extended({}, 0)

    def point(self, coordinate: Callable[[Variable], Any]) -> Point:
        """The point with these coordinates. Only the variables that exist there are asked for."""
        return next(self.points(lambda variable: [coordinate(variable)]))

    def grid(self, most: int) -> list[Point]:
        """The combinations of the grids, up to `most`. Without a grid there is one, which is empty."""
        found = islice(self.points(lambda one: range(len(one.dimension.grid or ()))), most)
        # Tune's order, which searches that are under way have begun in: the first grid varies fastest.
        slowest_first = sorted(range(len(self.variables)), key=str, reverse=True)
        return sorted(found, key=lambda point: [point.get(self.variables[at], 0) for at in slowest_first])

    def settings(self, point: Point) -> Settings:
        variables = {key: self._by_key[key] for key in self._search.space}
        return {key: _value(variable, point) for key, variable in variables.items() if variable in point}

    def locate(self, settings: Settings) -> Point:
        """The point that gives these settings."""
        point: Point = {}
        for key, value in settings.items():
            point |= _coordinates(self._by_key[key], value) or {}
        return point

    def cells(self, settings: Settings) -> Settings:
        """A trial's value in each of the `columns` that it has."""
        point = self.locate(settings)
        # A variable that is the whole of a listed value comes later, and so replaces that value's label.
        return {
            one.name: one.label(point[one]) if one.listed else point[one]
            for one in self.variables
            if one in point
        }

    def _add_key(self, key: str, waiting: tuple[str, ...]) -> Variable:
        if key in waiting:
            raise Invalid(f"search.space: the `when` of {key} depends on itself")
        if key not in self._by_key:
            dimension, conditions = self._search.space[key], {}
            for name, wanted in (dimension.when or {}).items():
                if name not in self._search.space:
                    keys = ", ".join(other for other in self._search.space if other != key)
                    raise Invalid(f"search.space: the `when` of {key} names {name}, not one of: {keys}")
                other = self._add_key(name, (*waiting, key))
                conditions[other] = _wanted_coordinates(other, wanted, key)
            self._by_key[key] = self._add(Variable(key, dimension, conditions))
        return self._by_key[key]

    def _add(self, variable: Variable) -> Variable:
        self.variables.append(variable)
        if len(self.variables) > MAX_VARIABLES or sum(len(one.listed) for one in self.variables) > MAX_VALUES:
            raise Invalid(f"search.space: it has over {MAX_VARIABLES} distributions or {MAX_VALUES} values")
        drawn = [other.name for other in variable.conditions if not other.dimension.grid]
        if variable.dimension.grid and drawn:
            raise Invalid(
                f"search.space: {variable.name} is a grid, but exists only for some draws of {drawn[0]}. "
                "Make both grids, or make it a choice"
            )
        for index, places in enumerate(_distributions_in(variable.listed) if self._search.nested else ()):
            for at, written in places.items():
                name = dotted((variable.name, *at))
                inner = Variable(name, _dimension(name, written), {variable: {index}})
                variable.inner.setdefault(index, {})[at] = self._add(inner)
        return variable


def _dimension(name: str, written: JsonValue) -> Dimension:
    try:
        dimension = Dimension.model_validate(written, strict=True)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        advice = "If the script wants this mapping as it is, set `search.nested: false`"
        raise Invalid(f"search.space: {name}: {cause}. {advice}") from None
    if dimension.when:
        raise Invalid(
            f"search.space: {name}: `when` belongs to a key of the space, not inside a listed value"
        )
    return dimension


def _wanted_coordinates(variable: Variable, wanted: JsonValue, dependent: str) -> set[int]:
    """`wanted` is one of the variable's values, or else a list of them."""
    fault = f"search.space: the `when` of {dependent} wants {variable.name} to be"
    if variable.options is None:
        raise Invalid(f"{fault} an exact value, but it is continuous")
    is_several = isinstance(wanted, list) and wanted and _coordinates(variable, wanted) is None
    coordinates = set()
    for value in wanted if isinstance(wanted, list) and is_several else [wanted]:
        if (found := _coordinates(variable, value)) is None or len(found) > 1:
            raise Invalid(f"{fault} {canonical(value)[:60]}, which is not one of its listed or whole values")
        coordinates.add(found[variable])
    listed = [canonical(value) for value in variable.listed]  # A value may be listed twice.
    return coordinates | {at for at, text in enumerate(listed) if listed.index(text) in coordinates}


def _value(variable: Variable, point: Point) -> JsonValue:
    coordinate = point[variable]
    if not variable.listed:
        return int(coordinate) if variable.dimension.integer else float(coordinate)
    drawn = {at: _value(inner, point) for at, inner in variable.inner.get(coordinate, {}).items()}
    return _replaced(variable.listed[coordinate], drawn)


def _coordinates(variable: Variable, value: JsonValue) -> Point | None:
    """The coordinates at which a variable and those inside it have this value, if there are any."""
    if not variable.listed:
        low, high = variable.dimension.bounds
        number = int if variable.dimension.integer else int | float
        if isinstance(value, bool) or not isinstance(value, number):
            return None
        slack = 0 if variable.dimension.integer else 1e-9 * max(abs(low), abs(high))  # For exp(log(high)).
        return {variable: min(max(value, low), high)} if low - slack <= value <= high + slack else None
    text = canonical(value)
    for index, listed in enumerate(variable.listed):
        inner = variable.inner.get(index, {})
        try:
            parts = {at: _part(value, at) for at in inner}
        except (LookupError, TypeError):
            continue
        if canonical(_replaced(listed, parts)) == text:
            found = [_coordinates(inner[at], part) for at, part in parts.items()]
            if all(found):
                return {variable: index} | {one: at for point in found for one, at in (point or {}).items()}
    return None


def _part(value: Any, at: Location) -> Any:
    for step in at:
        value = value[step]
    return value


def _replaced(value: JsonValue, parts: dict[Location, JsonValue]) -> JsonValue:
    if not parts or () in parts:
        return parts.get((), value)
    value = copy.deepcopy(value)
    for at, part in parts.items():
        _part(value, at[:-1])[at[-1]] = part
    return value


def _distributions_in(listed: list[JsonValue]) -> list[dict[Location, JsonValue]]:
    """For each listed value, the mappings inside it that stand for distributions, by their place."""
    found = [dict(_named_lists(value, ())) for value in listed]
    # Beside `{normal: [0, 1]}`, for example, `{uniform: [0, 1]}` is the script's own vocabulary.
    own = {at for places in found for at, mapping in places.items() if not mapping.keys() & set(KINDS)}
    return [
        {at: mapping for at, mapping in places.items() if at not in own and _is_distribution(mapping, at)}
        for places in found
    ]


def _named_lists(value: JsonValue, at: Location) -> Iterator[tuple[Location, dict[str, JsonValue]]]:
    """Each mapping of one name to a list. What lies inside a distribution is left to its own variable."""
    if isinstance(value, dict) and [type(item) for key, item in value.items() if key != "when"] == [list]:
        yield at, value
        if _is_distribution(value, at):
            return
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_lists(item, (*at, step))


def _is_distribution(mapping: dict[str, Any], at: Location) -> bool:
    kind, arguments = next(item for item in mapping.items() if item[0] != "when")
    if kind == "grid":
        # `{grid: [4, 4]}` is a shape, and so is `{choice: [{grid: [4, 8]}, {grid: [8, 16]}]}`.
        return bool(at) and len(set(map(canonical, arguments))) == len(arguments)
    is_range = len(arguments) == 2 and all(type(bound) in (int, float) for bound in arguments)
    return kind == "choice" or (kind in KINDS and is_range)
