"""The commands that look inside a running job."""

from contextlib import closing
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shoal.api.cli.inputs import AsJson, JobId
from shoal.api.cli.output import INTERRUPTED, format_table, note, print_json, print_result, say, write
from shoal.api.inside_formats import format_gpu_busy, format_threads, format_workers, in_order
from shoal.client import Client
from shoal.inside_wire import DEFAULT_EXEC_S, MAX_EXEC_S, Stack, WorkerUse
from shoal.text import format_bytes

NOT_ITS_OWN_STATUS = 125
"""The exit status of `shoal exec` if the command did not end by itself, as for `docker run` and `timeout`."""

Worker = Annotated[str | None, typer.Option(metavar="BLOCK[/RANK]", help="Only this block's or worker's.")]


def top(
    job_id: JobId,
    worker: Worker = None,
    history: Annotated[bool, typer.Option("--history", help="Every point, not just the latest.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the CPU, memory and GPU use of a job's workers."""
    points = list(Client().worker_use(job_id, worker, latest=not history))
    headers = ["WORKER", "HOST", "CPUS", "MEMORY", "GPU", "GPU MEMORY", "AT"]
    print_result(points, format_table(headers, map(_use_row, in_order(points))), as_json)
    if not points:
        note("Nothing has been measured. A worker first reports about a second after its command starts.")


def stacks(job_id: JobId, worker: Worker = None, as_json: AsJson = False) -> None:
    """Print where a job's Python threads are now. Threads with the same stack are shown together."""
    found = Client().stacks(job_id, worker)
    if as_json:
        print_json(found)
    elif found.stacks:
        say("\n\n".join(map(_format_stack, found.stacks)))
    for problem, workers in found.problems.items():
        note(f"shoal: {format_workers(workers)}: {problem}")
    raise typer.Exit(0 if found.stacks else 1)


class ExecCommand(TyperCommand):
    """All from the program's name on is the command's own, as the `-h` in `shoal exec JOB df -h` is."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [one for one in self.params if one.param_type_name == "option"]
        with_values = {name for one in options if not getattr(one, "is_flag", False) for name in one.opts}
        words, has_job = enumerate(args), False
        for index, word in words:
            if word == "--":
                break
            if word in with_values:
                next(words, None)
            elif not word.startswith("-"):
                if has_job:
                    return super().parse_args(ctx, [*args[:index], "--", *args[index:]])
                has_job = True
        return super().parse_args(ctx, args)


def execute(
    job_id: JobId,
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="It comes last. No shell reads it.")
    ],
    worker: Annotated[
        str | None, typer.Option(metavar="BLOCK[/RANK]", help="Where to run it. By default, on the first.")
    ] = None,
    time_limit_s: Annotated[
        int, typer.Option("--time-limit", metavar="SECONDS", min=1, max=MAX_EXEC_S, help="It is then ended.")
    ] = DEFAULT_EXEC_S,
    gpus: Annotated[
        bool, typer.Option("--gpus", help="Let it use the worker's GPUs, whose memory training may need.")
    ] = False,
) -> None:
    """Run a command in a job's own folder and environment, and exit as it did. It gets no input."""
    client = Client()
    if not gpus and client.job(job_id).spec.workers.gpus:
        note("shoal: CUDA is shown no GPU, so that training keeps its memory. --gpus changes that.")
    is_text = True
    try:
        with closing(client.exec(job_id, command, worker, time_limit_s=time_limit_s, gpus=gpus)) as parts:
            for part in parts:
                for piece in part.output:
                    write(piece.text, to_stderr=piece.stream == "stderr")
                    is_text &= "\N{REPLACEMENT CHARACTER}" not in piece.text
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    if not is_text:
        note("shoal: The output was not UTF-8 text, and has been changed. Pass a file through base64.")
    if part.problem:
        note(f"shoal: {part.worker}: {part.problem}")
    raise typer.Exit(NOT_ITS_OWN_STATUS if part.exit_status is None else part.exit_status)


def _use_row(point: WorkerUse) -> tuple[str, ...]:
    return (
        f"{point.block}/{point.rank}",
        point.host or "-",
        f"{point.cpus:.2f}",
        format_bytes(point.memory_bytes),
        format_gpu_busy(point) or "-",
        "-" if point.gpu_memory_bytes is None else format_bytes(point.gpu_memory_bytes),
        f"{point.at.astimezone():%Y-%m-%d %H:%M:%S}",
    )


def _format_stack(stack: Stack) -> str:
    return "\n".join([*format_threads(stack.threads), *(f"    {frame}" for frame in stack.frames)])
