"""The commands that make jobs: from a file, from a command line, and from another job."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from shoal.api.cli import views
from shoal.api.cli.inputs import AsJson, JobId
from shoal.api.cli.output import note, print_json, print_result
from shoal.api.cli.remote import jobs, searches
from shoal.client import Client
from shoal.document import Document
from shoal.errors import Invalid
from shoal.overrides import original_of
from shoal.search_spec import SearchSpec
from shoal.spec import MAX_WORKERS, JobSpec
from shoal.specfile import json_schema, parsed_settings, read_spec, read_spec_file, revised
from shoal.wire import Job, JobState

_INTERPRETERS = {".py": "python", ".sh": "bash"}

Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Such as params.lr=0.1; may be repeated."),
]
After = Annotated[
    list[str] | None, typer.Option(metavar="JOB", help="Start once this job has succeeded; may be repeated.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="NAME=JOB", help="That job's outputs, in ./inputs/NAME; may be repeated."
    ),
]
Tenant = Annotated[str | None, typer.Option(help="Who owns the job.")]
Wait = Annotated[bool, typer.Option("--wait/--no-wait", "-w", help="Follow the job, and exit as it did.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only check it, and say when it would start.")]
Check = Annotated[bool, typer.Option("--check", help="First try a few steps, on up to two workers.")]


def submit(
    path: Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML or JSON file.")],
    settings: Settings = None,
    after: After = None,
    inputs: Inputs = None,
    tenant: Tenant = None,
    upload: Annotated[
        bool | None, typer.Option(help="Whether to upload the spec's folder. By default, for a command.")
    ] = None,
    idempotency_key: Annotated[str | None, typer.Option(help="The same key gives the same job.")] = None,
    wait: Wait = False,
    dry_run: DryRun = False,
    check: Check = False,
    as_json: AsJson = False,
) -> None:
    """Submit a job or a search, with the folder that its spec is in."""
    if path.suffix in _INTERPRETERS:
        line = shlex.join([_INTERPRETERS[path.suffix], str(path)])
        raise Invalid(f"{path} is a script, and not a spec. To run it, use `shoal run -- {line}`")
    spec = _chained(_revised(read_spec_file(path), settings, tenant), after, inputs)
    if upload is None:  # A pipe has no folder.
        upload = (
            spec.command is not None and spec.code is None and path.is_file() and path.parent != Path("/dev")
        )
    _launch(spec, path.parent if upload else None, wait, dry_run, check, as_json, idempotency_key)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What each worker runs.")],
    workers: Annotated[
        int, typer.Option(min=1, max=MAX_WORKERS, help="How many; with --elastic, the most.")
    ] = 1,
    elastic: Annotated[
        bool, typer.Option("--elastic", help="For a script with a Loop, elastic(Trainer) or ElasticStrategy.")
    ] = False,
    sharded: Annotated[
        bool, typer.Option("--sharded", help="The script shards its model over each block's workers.")
    ] = False,
    per_block: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_WORKERS, help="The most workers in a block; with --sharded, exactly."),
    ] = None,
    torchrun_env: Annotated[
        bool, typer.Option(help="Whether to set RANK, WORLD_SIZE and torchrun's other variables.")
    ] = True,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Stop the job once it has run for this long.")
    ] = None,
    resumable: Annotated[
        bool, typer.Option("--resumable", help="The script saves on SIGTERM, and may be stopped for others.")
    ] = False,
    settings: Settings = None,
    after: After = None,
    inputs: Inputs = None,
    tenant: Tenant = None,
    wait: Wait = True,
    dry_run: DryRun = False,
    check: Check = False,
    as_json: AsJson = False,
) -> None:
    """Run a command in a copy of this folder, as torchrun would."""
    line = _command_line(command)
    size = _size(workers, per_block, elastic=elastic, sharded=sharded)
    fields: dict[str, object] = {"name": line[:200], "command": line, "elastic": elastic, "workers": size}
    fields |= {"torchrun_env": torchrun_env, "time_limit_s": time_limit, "resumable": resumable}
    spec = _revised(read_spec(json.dumps(fields).encode()), settings, tenant)
    _launch(_chained(spec, after, inputs), Path(), wait, dry_run, check, as_json)


def clone(
    job_id: JobId,
    settings: Settings = None,
    after: After = None,
    inputs: Inputs = None,
    wait: Wait = False,
    dry_run: DryRun = False,
    check: Check = False,
    as_json: AsJson = False,
) -> None:
    """Submit a job like another, in the same code."""
    job = Client().job(job_id)
    if job.continues:
        note(f"Job {job.id} continued job {job.continues}. Its clone starts from the beginning.")
    spec = original_of(job.spec, parsed_settings(settings))
    _launch(_chained(_revised(spec, settings), after, inputs), None, wait, dry_run, check, as_json)


def schema() -> None:
    """Print the JSON Schema of a spec, for an editor."""
    print_json(json_schema())


def _size(workers: int, per_block: int | None, *, elastic: bool, sharded: bool) -> dict[str, int]:
    """The `workers` section that `shoal run` stands for."""
    blocks = {"per_block": per_block} if per_block else {}
    if not sharded:
        return {"min": 1 if elastic else workers, "max": workers} | blocks
    if elastic and not per_block:
        raise Invalid("with --elastic and --sharded, give --per-block: the workers that share one model")
    most = per_block if per_block and workers == 1 else workers
    return {"min": per_block if elastic and per_block else most, "max": most, "sharded": True} | blocks


def _command_line(words: list[str]) -> str:
    """Each word stays one argument, except that a whole command in quotes goes to the shell as it is."""
    program = words[0]
    is_here = os.path.isfile(program)
    if len(words) == 1 and len(program.split()) > 1 and not is_here:
        return program
    if is_here and Path(program).suffix in (".yaml", ".yml", ".json"):
        raise Invalid(f"{program} is no program. To submit a spec, use `shoal submit {shlex.quote(program)}`")
    # A shell looks for a name without a slash on the PATH alone.
    would_start = "/" in program and os.access(program, os.X_OK)
    if is_here and not would_start and (interpreter := _INTERPRETERS.get(Path(program).suffix)):
        return shlex.join([interpreter, *words])
    return shlex.join(words)


def _revised(spec: JobSpec, settings: list[str] | None, tenant: str | None = None) -> JobSpec:
    given = ({} if tenant is None else {"tenant": tenant}) | parsed_settings(settings)
    return revised(spec, given) if given else spec


def _chained(spec: JobSpec, after: list[str] | None, inputs: list[str] | None) -> JobSpec:
    """`--after` replaces the spec's list, and each `--input` replaces the input of its name."""
    given = {"after": Document(after)} if after else {}
    sources = {name: source.job for name, source in spec.inputs.items()}
    for one in inputs or ():
        name, _, job_id = one.partition("=")
        if not job_id:
            raise Invalid(f"--input takes NAME=JOB, such as data=j5f0c2a91be, not {one!r}")
        sources[name] = job_id
    if inputs:
        given["inputs"] = Document(sources)
    return revised(spec, given) if given else spec


def _launch(
    spec: JobSpec,
    folder: Path | None,
    wait: bool,
    dry_run: bool,
    check: bool,
    as_json: bool,
    key: str | None = None,
) -> None:
    client = Client()
    if dry_run:
        forecast = client.dry_run(spec, folder)
        _warn(forecast.warnings)
        return print_result(forecast, views.format_forecast(forecast), as_json)
    if check:
        spec, folder = _run_check(client, spec, folder, as_json), None
    if isinstance(spec, SearchSpec):
        search = client.submit_search(spec, folder, idempotency_key=key)
        return searches.follow(client, search, as_json) if wait else searches.print_summary(search, as_json)
    return print_or_follow(client, client.submit(spec, folder, idempotency_key=key), wait, as_json)


def print_or_follow(client: Client, job: Job, wait: bool, as_json: bool) -> None:
    """Ends a command that has made a job."""
    if wait:
        note(f"Following {job.id}. Ctrl-C detaches and leaves it running.")
        jobs.exit_with_outcome(client, _follow(client, job), as_json)
    _warn(job.warnings)
    jobs.print_summary(job, as_json)


def _warn(warnings: list[str]) -> None:
    for text in warnings:
        note(views.format_warning(text))


def _run_check(client: Client, spec: JobSpec, folder: Path | None, as_json: bool) -> JobSpec:
    """Runs the check, and returns the spec with the very code that passed. Exits if the check fails."""
    trial = client.dry_run(spec).spec if isinstance(spec, SearchSpec) else spec
    name = f"check of {spec.name[:180]}" if spec.name else "check"
    job = client.submit(trial.model_copy(update={"name": name, "check": True, "retries": 0}), folder)
    note(f"Checking it first, as {job.id}.")
    if (job := _follow(client, job)).state != JobState.SUCCEEDED:
        note("The check has not passed, so nothing else was submitted.")
        jobs.exit_with_outcome(client, job, as_json)
    return spec.model_copy(update={"code": job.spec.code})


def _follow(client: Client, job: Job) -> Job:
    from shoal.api.cli.progress import ProgressView

    try:
        with ProgressView() as progress:
            for update in client.follow(job.id):
                job = update.job
                if lines := views.interleaved(update.events, update.logs):
                    note("\n".join(lines))
                progress.show(job)
    except KeyboardInterrupt:
        note(f"Detached. The job goes on: `shoal show {job.id}`, or `shoal cancel {job.id}`.")
    return job
