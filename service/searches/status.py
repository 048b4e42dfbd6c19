"""A search's status: what it has spent, whether it is over, and why."""

from shoal.service.active.rows import ActiveRows
from shoal.service.db import notifying, tables
from shoal.service.searches import outcome
from shoal.service.searches.trials import Trial, load
from shoal.text import format_duration
from shoal.wire import JobState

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
        state, reason = outcome.of(rows.session, search, load(rows.session, search))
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
        notifying.tell_of_end(rows.session, search, rows.now)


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
    without_loop = next((trial for trial in open_trials if trial.job.unit == "steps"), None)
    past_an_epoch = any(trial.job.training and trial.job.training.epoch for trial in open_trials)
    if goal.metric and search.peak is None and (without_loop or past_an_epoch):
        summary += f" None has reported {goal.metric!r} yet."
    if without_loop and (name := outcome.find_unpassed_setting(goal, without_loop)):
        summary += f" {name} is not in `command` or `env`, so the script must read it from job_params()."
    return summary


def _stop_clock(search: tables.Search, now: float) -> None:
    if search.running_since is not None:
        search.elapsed_s, search.running_since = search.elapsed_s + now - search.running_since, None
