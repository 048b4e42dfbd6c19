"""Reads what a trial's job has reported: the results that it is judged by, and the value that ranks it."""

import math
from bisect import bisect_right
from collections.abc import Callable

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from shoal.schedulers.estimates.curve_fit import finite, fit_slaq
from shoal.search_spec import Search
from shoal.service.artifacts import retention
from shoal.service.db import tables
from shoal.service.db.stored import TrainingStatus, TrialResult
from shoal.service.tuning import rungs
from shoal.wire import JobState

_point = tables.MetricPoint


def read(session: Session, search: tables.Search, row: tables.Trial, job: tables.Job) -> None:
    """Brings the trial's results, value and prediction, and the search's peak, up to the job."""
    goal, read_through = search.spec.search, row.read_through
    if goal.metric is None:
        return
    if job.training:
        _read_new_results(session, search, row, job.training)
    kept = best_checkpoint(session, goal, job) if goal.rank_by != "last" else None
    value = (kept or job).metrics.get(goal.metric, math.nan)
    if goal.rank_by == "best":
        is_unchanged = row.read_through == read_through and not job.rollbacks
        best = row.value if is_unchanged else best_value(session, goal, [job.id])
        candidates = [one for one in (value, best) if one is not None and math.isfinite(one)]
        value = max(candidates, key=goal.score, default=math.nan)
    # What a trial has reached within its time limit is a result, like that of one that was stopped early.
    counts = math.isfinite(value) and (
        job.timed_out or job.state not in (JobState.FAILED, JobState.CANCELLED)
    )
    row.value = value if counts else None


def best_value(session: Session, goal: Search, job_ids: list[str]) -> float | None:
    """The best finite value of the metric that these jobs have reported, and that has not been undone."""
    not_undone = (_point.job_id.in_(job_ids), _point.name == goal.metric, ~_point.rolled_back)
    best = func.max(_point.value) if goal.mode == "max" else func.min(_point.value)
    query = select(best).where(*not_undone, _point.value > -math.inf, _point.value < math.inf)
    value = session.scalars(query).one()
    return value if math.isfinite(value) else None


def best_checkpoint(session: Session, goal: Search, job: tables.Job) -> tables.Checkpoint | None:
    """The checkpoint that `checkpoints.best` keeps, if it does so by the search's own goal."""
    kept_by = job.spec.checkpoints.best
    if kept_by is None or (kept_by.metric, kept_by.mode) != (goal.metric, goal.mode):
        return None
    return retention.best(retention.list_kept(session, job.id), kept_by)


def _read_new_results(
    session: Session, search: tables.Search, row: tables.Trial, training: TrainingStatus
) -> None:
    goal = search.spec.search
    query = select(_point.id, _point.name, _point.samples, _point.value).where(_point.id > row.read_through)
    points = session.execute(query.filter_by(job_id=row.job_id, rolled_back=False).order_by(_point.id)).all()
    row.read_through = points[-1].id if points else row.read_through
    if not (points := [point for point in points if point.name == goal.metric]):
        return
    periods_at = _period_counter(session, goal, row.job_id, training, min(point.samples for point in points))
    results = list(row.results)
    for point_id, _, samples, value in points:
        if math.isfinite(value) and (search.peak is None or goal.score(value) > goal.score(search.peak)):
            search.peak = value
        periods = math.floor(periods_at(samples) + 1e-9)
        if periods >= rungs.next_kept(results[-1].periods if results else 0):
            results.append(TrialResult(point_id, periods, samples, value))
    if len(results) > len(row.results):
        row.results, row.predicted = results, _predict(goal, results, training.total_samples)


def _period_counter(
    session: Session, goal: Search, job_id: str, training: TrainingStatus, start: int
) -> Callable[[int], float]:
    """Gives the grace periods that lie before a position, in samples or steps, from `start` on."""
    if goal.grace_samples or training.unit == "samples":
        # A stream's epoch has no size until its first shard has ended.
        period = goal.grace_samples or goal.grace_epochs * (training.dataset_size or math.inf)
        return lambda samples: samples / period
    # Without a Loop, each value of the metric counts as an epoch, whatever the script's steps are. The one
    # at step 0 does not: many scripts evaluate before they train, and a verdict on that would be chance.
    counted = (_point.job_id == job_id, _point.name == goal.metric, ~_point.rolled_back, _point.samples > 0)
    earlier = session.scalars(select(func.count()).where(*counted, _point.samples < start)).one()
    later = sorted(session.scalars(select(_point.samples).where(*counted, _point.samples >= start)))
    return lambda step: (earlier + bisect_right(later, step)) / goal.grace_epochs


def _predict(goal: Search, results: list[TrialResult], total_samples: int) -> float | None:
    """Its last value, until there are enough to fit a curve to."""
    if not math.isfinite(results[-1].value):
        return None
    fit = fit_slaq(finite(tuple((result.samples, -goal.score(result.value)) for result in results)))
    return goal.score(-fit.at(total_samples)) if fit and total_samples else results[-1].value
