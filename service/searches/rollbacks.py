"""Takes out of a search the values that a trial's return to a checkpoint has undone."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.service.db import tables
from shoal.service.searches.results import best_value
from shoal.service.searches.trials import Trial

_point = tables.MetricPoint


def withdraw_results(session: Session, search: tables.Search, trial: Trial) -> bool:
    """Drops a trial's undone results, so that it is judged there again. Returns whether it had any."""
    row, job = trial
    if not job.rollbacks:
        return False
    undone = select(_point.id).filter_by(job_id=job.id, name=search.spec.search.metric, rolled_back=True)
    results = list(row.results)
    while results:
        # A result's own point is gone if a later report at the same position has replaced it.
        last = results[-1]
        if not session.scalar(undone.where(_point.samples == last.samples, _point.id >= last.order)):
            break
        results.pop()
    if len(results) == len(row.results):
        return False
    row.results, row.predicted = results, None
    return True


def withdraw_peak(session: Session, search: tables.Search, trial: Trial) -> bool:
    """Finds the search's peak again if it was an undone value of this trial. Returns whether it was."""
    goal = search.spec.search
    if not trial.job.rollbacks or search.peak is None:
        return False
    at_peak = select(_point.rolled_back).filter_by(job_id=trial.job.id, name=goal.metric, value=search.peak)
    if set(session.scalars(at_peak)) != {True}:
        return False
    job_ids = session.scalars(select(tables.Trial.job_id).filter_by(search_id=search.id))
    search.peak = best_value(session, goal, list(job_ids))
    return True
