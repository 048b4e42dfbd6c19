"""Stores a coordinator's records in one transaction with their acknowledgement, and so exactly once."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, islice

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from shoal.service.active.rows import ActiveRows
from shoal.service.artifacts import retention
from shoal.service.coordinator import control
from shoal.service.db import tables
from shoal.service.db.database import insert_many
from shoal.service.db.job_state import store_event
from shoal.service.reconciler import inside
from shoal.text import format_bytes

_TIMING_MEMORY = 10
"""How many measurements a mean speed remembers, so that it follows a job whose speed changes."""
_MAX_METRIC_NAME = 200
"""The database would refuse to index a very long name, and so block all of the job's later records."""
_MAX_LATEST_METRICS = 1000
"""Every turn reads the latest values with the job's row, so they must stay small."""
_LINE_OVERHEAD_BYTES = 50
"""What a line costs besides its text, so that a flood of empty ones counts too."""
_CHUNK = 500
"""How many values go in one query, well under what either database allows."""


def store(rows: ActiveRows, job: tables.Job, attempt: tables.Attempt, records: control.Records) -> None:
    session = rows.session
    attempt.acknowledged = records.through
    if lines := _admit_lines(rows, job, records.logs):
        origin = {"job_id": job.id, "attempt": attempt.number}
        fields = [{"at": one.at, "block": one.block, "rank": one.rank, "text": one.text} for one in lines]
        insert_many(session, tables.LogLine, [origin | one for one in fields])
    for timing in records.timings:
        _store_timing(session, job, timing)
    inside.store(rows, job, records)

    # A rollback undoes only what came before it, so the records are taken in order of time.
    points = [
        replace(point, name=point.name[:_MAX_METRIC_NAME])
        for point in records.metrics
        if abs(point.samples) < 2**63
    ]
    for event in records.events:
        if event.kind == "lost" and job.wanted == "cancel":
            continue  # To a coordinator, a block that is ended on purpose is lost like any other.
        store_event(session, job, _event_row(job, event))
        if event.kind == "restored":
            _store_points(rows, job, [point for point in points if point.at <= event.at])
            points = [point for point in points if point.at > event.at]
            _roll_back(session, job, event)
    _store_points(rows, job, points)
    for manifest in records.checkpoints:
        retention.register(session, job.id, manifest)
        job.clean_up_at = rows.now
    for damaged in records.damaged:  # It must not push an intact one out of those that are kept.
        unheld = update(tables.Checkpoint).filter_by(job_id=job.id, name=damaged.name, pinned=False, holds=0)
        session.execute(unheld.values(discarded=True))
        job.clean_up_at = rows.now


def _event_row(job: tables.Job, event: control.Event) -> tables.Event:
    return tables.Event(
        job_id=job.id,
        at=event.at,
        kind=event.kind,
        message=event.message,
        samples=event.samples,
        cost_s=event.cost_s,
        cost_samples=_samples_redone(job, event),
    )


def _samples_redone(job: tables.Job, event: control.Event) -> int:
    """A new attempt's coordinator does not know how far the one before it had come."""
    if event.kind == "restored" and job.training and job.training.inherited:
        return max(event.cost_samples, job.samples - event.samples)
    return event.cost_samples


def _admit_lines(
    rows: ActiveRows, job: tables.Job, lines: Sequence[control.LogLine]
) -> Sequence[control.LogLine]:
    """Counts the lines against the job's limit, and returns those that fit."""
    if job.log_full or not lines:
        return ()
    most = rows.limits.max_log_bytes
    sizes = (len(line.text.encode(errors="replace")) + _LINE_OVERHEAD_BYTES for line in lines)
    totals = list(accumulate(sizes, initial=job.log_bytes))
    count = bisect_right(totals[1:], most)
    job.log_bytes, job.log_full = totals[count], count < len(lines)
    if job.log_full:
        rows.add_event(
            job, "limited", f"The log is full at {format_bytes(most)}. The job trains on without it."
        )
    return lines[:count]


def _admit_points(
    rows: ActiveRows, job: tables.Job, points: Sequence[control.MetricPoint]
) -> Sequence[control.MetricPoint]:
    """Counts the points against the job's limit, and returns those that fit."""
    if job.metrics_full:
        return ()
    most = rows.limits.max_metric_points
    kept = points[: max(0, most - job.metric_points)]
    job.metric_points, job.metrics_full = job.metric_points + len(kept), len(kept) < len(points)
    if job.metrics_full:
        message = f"Its curves end here, at {most:,} points. The job trains on, and shows its latest values."
        rows.add_event(job, "limited", message)
    return kept


def _store_points(rows: ActiveRows, job: tables.Job, points: Sequence[control.MetricPoint]) -> None:
    since, names = 0, set(job.metrics)
    for index, point in enumerate(points):
        if point.rewinds and point.name in names:
            _store_in_order(rows, job, points[since:index])
            _rewind(rows.session, job, point)
            since = index
        names.add(point.name)
    _store_in_order(rows, job, points[since:])


def _rewind(session: Session, job: tables.Job, first: control.MetricPoint) -> None:
    """Each name goes back by itself, since a script may count batches under one and epochs under another."""
    table = tables.MetricPoint
    undone = update(table).filter_by(job_id=job.id, name=first.name, rolled_back=False)
    undone = undone.where(table.samples >= first.samples).values(rolled_back=True)
    job.rollbacks += session.connection().execute(undone).rowcount > 0


def _store_in_order(rows: ActiveRows, job: tables.Job, points: Sequence[control.MetricPoint]) -> None:
    """Stores points between which nothing was rolled back."""
    if not points:
        return
    distinct = list({(point.name, point.samples): point for point in points}.values())
    in_order = sorted(distinct, key=lambda point: point.samples)
    latest = job.metrics | {point.name: point.value for point in in_order}
    job.metrics = dict(islice(latest.items(), _MAX_LATEST_METRICS))
    if kept := _admit_points(rows, job, distinct):
        _replace_points(rows.session, job, kept)


def _replace_points(session: Session, job: tables.Job, points: Sequence[control.MetricPoint]) -> None:
    """Inserts points, in place of any that are stored under the same name and samples."""
    table, places = tables.MetricPoint, {(point.name, point.samples) for point in points}
    replaced = []
    for chunk in _chunks(sorted({point.samples for point in points if point.samples <= job.metrics_reach})):
        stored = select(table.id, table.name, table.samples).filter_by(job_id=job.id, rolled_back=False)
        stored = stored.where(table.name.in_({point.name for point in points}), table.samples.in_(chunk))
        replaced += [row.id for row in session.execute(stored) if (row.name, row.samples) in places]
    for chunk in _chunks(replaced):
        session.execute(delete(table).where(table.id.in_(chunk)))
    origin = {"job_id": job.id, "attempt": job.attempts}
    rows = [{"at": one.at, "name": one.name, "samples": one.samples, "value": one.value} for one in points]
    insert_many(session, table, [origin | row for row in rows])
    job.metric_points -= len(replaced)
    job.metrics_reach = max(job.metrics_reach, *(point.samples for point in points))


def _roll_back(session: Session, job: tables.Job, restored: control.Event) -> None:
    table = tables.MetricPoint
    undone = update(table).filter_by(job_id=job.id, rolled_back=False).where(table.samples > restored.samples)
    session.execute(undone.values(rolled_back=True))
    job.rollbacks += 1
    job.metrics_reach = min(job.metrics_reach, restored.samples)
    # Once the curves are full, they lack the latest values, which a mere pause must not lose.
    if _samples_redone(job, restored) or not job.metrics_full:
        job.metrics = _latest_stored(session, job)


def _latest_stored(session: Session, job: tables.Job) -> dict[str, float]:
    table, latest = tables.MetricPoint, {}
    for name in job.metrics:
        values = select(table.value).filter_by(job_id=job.id, name=name, rolled_back=False)
        for value in session.scalars(values.order_by(table.samples.desc()).limit(1)):
            latest[name] = value
    return latest


def _store_timing(session: Session, job: tables.Job, timing: control.StepTiming) -> None:
    assignments = session.scalars(select(tables.Assignment).filter_by(job_id=job.id, attempt=job.attempts))
    members = [assignment for assignment in assignments if assignment.name in timing.blocks]
    nodes = [node for member in members for node in member.nodes]
    configuration = {
        "job_id": job.id,
        "workers": len(nodes),
        "nodes": len(set(nodes)),
        "blocks": len(members),
        "batch_size": timing.batch_size,
        "local_steps": timing.local_steps,
        "block_rounds": timing.block_rounds,
    }
    mean = session.get(tables.StepTiming, configuration)
    if mean is None:
        mean = tables.StepTiming(**configuration, steps=0, step_s=0, sync_s=0)
        session.add(mean)
    mean.steps = min(mean.steps + timing.steps, _TIMING_MEMORY * timing.steps)
    mean.measured_at = timing.at
    weight = timing.steps / mean.steps
    mean.step_s += weight * (timing.step_s - mean.step_s)
    mean.sync_s += weight * (timing.sync_s - mean.sync_s)


def _chunks(values: list[int]) -> list[list[int]]:
    return [values[start : start + _CHUNK] for start in range(0, len(values), _CHUNK)]
