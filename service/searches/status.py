"""A search's status: what it has spent, whether it is over, and why."""

import re

from shoal.service.active.rows import ActiveRows
from shoal.service.db import tables
from shoal.service.searches.trials import Trial, load
from shoal.text import format_duration
from shoal.wire import JobState

ALIKE_FAILURES = 5
"""After this many equal failures, with nothing reported by any trial, the spec is taken to be at fault."""
_DRIVER_FAILS = "Its driver keeps failing; see ray.log in the server's home."


def update_totals(rows: ActiveRows, search: tables.Search, current: list[Trial]) -> None:
    for trial in current:
        search.worker_s += trial.job.worker_s - trial.row.counted_s
        trial.row.counted_s = trial.job.worker_s
        search.ended += trial.row.ended
    if search.wanted != "run":
        _stop_clock(search, rows.now)
    elif search.running_since is None and any(trial.job.workers for trial in current):
        search.running_since = rows.now


def spent_budget(search: tables.Search, now: float) -> str | None:
    """Which budget has run out, apart from the number of trials."""
    goal = search.spec.search
    if goal.target is not None and search.peak is not None and goal.score(search.peak - goal.target) >= 0:
        return f"the target of {goal.target:g} is reached"
    if goal.worker_hours and search.worker_s >= goal.worker_hours * 3600:
        return f"the budget of {goal.worker_hours:g} worker-hours is spent"
    running_s = 0 if search.running_since is None else now - search.running_since
    if goal.time_s and search.elapsed_s + running_s >= goal.time_s:
        return f"the budget of {format_duration(goal.time_s)} is spent"
    return None


def find_unreported_metric(search: tables.Search, ended: list[Trial]) -> str | None:
    """Says so if a trial has run to its end without reporting the metric."""
    metric = search.spec.search.metric
    for trial in ended:
        if trial.job.state == JobState.SUCCEEDED and not trial.job.stop and metric not in trial.job.metrics:
            reported = ", ".join(sorted(trial.job.metrics)[:20]) or "nothing"
            return f"Trial {trial.row.number} never reported {metric!r}. It reported {reported}."
    return None


def find_common_failure(ended: list[Trial]) -> str | None:
    """Says so if enough trials have ended, all with the same error apart from its numbers.

    Trials that diverged are left out: their settings were poor, and others may do well.
    """
    ended = [trial for trial in ended if not trial.diverged]
    causes = {re.sub(r"\d+(\.\d+)?(e[-+]?\d+)?", "#", trial.job.reason) for trial in ended}
    if len(ended) >= ALIKE_FAILURES and len(causes) == 1 and ended[0].job.state == JobState.FAILED:
        return f"The first {len(ended)} trials failed alike. {ended[0].job.reason}"
    return None


def update_state(
    rows: ActiveRows,
    search: tables.Search,
    open_trials: list[Trial],
    fault: str | None,
    *,
    driver_fails: bool,
) -> None:
    """Gives a search its state and reason."""
    goal = search.spec.search
    if search.wanted == "cancel":
        state, reason = (
            (search.state, "Cancelling.") if open_trials else (JobState.CANCELLED, "Cancelled on request.")
        )
    elif fault and not open_trials:
        state, reason = JobState.FAILED, fault
    elif not open_trials and (search.ending or search.made >= goal.trial_count):
        state, reason = _outcome(search, load(rows.session, search))
    elif search.wanted == "pause":
        paused = all(trial.job.state == JobState.PAUSED for trial in open_trials)
        state, reason = (JobState.PAUSED, "Paused on request.") if paused else (search.state, "Pausing.")
    else:
        state = JobState.QUEUED if search.running_since is None else JobState.RUNNING
        reason = _DRIVER_FAILS if driver_fails else fault or _progress(search, open_trials)
    search.state, search.reason = state, reason
    if state.final:
        search.finished_at = rows.now
        _stop_clock(search, rows.now)


def _progress(search: tables.Search, open_trials: list[Trial]) -> str:
    goal = search.spec.search
    if search.ending:
        return f"Its trials are stopping: {search.ending}."
    if not search.made:
        return "Starting Tune."
    training = sum(trial.job.state == JobState.RUNNING for trial in open_trials)
    summary = f"Trials: {search.ended} of {goal.trial_count} ended, {training} running."
    if open_trials and not training:
        return f"{summary} Trial {open_trials[0].row.number}: {open_trials[0].job.reason}"
    if search.peak is None and any(trial.job.training and trial.job.training.epoch for trial in open_trials):
        return f"{summary} None has reported {goal.metric!r} yet."
    return summary


def _outcome(search: tables.Search, trials: list[Trial]) -> tuple[JobState, str]:
    """How a search ends, once all its trials have."""
    goal = search.spec.search
    valued = [(trial.row.value, trial.row.number) for trial in trials if trial.row.value is not None]
    why = (search.ending or "every trial has ended").capitalize()
    if not valued:
        last = f" Trial {trials[-1].row.number}: {trials[-1].job.reason}" if trials else ""
        return JobState.FAILED, f"{why}, and no trial has a value of {goal.metric}.{last}"
    value, number = max(valued, key=lambda pair: goal.score(pair[0]))
    return JobState.SUCCEEDED, f"{why}. The best is trial {number}, with {goal.metric} {value:.4g}."


def _stop_clock(search: tables.Search, now: float) -> None:
    if search.running_since is not None:
        search.elapsed_s, search.running_since = search.elapsed_s + now - search.running_since, None
