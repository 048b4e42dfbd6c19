"""Makes trials, keeps their rows up to date, and stops them."""

import math
import re
from typing import NamedTuple

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from shoal.errors import Invalid
from shoal.schedulers import Holdings
from shoal.search_spec import Search, Settings
from shoal.service.active.rows import ActiveRows
from shoal.service.coordinator.control import Rung
from shoal.service.db import scheduler_inputs, tables
from shoal.service.searches import ranking, results, space
from shoal.service.tuning import rungs
from shoal.service.tuning.protocol import Result, TrialRecord
from shoal.wire import JobState

CEILING_WAIT_S = 300
"""How long a trial waits for a ceiling of its tenant's to be raised to its minimum."""

ENDED = tables.Trial.ended.is_(True)

_DIVERGED = re.compile("^Training diverged", re.MULTILINE)


class Trial(NamedTuple):
    row: tables.Trial
    job: tables.Job

    @property
    def diverged(self) -> bool:
        """Whether its job failed because its steps were not finite. That is a poor result, not a crash."""
        return self.job.state == JobState.FAILED and bool(_DIVERGED.search(self.job.error or ""))

    def why_without_value(self, goal: Search) -> str | None:
        """Says so if its job has succeeded, and yet has left nothing to rank it by."""
        if goal.metric is None or self.job.state != JobState.SUCCEEDED or self.row.value is not None:
            return None
        if goal.metric not in self.job.metrics:
            return f"It never reported {goal.metric!r}, so it has no rank."
        last = str(self.job.metrics[goal.metric]).replace("nan", "NaN")
        return f"It diverged: its last {goal.metric} is {last}, so it has no rank."

    @property
    def crashed(self) -> bool:
        has_result = self.diverged or self.job.timed_out
        return self.job.state in (JobState.FAILED, JobState.CANCELLED) and not has_result

    def loses_work_if_stopped(self, goal: Search) -> bool:
        """Whether it has no Loop and is not resumable. Until it reports, its spec has to tell."""
        if self.job.spec.saves_on_sigterm:
            return False
        if self.job.training:
            return self.job.unit == "steps"
        return not self.job.spec.elastic or goal.metric is None  # A job array seldom has a Loop.

    def record(self, goal: Search) -> TrialRecord:
        row, job = self
        over = job.state.final or job.stop is not None
        not_finite = self.diverged or not math.isfinite(job.metrics.get(goal.metric or "", 0))
        diverged = row.value is None and not_finite
        judged = [Result(one.order, one.periods, one.samples, one.value) for one in row.results]
        return TrialRecord(row.number, row.settings, judged, row.value, over, diverged)


def load(session: Session, search: tables.Search, *conditions: ColumnElement[bool]) -> list[Trial]:
    query = select(tables.Trial, tables.Job).join(tables.Job)
    query = query.where(tables.Trial.search_id == search.id, *conditions)
    return [Trial(*pair) for pair in session.execute(query.order_by(tables.Trial.number))]


def with_their_repeats(session: Session, search: tables.Search, some: list[Trial]) -> list[Trial]:
    goal = search.spec.search
    if goal.repeats == 1:
        return some
    settings = {goal.setting_of(trial.row.number) for trial in some}
    numbers = [number for number in range(1, search.made + 1) if goal.setting_of(number) in settings]
    return load(session, search, tables.Trial.number.in_(numbers))


def open_job_ids(session: Session, searches: list[tables.Search]) -> set[str]:
    ids = [search.id for search in searches]
    query = select(tables.Trial.job_id).where(tables.Trial.search_id.in_(ids), ~ENDED)
    return set(session.scalars(query)) if searches else set()


def make(rows: ActiveRows, search: tables.Search, settings: Settings) -> Trial:
    """Adds a trial and its job. If the settings make no valid spec, that job has failed already."""
    repeat = search.made % search.spec.search.repeats
    try:
        spec, fault = space.trial_spec(search.spec, settings, repeat), None
    except Invalid as error:
        spec, fault = space.common_spec(search.spec), str(error)
    search.made += 1
    spec = spec.model_copy(update={"name": f"{search.name[:190]}-{search.made}"})
    spec = scheduler_inputs.with_default_gpus(spec, rows.cluster, rows.nodes.values())
    job = rows.add_job(spec, f"search {search.id}", search.owner)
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
    row, job = trial
    results.read(rows.session, search, row, job)
    if job.state.final:
        if not row.ended and (why := trial.why_without_value(search.spec.search)):
            job.reason = f"{job.reason} {why}"
        row.ended, row.predicted = True, None
    else:
        _enforce_ceiling(rows, trial)


def stop(rows: ActiveRows, job: tables.Job, reason: str) -> None:
    """Ends training as a stop rule does, so that the job succeeds. One that has not begun is cancelled."""
    if job.stop is None and not job.state.final and job.wanted != "cancel":
        rows.stop_training(job, reason)
        if not job.samples and job.unit == "samples":
            ask_to(rows, job, "cancel", reason)


def ask_to(rows: ActiveRows, job: tables.Job, wanted: tables.Wanted, why: str) -> None:
    if not job.state.final and job.wanted not in (wanted, "cancel"):
        rows.set_wanted(job, wanted, f"Asked to {wanted} by its search: {why}.")


def next_rung(goal: Search, passed: int) -> Rung | None:
    """Where a trial is judged next, once it has passed so many grace periods."""
    if goal.metric is None or goal.early_stopping == "none":
        return None
    periods = rungs.next_judged(goal, passed)
    return Rung(goal.metric, periods * (goal.grace_samples or goal.grace_epochs), not goal.grace_samples)


def verdict(goal: Search, result: Result, unit: str) -> str:
    rule = "was not among the best" if goal.early_stopping == "asha" else "was worse than the median"
    if not math.isfinite(result.value):
        rule = "was not a finite number"
    judged = goal.metric if goal.repeats == 1 else f"its setting's mean {goal.metric}"
    position = f"step {result.samples:,}" if unit == "steps" else f"{result.samples:,} samples"
    return f"{judged} {ranking.format_value(result.value)} {rule} at {position}"


def _enforce_ceiling(rows: ActiveRows, trial: Trial) -> None:
    row, job = trial
    request = scheduler_inputs.request(job.id, job.spec)
    ceilings = Holdings({job.tenant: scheduler_inputs.tenant(rows.tenants[job.tenant])})
    if job.wanted != "run" or ceilings.allowed(request) >= request.min_workers:
        row.over_ceiling_since = None
    elif row.over_ceiling_since is None:
        row.over_ceiling_since = rows.now
    elif rows.now - row.over_ceiling_since > CEILING_WAIT_S:
        which = (
            "ceiling"
            if ceilings.allowed_by_tenant(request) < request.min_workers
            else "ceiling for each user"
        )
        rows.stop_training(job, reason := f"its tenant's {which} is below its minimum")
        ask_to(rows, job, "cancel", reason)
