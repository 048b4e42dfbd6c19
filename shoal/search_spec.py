"""The search spec: a job spec, with a space to try, a metric to judge by and a budget."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from shoal.spec import Count, Goal, JobSpec, Label, Seconds, Section

MAX_TRIALS = 1000
MAX_VALUES = 500
DEFAULT_TRIALS = 16

Settings = dict[str, JsonValue]
"""One point of a space: a value for each of its fields."""

TrialCount = Annotated[int, Field(ge=1, le=MAX_TRIALS)]
WorkerHours = Annotated[float, Field(gt=0, le=10**9)]
_Values = Annotated[list[JsonValue], Field(min_length=1, max_length=MAX_VALUES)]
_Bound = Annotated[float, Field(ge=-1e100, le=1e100)]
_WholeBound = Annotated[int, Field(ge=-(10**15), le=10**15)]


def _kind(description: str) -> Any:
    return Field(None, description=description, exclude_if=lambda value: value is None)


class Dimension(Section):
    """The values that one field may take. Give exactly one kind."""

    choice: _Values | None = _kind("One of these.")
    grid: _Values | None = _kind("Each of these, crossed with every other grid.")
    uniform: list[_Bound] | None = _kind("A number between two bounds.")
    loguniform: list[_Bound] | None = _kind("A number between two bounds, uniform in its logarithm.")
    integer: list[_WholeBound] | None = _kind("A whole number between two bounds, both included.")

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, data: Any) -> Any:
        given = [kind for kind in cls.model_fields if isinstance(data, dict) and data.get(kind) is not None]
        if not isinstance(data, cls) and len(given) != 1:
            raise ValueError(f"give one of {', '.join(cls.model_fields)}, as in {{choice: [32, 64]}}")
        return data

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.values is None and (len(self.bounds) != 2 or self.bounds[0] >= self.bounds[1]):
            raise ValueError("give two bounds, the lower first")
        if self.loguniform and self.loguniform[0] <= 0:
            raise ValueError("the bounds of loguniform must be above 0")
        return self

    @property
    def values(self) -> list[JsonValue] | None:
        return self.choice or self.grid

    @property
    def bounds(self) -> list[float]:
        return list(self.uniform or self.loguniform or self.integer or ())


class Search(Goal):
    """What to vary, what to judge by, and when to end. The first budget to run out ends the search."""

    space: dict[Label, Dimension] = Field(
        min_length=1, max_length=50, description="By dotted field of the spec, such as `params.lr`."
    )
    trials: TrialCount | None = Field(
        None,
        description="Defaults to the size of the grid; or else to 16, or to the points of a smaller space.",
    )
    worker_hours: WorkerHours | None = Field(None, description="The budget of all trials together.")
    time_s: Seconds | None = Field(
        None, description="The time limit, from the first trial's start and without pauses."
    )
    target: float | None = Field(None, description="The value that is good enough.")
    parallel: int | None = Field(
        None, ge=1, le=100, description="The most trials at once. By default as many as fit, up to 16."
    )
    searcher: Literal["random", "tpe"] = "random"
    seed: int = Field(0, ge=0, lt=2**31, description="The searcher's random seed.")
    early_stopping: Literal["asha", "median", "none"] = "asha"
    grace_epochs: float = Field(
        1, ge=1e-3, le=10**9, description="The epochs before a trial is first judged."
    )
    grace_samples: Count | None = Field(None, description="Counts in samples, in place of `grace_epochs`.")
    reduction_factor: int = Field(4, ge=2, le=100, description="ASHA lets one in this many pass each rung.")

    @model_validator(mode="after")
    def _can_be_searched(self) -> Self:
        dimensions = self.space.values()
        if sum(len(one.values or ()) for one in dimensions) > MAX_VALUES:
            raise ValueError(f"the space lists more than {MAX_VALUES} values")
        if self._grid_size is None:
            return self
        if self.searcher == "tpe":
            raise ValueError("tpe cannot cover a grid: use choice, or the random searcher")
        if self._grid_size > (most := self.trials or MAX_TRIALS):
            raise ValueError(f"the grid has {self._grid_size} points, and at most {most} trials may run")
        if self.trial_count > self._grid_size and all(one.grid for one in dimensions):
            raise ValueError(f"the grid has only {self._grid_size} points for {self.trials} trials")
        return self

    @property
    def trial_count(self) -> int:
        return self.trials or self._grid_size or DEFAULT_TRIALS

    @property
    def _grid_size(self) -> int | None:
        sizes = [len(one.grid) for one in self.space.values() if one.grid]
        return math.prod(sizes) if sizes else None


class SearchSpec(JobSpec):
    """A search. All but its `search` section is what its trials have in common."""

    search: Search
