"""The search spec: a job spec, with a space to try, a metric to judge by and a budget."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from shoal.spec import JobSpec, Mode
from shoal.spec_fields import Count, Label, Seconds, Section

MAX_TRIALS = 1000
MAX_VALUES = 500
DEFAULT_TRIALS = 16
KINDS = ("choice", "grid", "uniform", "loguniform", "integer")
SEED = "params.seed"
"""The field in which the repeats of a setting differ."""

Settings = dict[str, JsonValue]
"""One point of a space: a value for each of its keys that exists there."""

TrialCount = Annotated[int, Field(ge=1, le=MAX_TRIALS)]
WorkerHours = Annotated[float, Field(gt=0, le=10**9)]
_Values = Annotated[list[JsonValue], Field(min_length=1, max_length=MAX_VALUES)]
_Bound = Annotated[float, Field(ge=-1e100, le=1e100)]
_WholeBound = Annotated[int, Field(ge=-(10**15), le=10**15)]


def _optional(description: str, default: Any = None, **limits: Any) -> Any:
    """A field that is left out of dumps at its default, since release 0.1.0 refuses unknown ones."""
    return Field(default, description=description, exclude_if=lambda value: value == default, **limits)


class Dimension(Section):
    """The values that one field may take. Give exactly one kind."""

    choice: _Values | None = _optional("One of these.")
    grid: _Values | None = _optional("Each of these, crossed with every other grid.")
    uniform: list[_Bound] | None = _optional("A number between two bounds.")
    loguniform: list[_Bound] | None = _optional("A number between two bounds, uniform in its logarithm.")
    integer: list[_WholeBound] | None = _optional("A whole number between two bounds, both included.")
    when: dict[Label, JsonValue] | None = _optional(
        "It is drawn only if each of these other keys of the space has this value, or one of a list."
    )

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, data: Any) -> Any:
        given = [kind for kind in KINDS if isinstance(data, dict) and data.get(kind) is not None]
        if not isinstance(data, cls) and len(given) != 1:
            raise ValueError(f"give one of {', '.join(KINDS)}, as in {{choice: [32, 64]}}")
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


class Search(Section):
    """What to vary, what to judge by, and when to end. The first budget to run out ends the search."""

    metric: Label | None = Field(
        None, description="`loss`, or a name that the script reports. Without one, a grid is a job array."
    )
    mode: Mode = "min"
    rank_by: Literal["last", "best"] | None = _optional(
        "Which of a trial's values ranks it. By default the last, or the one that `checkpoints.best` kept."
    )
    space: dict[Label, Dimension] = Field(
        min_length=1, max_length=50, description="By dotted field of the spec, such as `params.lr`."
    )
    nested: bool | None = _optional(
        "Whether a distribution inside a listed value is drawn. It is set at submission if there is one."
    )
    trials: TrialCount | None = Field(
        None,
        description="How many settings to try. Defaults to the size of the grid; or else to 16, "
        "or to the points of a smaller space.",
    )
    repeats: int = _optional("The trials of each setting, which differ in `params.seed`.", 1, ge=1, le=100)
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
        if self.metric is None:
            if not all(one.grid for one in dimensions):
                raise ValueError("give a metric. Only a plain grid can do without, as a job array")
            for name in ("mode", "rank_by", "target", "early_stopping"):
                if getattr(self, name) not in (Search.model_fields[name].default, "none"):
                    raise ValueError(f"{name} needs a metric")
        if self.repeats > 1 and self.target is not None:
            raise ValueError("one lucky seed could reach a target, so it cannot go with repeats")
        if self.repeats > 1 and SEED in self.space:
            raise ValueError(f"repeats sets {SEED}, so the space cannot vary it")
        return self

    def score(self, value: float) -> float:
        """The value, signed so that higher is better."""
        return value if self.mode == "max" else -value

    def setting_of(self, trial: int) -> int:
        """The number of the setting that a trial tries. Both count from 1."""
        return (trial - 1) // self.repeats + 1

    @property
    def setting_count(self) -> int:
        """Submission fills `trials` in if the space has conditions or nesting."""
        return self.trials or self._grid_size or DEFAULT_TRIALS

    @property
    def trial_count(self) -> int:
        return self.setting_count * self.repeats

    @property
    def _grid_size(self) -> int | None:
        sizes = [len(one.grid) for one in self.space.values() if one.grid]
        return math.prod(sizes) if sizes else None


class SearchSpec(JobSpec):
    """A search. All but its `search` section is what its trials have in common."""

    search: Search
