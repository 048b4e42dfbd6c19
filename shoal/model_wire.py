"""What the REST API takes and returns for registered models."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import Field, model_validator

from shoal.spec import JobSpec
from shoal.spec_fields import Label, Section
from shoal.wire import Number, Reply, Unit


class NewModel(Section):
    """A job's result to register, as the next version of a name in the job's tenant.

    Without `checkpoint` or `output`, that is its latest checkpoint, or all its outputs if it has none.
    """

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=100)]
    job: Label = Field(description="A job's id, or a search's, which stands for its best trial.")
    checkpoint: Label = Field("latest", description="A name, `latest` or `best`.")
    output: Annotated[str, Field(min_length=1, max_length=1000)] | None = Field(
        None, description="A folder or a file among the job's outputs, or `.` for all of them."
    )
    description: str = Field("", max_length=2000)

    @property
    def names_its_source(self) -> bool:
        return self.output is not None or "checkpoint" in self.model_fields_set

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.output is not None and "checkpoint" in self.model_fields_set:
            raise ValueError("give either a checkpoint or an output, not both")
        return self


class Model(Reply):
    """One version of a model, and where it came from. Another tenant is not shown its job, search or spec."""

    tenant: str
    name: str
    version: int
    description: str
    created_at: datetime
    created_by: str | None
    job: str | None
    job_deleted: bool = Field(False, description="The job has been deleted, and its routes answer 404.")
    search: str | None = Field(None, description="The search of which the job was a trial.")
    checkpoint: str | None
    output: str | None = Field(None, description="Which of the job's outputs it holds, if not a checkpoint.")
    file_count: int | None = Field(None, description="Of those outputs.")
    size_bytes: int | None = Field(None, description="Of those outputs.")
    spec: JobSpec | None
    code: str | None = Field(description="The digest of the folder that trained it.")
    samples: int
    unit: Unit = Field("samples", description="What `samples` counts.")
    metrics: dict[str, Number] = Field(
        description="Those reported for exactly a checkpoint's weights. For outputs, the job's last."
    )
    shared_with: list[str]

    @property
    def reference(self) -> str:
        """`TENANT/NAME:VERSION`, by which commands and specs name it."""
        return f"{self.tenant}/{self.name}:{self.version}"
