"""Makes trials, reads what their jobs report, and stops them."""

import math
import re
from typing import NamedTuple

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from shoal.errors import Invalid
from shoal.schedulers import Resources
from shoal.schedulers.estimates.curve_fit import finite, fit_slaq
from shoal.search_spec import Search, Settings
from shoal.service.active.rows import ActiveRows
from shoal.service.artifacts import retention
from shoal.service.coordinator.control import Rung
from shoal.service.db import scheduler_inputs, tables
from shoal.service.db.stored import TrainingStatus, TrialResult
from shoal.service.searches import space
from shoal.service.tuning import rungs
from shoal.service.tuning.protocol import Result, TrialRecord
from shoal.wire import JobState

CEILING_WAIT_S = 300
"""How long a trial waits for its tenant's ceiling to be raised to its minimum."""

ENDED = tables.Trial.ended.is_(True)

_DIVERGED = re.compile("^Training diverged", re.MULTILINE)


class Trial(NamedTuple):
    row: tables.Trial
    job: tables.Job

    @property
    def diverged(self) -> bool:
        """Whether its job failed because its steps were not finite. That is a poor result, not a crash."""
        return self.job.state == JobState.FAILED and bool(_DIVERGED.search(self.job.error or ""))

    def record(self, goal: Search) -> TrialRecord:
        row, job = self
        over = job.state.final or job.stop is not None
        not_finite = self.diverged or not math.isfinite(job.metrics.get(goal.metric, 0))
        diverged = row.value is None and not_finite
        results = [Result(one.order, one.periods, one.samples, one.value) for one in row.results]
        return TrialRecord(row.number, row.settings, results, row.value, over, diverged)


def load(session: Session, search: tables.Search, *conditions: ColumnElement[bool]) -> list[Trial]:
    query = select(tables.Trial, tables.Job).join(tables.Job)
    query = query.where(tables.Trial.search_id == search.id, *conditions)
    return [Trial(*pair) for pair in session.execute(query.order_by(tables.Trial.number))]


def open_job_ids(session: Session, searches: list[tables.Search]) -> set[str]:
    ids = [search.id for search in searches]
    query = select(tables.Trial.job_id).where(tables.Trial.search_id.in_(ids), ~ENDED)
    return set(session.scalars(query)) if searches else set()


def make(rows: ActiveRows, search: tables.Search, settings: Settings) -> Trial:
    """Adds a trial and its job. If the settings make no valid spec, that job has failed already."""
    try:
        spec, fault = space.trial_spec(search.spec, settings), None
    except Invalid as error:
        spec, fault = space.common_spec(search.spec), str(error)
    search.made += 1
    spec = spec.model_copy(update={"name": f"{search.name[:190]}-{search.made}"})
    spec = scheduler_inputs.with_default_gpus(spec, rows.cluster, rows.nodes.values())
    job = rows.add_job(spec, f"search {search.id}")
    row = tables.Trial(search_id=search.id, number=search.made, job_id=job.id, settings=settings)
    rows.session.add(row)
    rows.session.flush()
    if fault:
        rows.set_state(job, JobState.FAILED, f"Its settings make no spec: {fault}")
    else:
        # Its coordinator starts while it waits, so that it can take a block the moment that one is free.
        rows.begin_attempt(job)
    return Trial(row, job)


def update(rows: ActiveRows, search: tables.Search, trial: Trial) -> None:
    """Brings a trial's row up to its job, and ends a job that can come to nothing."""
    row, job, goal = *trial, search.spec.search
    if job.training:
        _read_new_results(rows.session, search, trial, job.training)
    best = best_checkpoint(rows.session, goal, job)
    value = (best or job).metrics.get(goal.metric, math.nan)
    counts = math.isfinite(value) and job.state not in (JobState.FAILED, JobState.CANCELLED)
    row.value = value if counts else None
    if job.state.final:
        row.ended, row.predicted = True, None
    else:
        _enforce_ceiling(rows, trial)


def best_checkpoint(session: Session, goal: Search, job: tables.Job) -> tables.Checkpoint | None:
    """The checkpoint that ranks a trial, if `checkpoints.best` keeps one by the search's own goal."""
    kept_by = job.spec.checkpoints.best
    if kept_by is None or (kept_by.metric, kept_by.mode) != (goal.metric, goal.mode):
        return None
    return retention.best(retention.list_kept(session, job.id), goal)


def stop(rows: ActiveRows, job: tables.Job, reason: str) -> None:
    """Ends training as a stop rule does: the job saves, runs the code after its loop, and succeeds."""
    if job.stop is None and not job.state.final and job.wanted != "cancel":
        rows.stop_training(job, reason)
        if not job.samples:
            ask_to(rows, job, "cancel", reason)


def ask_to(rows: ActiveRows, job: tables.Job, wanted: tables.Wanted, why: str) -> None:
    if not job.state.final and job.wanted not in (wanted, "cancel"):
        rows.set_wanted(job, wanted, f"Asked to {wanted} by its search: {why}.")


def next_rung(goal: Search, passed: int) -> Rung | None:
    """Where a trial is judged next, once it has passed so many grace periods."""
    if goal.early_stopping == "none":
        return None
    periods = rungs.next_judged(goal, passed)
    return Rung(goal.metric, periods * (goal.grace_samples or goal.grace_epochs), not goal.grace_samples)


def verdict(goal: Search, result: Result) -> str:
    rule = "was not among the best" if goal.early_stopping == "asha" else "was worse than the median"
    if not math.isfinite(result.value):
        rule = "was not a finite number"
    return f"{goal.metric} {result.value:.4g} {rule} at {result.samples:,} samples"


def _read_new_results(
    session: Session, search: tables.Search, trial: Trial, training: TrainingStatus
) -> None:
    row, goal, table = trial.row, search.spec.search, tables.MetricPoint
    # A stream's epoch has no size until its first shard has ended.
    period_samples = goal.grace_samples or goal.grace_epochs * (training.dataset_size or math.inf)
    points = select(table.id, table.name, table.samples, table.value).where(table.id > row.read_through)
    points = points.filter_by(job_id=row.job_id, rolled_back=False).order_by(table.id)
    results = list(row.results)
    for point_id, name, samples, value in session.execute(points).all():
        row.read_through = point_id
        if name != goal.metric:
            continue
        if math.isfinite(value) and (search.peak is None or goal.score(value) > goal.score(search.peak)):
            search.peak = value
        periods = math.floor(samples / period_samples + 1e-9)
        if periods >= rungs.next_kept(results[-1].periods if results else 0):
            results.append(TrialResult(point_id, periods, samples, value))
    if len(results) > len(row.results):
        row.results, row.predicted = results, _predict(goal, results, training.total_samples)


def _predict(goal: Search, results: list[TrialResult], total_samples: int) -> float | None:
    """Its last value, until there are enough to fit a curve to."""
    if not math.isfinite(results[-1].value):
        return None
    fit = fit_slaq(finite(tuple((result.samples, -goal.score(result.value)) for result in results)))
    return goal.score(-fit.at(total_samples)) if fit and total_samples else results[-1].value


def _enforce_ceiling(rows: ActiveRows, trial: Trial) -> None:
    row, job = trial
    request = scheduler_inputs.request(job.id, job.spec)
    ceiling = scheduler_inputs.tenant(rows.tenants[job.tenant]).ceiling
    if job.wanted != "run" or ceiling.left(Resources()).fits(request.worker) >= request.min_workers:
        row.over_ceiling_since = None
    elif row.over_ceiling_since is None:
        row.over_ceiling_since = rows.now
    elif rows.now - row.over_ceiling_since > CEILING_WAIT_S:
        rows.stop_training(job, reason := "its tenant's ceiling is below its minimum")
        ask_to(rows, job, "cancel", reason)
