"""What the REST API takes and returns for registered models."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from shoal.spec import JobSpec, Label, Section
from shoal.wire import Number, Reply


class NewModel(Section):
    """A checkpoint to register, as the next version of a name in its job's tenant."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]
    job: Label
    checkpoint: Label = Field("latest", description="A name, `latest` or `best`.")
    description: str = Field("", max_length=2000)


class Model(Reply):
    """One version of a model, and where it came from. Another tenant is not shown its job or spec."""

    tenant: str
    name: str
    version: int
    description: str
    created_at: datetime
    created_by: str | None
    job: str | None
    checkpoint: str | None
    spec: JobSpec | None
    code: str | None = Field(description="The digest of the folder that trained it.")
    samples: int
    metrics: dict[str, Number] = Field(description="The metrics reported for exactly these weights.")
    shared_with: list[str]

    @property
    def reference(self) -> str:
        """`TENANT/NAME:VERSION`, by which commands and specs name it."""
        return f"{self.tenant}/{self.name}:{self.version}"
