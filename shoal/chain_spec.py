"""The `inputs` section of a spec: the outputs of other jobs, which a job finds in its working folder."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from shoal.spec_fields import Label, Section

INPUTS = "inputs"
"""The folder, in the working folder, that has a folder for each input."""
NO_OUTPUTS_ADVICE = "A job keeps only ./output and the paths in its spec's `outputs`."


class Input(Section):
    """Where an input's files come from."""

    job: Label = Field(description="The id of a job of the same tenant.")


def _names_a_folder(name: str) -> str:
    # A letter takes up to 4 bytes, and a file system allows a name 255.
    if not re.fullmatch(r"\w[\w.-]{0,59}", name):
        raise ValueError(
            f"{name!r:.80} cannot name a folder in ./{INPUTS}: use up to 60 letters, digits, _, - and ., "
            "and begin with neither - nor ."
        )
    return name


def _spell_out_job(source: Any) -> Any:
    # An empty section is otherwise dropped, and the job would start without the input.
    if source is None:
        raise ValueError("names no job: write {job: JOB}")
    return {"job": source} if isinstance(source, str) else source


InputName = Annotated[str, AfterValidator(_names_a_folder)]
InputSource = Annotated[Input, BeforeValidator(_spell_out_job, json_schema_input_type=Input | Label)]
