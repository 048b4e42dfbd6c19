"""The command that continues a job."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from pydantic import JsonValue

from shoal.api.cli.inputs import AsJson, JobId
from shoal.api.cli.remote.submitting import Settings, Wait, print_or_follow
from shoal.client import Client
from shoal.document import Document
from shoal.overrides import original_of, path_of
from shoal.spec import JobSpec
from shoal.specfile import parsed_settings, revised, value_at


def continue_job(
    job_id: JobId,
    code: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder to run in. By default, the job's own code.")
    ] = None,
    settings: Settings = None,
    idempotency_key: Annotated[str | None, typer.Option(help="The same key gives the same job.")] = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Carry on a job that is over, as a new job with all of its state."""
    client = Client()
    values = _as_json(client.job(job_id).spec, parsed_settings(settings))
    print_or_follow(
        client, client.continue_job(job_id, values, code, idempotency_key=idempotency_key), wait, as_json
    )


def _as_json(spec: JobSpec, given: dict[str, Document]) -> dict[str, JsonValue]:
    """JSON has no spellings, so what the spec reads as text, such as `env.EPOCHS=10`, is sent as text."""
    fields = revised(original_of(spec, given), given).model_dump(mode="json")
    values = {name: value.data for name, value in given.items()}
    for name, value in given.items():
        for inner in value.spellings:
            with suppress(LookupError, TypeError):  # The spec may hold the value in another form.
                if isinstance(text := value_at(fields, (*path_of(name, fields), *inner)), str):
                    *outer, last = name, *inner
                    value_at(values, tuple(outer))[last] = text
    return values
