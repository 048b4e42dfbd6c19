"""What the REST API takes to continue a job."""

from pydantic import Field, JsonValue

from shoal.spec_fields import Section


class ContinueRequest(Section):
    """How the new job differs from the one that it continues."""

    code: str | None = Field(
        None, pattern="^[0-9a-f]{64}$", description="The digest of an upload. By default, the same code."
    )
    settings: dict[str, JsonValue] = Field(
        {}, max_length=1000, description="New values for the spec, by dotted field such as `params.epochs`."
    )
