"""Jobs and their records, laid out for a terminal."""

from collections.abc import Callable
from datetime import UTC, datetime

from shoal.api.cli.output import format_fields, format_metrics, format_table
from shoal.api.formats import format_among, format_log, short_id, time_left_s
from shoal.events import is_routine
from shoal.text import counted, format_bytes, format_duration, time_shares
from shoal.wire import WARNING_KINDS, Checkpoint, Event, Forecast, Job, LogLine, Periods

_MOST_EVENTS_SHOWN = 30
_MOST_WARNINGS_SHOWN = 10
_MOST_METRICS_SUMMARISED = 8


def format_summary(job: Job) -> str:
    """One line, which starts with the id."""
    # A script's TensorBoard files may have a value for each layer, under long names.
    chosen = sorted(job.metrics, key=len)[:_MOST_METRICS_SUMMARISED]
    shown = format_metrics({name: value for name, value in job.metrics.items() if name in chosen})
    more = f", and {len(job.metrics) - len(chosen):,} more" if len(job.metrics) > len(chosen) else ""
    metrics = f" ({shown}{more})" if shown else ""
    return f"{job.id} {job.state}: {job.reason}{metrics}"


def format_forecast(forecast: Forecast) -> str:
    if forecast.workers:
        start = f"now, with {counted(forecast.workers, 'worker')}"
    elif forecast.estimated_start_at:
        start = f"at about {_moment(forecast.estimated_start_at)}"
    else:
        start = "later; there is no estimate"
    return f"The spec is valid. It would start {start}. {forecast.reason}"


def format_range(job: Job) -> str:
    workers = job.spec.workers
    fixed = workers.min == workers.max or not job.spec.elastic
    return str(workers.min) if fixed else f"{workers.min} to {workers.max}"


def _format_plan(sync: Periods) -> str:
    parts = [
        f"local_steps {sync.local_steps}, block_rounds {sync.block_rounds}",
        "overlap" if sync.overlap else "",
        f"fragments {sync.fragments}" if sync.fragments else "",
        f"compression {sync.compression}" if sync.compression != "none" else "",
    ]
    return ", ".join(filter(None, parts))


def format_speed(job: Job) -> str:
    """It is empty if the job is not training. A script's steps may be whole epochs, and take hours."""
    if not (speed := job.samples_per_s):
        return ""
    if job.unit == "samples" or speed >= 100:
        return f"{speed:,.0f} {job.unit}/s"
    return f"{speed:.3g} steps/s" if speed >= 1 else f"{format_duration(1 / speed)} a step"


def _format_time_run(job: Job) -> str | None:
    if limit_s := job.spec.time_limit_s:
        return f"{format_duration(job.ran_s)}, of a limit of {format_duration(limit_s)}"
    return format_duration(job.ran_s) if job.ran_s else None


def format_event(event: Event) -> str:
    cost = f" ({format_cost([event])})" if event.cost_s >= 0.0005 or event.cost_samples else ""
    message = format_warning(event.message) if event.kind in WARNING_KINDS else event.message
    return f"{event.at.astimezone():%H:%M:%S} {message}{cost}"


def format_warning(text: str) -> str:
    return f"WARNING: {text}"


def format_warnings(events: list[Event]) -> str:
    """The latest of the events that cast doubt on a job's result. It is empty if there are none."""
    warnings = [event for event in events if event.kind in WARNING_KINDS]
    return _format_latest(warnings, _MOST_WARNINGS_SHOWN, "warnings")


def format_cost(events: list[Event]) -> str:
    pause_s, samples = sum(event.cost_s for event in events), sum(event.cost_samples for event in events)
    return f"training paused {pause_s:.3f} s, {samples:,} samples done again"


def interleaved(events: list[Event], logs: list[LogLine]) -> list[str]:
    """Events and log lines in the order of their times."""
    lines = [(event.at, format_event(event)) for event in events]
    lines += [(line.at, format_log(line)) for line in logs]
    return [text for _, text in sorted(lines, key=lambda line: line[0])]


def format_jobs(jobs: list[Job]) -> str:
    headers = ["ID", "NAME", "TENANT", "STATE", "WORKERS", "DONE", "LOSS", "AGE", "OWNER", "REASON"]
    format_loss = format_among(job.metrics["loss"] for job in jobs if "loss" in job.metrics)
    return format_table(headers, (_job_row(job, format_loss) for job in jobs))


def format_job(job: Job, checkpoints: list[Checkpoint], events: list[Event]) -> str:
    """All about a job, in sections with a blank line between them."""
    workers = [(one.block, one.rank, short_id(one.node), one.host or "-", one.pid) for one in job.workers]
    columns = ["CHECKPOINT", "EPOCH", "SAMPLES", "SIZE", "KEPT AS", "METRICS"]
    sections = [
        (job.error or "").rstrip(),
        format_warnings(events),
        format_fields(_fields(job)),
        format_table(["BLOCK", "RANK", "NODE", "HOST", "PID"], workers) if workers else "",
        format_table(columns, map(_checkpoint_row, checkpoints)) if checkpoints else "",
        _format_timeline(events),
    ]
    return "\n\n".join(filter(None, sections))


def _format_timeline(events: list[Event]) -> str:
    """Of the routine saves it has only the last, or they would be all that shows of a long job."""
    hidden = {event.id for event in list(filter(is_routine, events))[:-1]}
    shown = _format_latest(
        [event for event in events if event.id not in hidden], _MOST_EVENTS_SHOWN, "events"
    )
    return f"({len(hidden):,} routine checkpoints are not listed)\n{shown}" if hidden else shown


def _format_latest(events: list[Event], most: int, noun: str) -> str:
    earlier = [f"({len(events) - most} earlier {noun})"] if len(events) > most else []
    return "\n".join([*earlier, *map(format_event, events[-most:])])


def _fields(job: Job) -> dict[str, object]:
    return {
        "id": job.id,
        "name": job.name,
        "tenant": job.tenant,
        "owner": job.owner,
        "continues": job.continues,
        "runs": job.spec.command or f"recipe {job.spec.recipe}",
        "labels": ", ".join(f"{name}={value}" for name, value in job.spec.labels.items()),
        "after": ", ".join(job.spec.after),
        "inputs": ", ".join(f"{name}={source.job}" for name, source in job.spec.inputs.items()),
        "state": f"{job.state}: {job.reason}",
        "workers": f"{len(job.workers)} (asks for {format_range(job)})",
        job.unit: f"{job.samples:,} of {job.total_samples:,}" if job.total_samples else job.samples or None,
        "raw samples": f"{job.raw_samples:,} (the other counts are effective)" if job.raw_samples else None,
        "epochs": f"{job.epoch} of {job.epochs}" if job.epochs else None,
        "batch": job.batch_size,
        "sync": job.sync and _format_plan(job.sync),
        "speed": format_speed(job),
        "time left": format_duration(left_s) if (left_s := time_left_s(job)) else None,
        "time run": _format_time_run(job),
        "resumable": "yes" if job.spec.saves_on_sigterm else None,
        "time spent": ", ".join(f"{name} {share:.0%}" for name, share in time_shares(job.time_s)),
        "sent": format_bytes(job.sent_bytes) if job.sent_bytes else None,
        "metrics": format_metrics(job.metrics),
        "attempts": job.attempts or None,
        "used": f"{job.worker_hours:.3g} worker-hours, cost {job.cost:.2f}",
        "submitted": _moment(job.submitted_at),
        "started": _moment(job.started_at),
        "finished": _moment(job.finished_at),
        "should start": _moment(job.estimated_start_at),
        "should finish": _moment(job.estimated_finish_at),
    }


def _job_row(job: Job, format_loss: Callable[[float], str]) -> tuple[object, ...]:
    done = f"{job.samples / job.total_samples:.0%}" if job.total_samples else "-"
    loss = format_loss(job.metrics["loss"]) if "loss" in job.metrics else "-"
    age = format_duration((datetime.now(UTC) - job.submitted_at).total_seconds())
    owner = job.owner or "-"
    return job.id, job.name, job.tenant, job.state, len(job.workers), done, loss, age, owner, job.reason


def _checkpoint_row(checkpoint: Checkpoint) -> tuple[object, ...]:
    size, metrics = format_bytes(checkpoint.size_bytes), format_metrics(checkpoint.metrics)
    kept_as = " ".join(mark for mark in ("best", "pinned", "held") if getattr(checkpoint, mark))
    return checkpoint.name, checkpoint.epoch, f"{checkpoint.samples:,}", size, kept_as or "-", metrics


def _moment(at: datetime | None) -> str | None:
    return f"{at.astimezone():%Y-%m-%d %H:%M:%S}" if at else None
