"""How a search ends once all its trials have, and the faults of a spec that its trials bring to light."""

import math
import re

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal import placeholders
from shoal.search_space import Space
from shoal.search_spec import SEED, Search
from shoal.service.db import tables
from shoal.service.searches import ranking
from shoal.service.searches.trials import Trial
from shoal.wire import JobState

ALIKE_FAILURES = 5
"""After this many equal failures, with nothing reported by any trial, the spec is taken to be at fault."""
_MOST_LISTED = 10


def of(session: Session, search: tables.Search, trials: list[Trial]) -> tuple[JobState, str]:
    goal, unread = search.spec.search, find_unread_setting(session, search, trials)
    if goal.metric is None:
        state, reason = _of_array(search, trials)
        return state, f"{reason} {unread}" if unread else reason
    if unread:
        return JobState.FAILED, unread
    why = (search.ending or "every trial has ended").capitalize()
    if not (places := ranking.places(goal, {row.number: row.value for row, _ in trials})):
        last = f" Trial {trials[-1].row.number}: {trials[-1].job.reason}" if trials else ""
        return JobState.FAILED, f"{why}, and no trial has a value of {goal.metric}.{last}"
    sentences = [f"{why}.", *_about_winner(goal, places, trials[places[0].best - 1].job)]
    if silent := [trial for trial in trials if _never_reported(goal, trial)]:
        sentences.append(f"These trials never reported {goal.metric!r}, and have no rank: {_listed(silent)}.")
    if diverged := [trial for trial in trials if _diverged(goal, trial)]:
        sentences.append(f"These trials diverged, and have no rank: {_listed(diverged)}.")
    return JobState.SUCCEEDED, " ".join(sentences)


def find_unreported_metric(goal: Search, ended: list[Trial]) -> str | None:
    """Says so if a trial has run to its end without reporting the metric."""
    for trial in ended:
        if _never_reported(goal, trial):
            reported = ", ".join(sorted(trial.job.metrics)[:20])
            advice = "nothing: call shoal.report or loop.report in the script"
            return (
                f"Trial {trial.row.number} never reported {goal.metric!r}. It reported {reported or advice}."
            )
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


def find_unread_setting(session: Session, search: tables.Search, trials: list[Trial]) -> str | None:
    """Says so if a trial has succeeded although its script never got a parameter that the search varies."""
    succeeded = {trial.job.id: trial for trial in trials if trial.job.state == JobState.SUCCEEDED}
    event = tables.Event
    warned = select(event.job_id).where(
        event.kind == "warning", event.message.startswith(placeholders.UNREAD)
    )
    for job_id in session.scalars(warned.where(event.job_id.in_(succeeded))) if succeeded else ():
        if name := find_unpassed_setting(search.spec.search, trial := succeeded[job_id]):
            return (
                f"{name} never reached the script of trial {trial.row.number}, so it changes nothing. "
                f"Put ${{{name}}} in `command` or `env`, or read it from job_params()."
            )
    return None


def find_unpassed_setting(goal: Search, trial: Trial) -> str | None:
    """A parameter that varies, and that none of the trial's placeholders stands for."""
    varied = Space(goal).cells(trial.row.settings)
    in_params = [name for name in varied if name.partition(".")[0] == "params"]
    return next(iter(placeholders.unpassed(trial.job.spec, in_params)), None)


def _of_array(search: tables.Search, trials: list[Trial]) -> tuple[JobState, str]:
    wanted = search.spec.search.trial_count
    unfinished = [one for one in trials if one.job.state != JobState.SUCCEEDED or one.job.stopped_early]
    if not unfinished and len(trials) == wanted:
        return JobState.SUCCEEDED, "Every trial has succeeded."
    sentences = [f"Only {len(trials) - len(unfinished)} of {wanted} trials succeeded."]
    if search.ending:
        sentences.append(f"{search.ending.capitalize()}.")
    failed = [trial for trial in unfinished if trial.job.state == JobState.FAILED]
    if stopped := [trial for trial in unfinished if trial not in failed]:
        sentences.append(f"Stopped or cancelled: {_listed(stopped)}.")
    if failed:
        sentences.append(f"Failed: {_listed(failed)}. Trial {failed[0].row.number}: {failed[0].job.reason}")
    return JobState.FAILED, " ".join(sentences)


def _about_winner(goal: Search, places: list[ranking.Place], job: tables.Job) -> list[str]:
    place = places[0]
    value = place.values[place.best]
    written = ranking.format_value(value, (other for one in places for other in one.values.values()))
    sentences = [f"The best is trial {place.best}, with {goal.metric} {written}."]
    if goal.repeats > 1:
        spread = "" if place.spread is None else f" ± {place.spread:.2g}"
        seeds = f"{len(place.values)} of {goal.repeats} seeds"
        mean = ranking.format_value(place.mean, (one.mean for one in places))
        sentences.append(f"Its settings have the best mean, {mean}{spread} over {seeds}.")
        if place.spread == 0:
            sentences.append(f"Each seed gave the same value: check that the script uses {SEED}.")
    if job.timed_out:
        sentences.append("It reached its time limit before it had finished.")
    if job.unit == "steps":  # No checkpoint holds such a script's weights, so its own files have to do.
        if (last := job.metrics.get(goal.metric or "", value)) != value:
            written = ranking.format_value(last, [value])
            sentences.append(f"Its last value was {written}, and its files are as the script left them.")
        if job.stopped_early:
            sentences.append("It was stopped early, so it lacks any file that the script writes at its end.")
    return sentences


def _never_reported(goal: Search, trial: Trial) -> bool:
    job = trial.job
    return job.state == JobState.SUCCEEDED and not job.stop and goal.metric not in job.metrics


def _diverged(goal: Search, trial: Trial) -> bool:
    last = trial.job.metrics.get(goal.metric or "", 0)
    return trial.job.state == JobState.SUCCEEDED and trial.row.value is None and not math.isfinite(last)


def _listed(trials: list[Trial]) -> str:
    more = f" and {len(trials) - _MOST_LISTED} more" if len(trials) > _MOST_LISTED else ""
    return ", ".join(f"{row.number} ({job.id})" for row, job in trials[:_MOST_LISTED]) + more
