"""What the specs of jobs and searches are made of."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Label = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(ge=1, le=10**9)]
Seconds = Annotated[float, Field(gt=0, le=10**8)]


class Section(BaseModel):
    """A part of a spec. An unknown field is an error, because it is usually a typo."""

    # Validators are built on first use, so that a short command does not pay for every model.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
