"""The `sync` section of a job's spec: how its workers average."""

from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator, model_validator
from pydantic_core import PydanticKnownError
from pydantic_core.core_schema import ErrorType

from shoal.spec_fields import Count, Section

TransportName = Literal["gloo", "nccl"]
Compression = Literal["none", "bf16", "qsgd8", "qsgd4", "terngrad", "onebit", "topk", "powersgd"]
FINE_COMPRESSIONS = ("none", "bf16", "qsgd8")
"""Those for fragments. A fragment holds a whole round's change, in which a coarser one loses a period's."""
_LEFT_TO_AUTO = ("overlap", "compression")
"""A client of release 0.1.0 could list no jobs if one had `auto` in these. It ignores a new field."""


def _with_one_error(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """For a number or a switch that may also be a word, where pydantic would give an error for each."""
    try:
        return handler(value)
    except ValidationError as error:
        first, for_word = error.errors()
    if isinstance(value, str) and first["type"] == "int_type":
        raise ValueError(f"should be a whole number or {for_word['ctx']['expected']}, not {value[:60]!r}")
    raise PydanticKnownError(cast(ErrorType, first["type"]), first.get("ctx"))


_ONE_ERROR = WrapValidator(_with_one_error)


def _is_auto(value: object) -> bool:
    return value == "auto"


class Sync(Section):
    """How workers average, by hierarchical local SGD. Periods of 1 and 1 are exact synchronous training."""

    local_steps: Count = Field(1, description="H: steps between averages in a block.")
    block_rounds: Count = Field(1, description="H_b: block averages between global averages.")
    warmup: float = Field(0, ge=0, le=1, description="The share of all samples trained exactly, first.")
    overlap: Annotated[bool | Literal["auto"], _ONE_ERROR] = Field(
        False, description="Train on while the global average travels.", exclude_if=_is_auto
    )
    fragments: Annotated[Annotated[int, Field(ge=1, le=1024)] | Literal["auto"], _ONE_ERROR] | None = Field(
        None,
        description="Average the weights in this many staggered parts, each while training goes on.",
        exclude_if=lambda fragments: fragments is None,
    )
    outer: Literal["average", "bmuf", "diloco"] = Field(
        "average", description="How the mean delta moves the anchor."
    )
    auto: bool = Field(False, description="Lengthen the periods until averaging costs only a few percent.")
    qsr_alpha: float | None = Field(
        None, gt=0, description="Lengthen a round to (this / learning rate)² steps."
    )
    max_period: Count = Field(
        256, ge=2, description="The most steps that `auto`, `qsr_alpha` or `fragments` may put in a round."
    )
    balance: bool | None = Field(
        None,
        description="Deal a slow block fewer of a round's steps. By default on, unless the job has "
        "a fixed size and fixed periods, so that such a run repeats exactly.",
        exclude_if=lambda balance: balance is None,  # Older clients and replicas refuse a null here.
    )
    compression: Literal[Compression, "auto"] = Field(
        "none", description="How deltas are packed between blocks.", exclude_if=_is_auto
    )
    density: float = Field(0.01, gt=0, le=1, description="The share of values that `topk` sends.")
    rank: int = Field(4, ge=1, le=1024, description="The rank of PowerSGD's factors. Higher sends more.")
    staleness: Annotated[Annotated[int, Field(ge=0, le=10**9)] | Literal["unbounded"], _ONE_ERROR] = Field(
        0,
        description="How many rounds late a block's work may be and still count. "
        "With any but 0, rounds go on without a block that is late.",
        exclude_if=lambda staleness: staleness == 0,
    )
    correct_adam: bool | None = Field(
        None,
        description="Keep the moments of each worker's Adam or AdamW near those of the global batch. "
        "It is on for a job without a `sync` section.",
        exclude_if=lambda correct: correct is None,
    )
    transport: TransportName = Field(
        "gloo",
        description="How blocks reach each other. A job that cannot use `nccl` falls back to `gloo`.",
        exclude_if=lambda transport: transport == "gloo",
    )
    left_to_auto: list[Literal["overlap", "compression"]] = Field(
        [],
        description="Fields that are `auto` unless they are given. Replies name them here instead.",
        exclude_if=lambda names: not names,
    )

    @model_validator(mode="before")
    @classmethod
    def _name_what_is_left_to_auto(cls, data: Any) -> Any:
        named = data.get("left_to_auto", []) if isinstance(data, dict) else None
        if not (isinstance(named, list) and all(name in _LEFT_TO_AUTO for name in named)):
            return data
        data = dict.fromkeys(named, "auto") | data
        left = [name for name in _LEFT_TO_AUTO if _is_auto(data.get(name))]
        return data | {"left_to_auto": left} if left or named else data

    @property
    def is_default(self) -> bool:
        """Stored specs have their defaults filled in, and earlier versions stored another for `balance`."""
        return self.model_dump(exclude={"balance", "transport"}) == default_sync().model_dump()

    def for_adam(self) -> "Sync":
        """What a script with Adam gets. In the default's 8 steps its workers would drift too far apart."""
        return self.model_copy(update={"block_rounds": 2, "correct_adam": True}) if self.is_default else self

    def against_fragments(self, compression: str) -> str | None:
        """The setting that rules fragments out, if there is one."""
        if self.overlap is True:
            return "overlap: they already travel while training goes on"
        if self.outer != "average":
            return f"outer: {self.outer}, which needs each average to be of the whole model"
        if self.staleness:
            return "staleness: every block takes part in each fragment"
        if compression not in (*FINE_COMPRESSIONS, "auto"):
            return f"compression: {compression}, which is too coarse for them. Use bf16 or qsgd8"
        return None

    @model_validator(mode="after")
    def _can_carry_out_its_plan(self) -> Self:
        for name in ("overlap", "fragments", "compression"):
            if getattr(self, name) == "auto" and not self.auto:
                raise ValueError(f"{name}: auto needs auto: true, which measures the link")
        if not isinstance(self.fragments, int):
            return self
        if obstacle := self.against_fragments(self.compression):
            raise ValueError(f"fragments cannot be combined with {obstacle}")
        least = max(self.fragments, 2)
        if self.local_steps * self.block_rounds < least and not self.auto:
            raise ValueError(
                f"fragments: {self.fragments} needs {least} steps or more between two global averages: "
                "raise local_steps or block_rounds, or set auto"
            )
        return self

    @model_validator(mode="after")
    def _takes_local_steps_if_need_be(self) -> Self:
        if self.local_steps * self.block_rounds == 1 and not (self.auto or self.qsr_alpha):
            cure = "raise local_steps or block_rounds, or set auto"
            if self.compression != "none":
                raise ValueError(f"exact training is never compressed: {cure}")
            if self.staleness:
                raise ValueError(f"exact training waits for every block, and so has no staleness: {cure}")
        return self


def default_sync() -> Sync:
    """What a spec without a `sync` section gets."""
    return Sync(local_steps=2, block_rounds=4, warmup=0.05)


AUTO_SYNC = {
    "auto": True,
    "overlap": "auto",
    "fragments": "auto",
    "compression": "auto",
    "correct_adam": True,
}
"""What `sync: auto` stands for."""
