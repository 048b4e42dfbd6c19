"""The commands that watch and steer jobs."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from shoal.api.cli import views
from shoal.api.cli.inputs import (
    AsJson,
    JobId,
    JobOrSearchId,
    Limit,
    OnlyMine,
    OnlyOwner,
    OnlyTenant,
    chosen_owner,
    is_search,
)
from shoal.api.cli.output import EXIT_STATUS, INTERRUPTED, format_table, note, print_json, print_result, say
from shoal.api.formats import format_log
from shoal.client import Client
from shoal.errors import Invalid, NotFound
from shoal.search_wire import SearchPatch
from shoal.spec import MAX_PRIORITY, MAX_WORKERS
from shoal.wire import MAX_PAGE, Job, JobPatch, JobState, WorkerRange


def ps(
    state: Annotated[list[JobState] | None, typer.Option(help="Only in this state; may be repeated.")] = None,
    tenant: OnlyTenant = None,
    name: Annotated[str | None, typer.Option(help="Only with this name.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="Only with this label; may be repeated.")
    ] = None,
    owner: OnlyOwner = None,
    mine: OnlyMine = False,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    client = Client()
    owner = chosen_owner(client, owner, mine)
    jobs = client.jobs(tenant=tenant, states=state or (), name=name, labels=label or (), owner=owner)
    found = list(islice(jobs, limit + 1))
    print_result(found[:limit], views.format_jobs(found[:limit]), as_json)
    if len(found) > limit:
        note("There are more: raise --limit.")


def show(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job, its checkpoints and its events."""
    client = Client()
    job = client.job(job_id)
    if as_json:
        print_json(job)
    else:
        say(views.format_job(job, list(client.checkpoints(job_id)), list(client.events(job_id))))


def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job is over.")] = False,
    tail: Annotated[
        int | None, typer.Option("--tail", "-n", min=1, max=MAX_PAGE, help="The last lines.")
    ] = None,
    attempt: Annotated[int | None, typer.Option(min=1, max=10**9, help="Only this attempt's.")] = None,
    worker: Annotated[str, typer.Option(metavar="BLOCK[/RANK]", help="Only this block's or worker's.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON: with -f, an object a line.")] = False,
) -> None:
    """Print what a job's workers printed."""
    block, _, rank = worker.partition("/")
    if rank and not rank.isdecimal():
        raise Invalid("give a worker as its lines begin, such as b3/0")
    client = Client()
    which: dict[str, Any] = {
        "tail": tail,
        "attempt": attempt,
        "block": block or None,
        "rank": int(rank) if rank else None,
    }
    if follow:
        lines = (line for update in client.follow(job_id, **which) for line in update.logs)
    else:
        lines = (line for line in client.logs(job_id, **which))
    if as_json and not follow:
        print_json(list(lines))
        return
    for line in lines:
        if as_json:
            print_json(line, one_line=True)
        else:
            say(format_log(line))


def metrics(
    job_id: JobId,
    name: Annotated[str | None, typer.Option(help="Only this metric.")] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a run in this TensorBoard folder.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print or export a job's curves."""
    if csv + as_json + bool(tensorboard) > 1:
        raise Invalid("give only one of --csv, --tensorboard and --json")
    client = Client()
    if tensorboard:
        say(str(client.export_tensorboard(job_id, tensorboard, name)))
    elif csv:
        sys.stdout.buffer.write(client.export_metrics(job_id, name))
    elif as_json:
        print_json(list(client.metrics(job_id, name)))
    else:
        rows = [(point.name, point.samples, f"{point.value:.6g}") for point in client.metrics(job_id, name)]
        position = "STEP" if client.job(job_id).unit == "steps" else "SAMPLES"
        say(format_table(["METRIC", position, "VALUE"], rows))


def wait(job_id: JobId, as_json: AsJson = False) -> None:
    """Wait until a job is over, and exit as it did."""
    client = Client()
    exit_with_outcome(client, client.wait(job_id), as_json)


def exit_with_outcome(client: Client, job: Job, as_json: bool) -> NoReturn:
    """Prints a job's outcome, with the warnings that have scrolled away, and exits with its status."""
    if job.state.final and (warnings := views.format_warnings(list(client.events(job.id)))):
        note(warnings)
    if job.state == JobState.FAILED and job.error:
        note(job.error)
    print_summary(job, as_json)
    raise typer.Exit(EXIT_STATUS.get(job.state, INTERRUPTED))


def cancel(job_id: JobId, as_json: AsJson = False) -> None:
    """End a job."""
    print_summary(Client().cancel(job_id), as_json)


def pause(job_id: JobId, as_json: AsJson = False) -> None:
    """Save a job and free its workers."""
    print_summary(Client().pause(job_id), as_json)


def resume(job_id: JobId, as_json: AsJson = False) -> None:
    """Queue a paused job again."""
    print_summary(Client().resume(job_id), as_json)


def scale(
    job_id: JobId,
    workers: Annotated[int | None, typer.Argument(min=1, max=MAX_WORKERS, help="Exactly this many.")] = None,
    least: Annotated[int | None, typer.Option("--min", min=1, max=MAX_WORKERS, help="At least.")] = None,
    most: Annotated[int | None, typer.Option("--max", min=1, max=MAX_WORKERS, help="At most.")] = None,
    per_block: Annotated[
        int | None, typer.Option(min=1, max=MAX_WORKERS, help="In each block of a sharded job.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change how many workers a job may have, while it runs."""
    if bool(workers) == bool(least or most) and (workers or not per_block):
        raise Invalid("give either a number of workers, or --min, --max or both")
    bounds = WorkerRange(min=workers or least, max=workers or most)
    if per_block:  # An earlier server refuses the field, even as a null.
        bounds = bounds.model_copy(update={"per_block": per_block})
    job = Client().update_job(job_id, JobPatch(workers=bounds))
    blocks = f", in blocks of {job.spec.workers.per_replica}" if job.spec.workers.sharded else ""
    print_result(job, f"{job.id} may now have {views.format_range(job)} workers{blocks}", as_json)


def priority(
    job_or_search: JobOrSearchId,
    value: Annotated[
        int,
        typer.Argument(
            metavar="N", min=-MAX_PRIORITY, max=MAX_PRIORITY, help="0 is the default; higher first."
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Move a job or a search ahead of its tenant's other jobs, or behind them."""
    changed = (
        Client().extend_search(job_or_search, SearchPatch(priority=value))
        if is_search(job_or_search)
        else Client().update_job(job_or_search, JobPatch(priority=value))
    )
    print_result(changed, f"{changed.id} now has priority {changed.spec.priority}", as_json)


def download(
    job_id: JobId,
    folder: Annotated[Path | None, typer.Argument(help="By default, one named after the job's id.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="A checkpoint instead: latest, best or a name.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Save a job's outputs, or one of its checkpoints."""
    client = Client()
    paths = client.download(job_id, folder or job_id, checkpoint=checkpoint)
    if not paths:
        has_checkpoints = next(client.checkpoints(job_id), None) is not None
        advice = "try --checkpoint latest" if has_checkpoints else "they are what a script leaves in ./output"
        raise NotFound(f"job {job_id} ({client.job(job_id).state}) has no outputs; {advice}")
    print_result(paths, "\n".join(map(str, paths)), as_json)


def pin(
    job_id: JobId,
    name: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="latest, best or a name.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let it be cleaned up again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Keep a checkpoint from being cleaned up."""
    checkpoint = Client().pin(job_id, name, not undo)
    state = "pinned" if checkpoint.pinned else "not pinned"
    print_result(checkpoint, f"{checkpoint.name} is {state}", as_json)


def print_summary(job: Job, as_json: bool) -> None:
    print_result(job, views.format_summary(job), as_json)
