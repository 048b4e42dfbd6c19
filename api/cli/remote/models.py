"""The commands for registered models."""

from pathlib import Path
from typing import Annotated

import typer

from shoal.api.cli.inputs import AsJson, Limit, OnlyTenant, validated
from shoal.api.cli.lists import first_of
from shoal.api.cli.output import format_fields, format_table, print_result, say
from shoal.api.formats import format_among, metric_formats
from shoal.client import Client
from shoal.model_wire import Model, NewModel
from shoal.text import format_bytes

app = typer.Typer(help="List, register, compare, share and download models.")

_FORM = "NAME or TENANT/NAME, with :VERSION or else the newest."
Reference = Annotated[str, typer.Argument(metavar="MODEL", help=_FORM)]


@app.callback(invoke_without_command=True)
def _list(
    context: typer.Context,
    tenant: OnlyTenant = None,
    name: Annotated[str | None, typer.Option(help="Only the versions of this.")] = None,
    metric: Annotated[str | None, typer.Option(help="Only those that have it, the highest first.")] = None,
    lowest: Annotated[bool, typer.Option("--lowest", help="The lowest first.")] = False,
    least: Annotated[float | None, typer.Option("--min", help="The metric's least value.")] = None,
    most: Annotated[float | None, typer.Option("--max", help="The metric's greatest value.")] = None,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    if context.invoked_subcommand is not None:
        return
    models = Client().models(
        tenant=tenant, name=name, metric=metric, mode="min" if lowest else "max", min=least, max=most
    )
    found = first_of(models, limit, "models")
    rows = [
        (one.reference, one.job or "-", metrics, one.description)
        for one, metrics in zip(found, _format_metrics(found), strict=True)
    ]
    print_result(found, format_table(["MODEL", "JOB", "METRICS", "DESCRIPTION"], rows), as_json)


@app.command()
def register(
    name: Annotated[str, typer.Argument(help="It becomes this name's next version.")],
    job_id: Annotated[str, typer.Argument(metavar="JOB", help="A job, or a search for its best trial.")],
    checkpoint: Annotated[str | None, typer.Option(help="latest, best or a name.")] = None,
    output: Annotated[
        str | None, typer.Option(metavar="PATH", help="A folder or a file among its outputs, or . for all.")
    ] = None,
    description: Annotated[str, typer.Option(help="A note for its users.")] = "",
    as_json: AsJson = False,
) -> None:
    """Keep a job's latest checkpoint as a model, or its outputs if it has none."""
    source = {"checkpoint": checkpoint, "output": output}
    given = {field: value for field, value in source.items() if value is not None}
    new = validated(NewModel, name=name, job=job_id, description=description, **given)
    _print(Client().register_model(new), as_json)


@app.command()
def show(reference: Reference, as_json: AsJson = False) -> None:
    """Show a model and where it came from."""
    _print(Client().model(reference), as_json)


@app.command()
def compare(
    references: Annotated[list[str], typer.Argument(metavar="MODEL...", help=_FORM)], as_json: AsJson = False
) -> None:
    """Show models' metrics, and the settings in which they differ."""
    table = Client().compare_models(*references)
    headers, *rows = [[name, *_format_row(values)] for name, values in table.items()]
    print_result(table, format_table(headers, rows), as_json)


@app.command()
def download(
    reference: Reference,
    folder: Annotated[Path | None, typer.Argument(help="By default NAME-VERSION.")] = None,
) -> None:
    """Save a model's files: its weights as safetensors, or the outputs that it holds."""
    client = Client()
    model = client.model(reference)
    say(str(client.download_model(model.reference, folder or f"{model.name}-{model.version}")))


@app.command()
def share(
    reference: Reference,
    tenant: Annotated[str, typer.Argument(help="Who may then see it, download it and start jobs from it.")],
    undo: Annotated[bool, typer.Option("--undo", help="Stop sharing it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Share one version with another tenant."""
    _print(Client().share_model(reference, tenant, not undo), as_json)


@app.command()
def remove(reference: Annotated[str, typer.Argument(metavar="MODEL:VERSION")]) -> None:
    """Remove one version."""
    Client().remove_model(reference)


def _print(model: Model, as_json: bool) -> None:
    fields = {
        "model": model.reference,
        "description": model.description,
        "metrics": _format_metrics([model])[0],
        model.unit: f"{model.samples:,}",
        "job": f"{model.job} (deleted)" if model.job_deleted else model.job,
        "search": model.search,
        "checkpoint": model.checkpoint,
        "output": "all" if model.output == "." else model.output,
        "files": model.output and f"{model.file_count:,}, {format_bytes(model.size_bytes or 0)}",
        "code": model.code,
        "registered": f"{model.created_at.astimezone():%Y-%m-%d %H:%M}",
        "by": model.created_by,
        "shared with": ", ".join(model.shared_with),
    }
    print_result(model, format_fields(fields), as_json)


def _format_metrics(models: list[Model]) -> list[str]:
    """Each model's metrics on a line, with the digits that tell them from the other models'."""
    formats = metric_formats([one.metrics for one in models])
    return [
        ", ".join(f"{name} {formats[name](value)}" for name, value in one.metrics.items()) for one in models
    ]


def _format_row(values: list[float | str | None]) -> list[str]:
    """Text is not cut short, since two long commands may differ only at their ends."""
    written = format_among(value for value in values if isinstance(value, float))
    return ["-" if value is None else value if isinstance(value, str) else written(value) for value in values]
