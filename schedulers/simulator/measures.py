"""The figures that sum up a replay: completion times, fairness, resizes and guarantees."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from shoal.schedulers.estimates.speed import Floats
from shoal.schedulers.simulator.applications import Application, packed
from shoal.schedulers.simulator.engine import TICK_S, Replay
from shoal.schedulers.simulator.jobs import SimulatedJob


@dataclass(frozen=True)
class Summary:
    """The figures of one replay. JCT is a job's completion time, from its submission."""

    jobs: int
    mean_jct_s: float
    p99_jct_s: float
    makespan_s: float  # From the first submission to the last job's end.
    fair_fraction: float  # The fraction of jobs with ρ < 2; see `finish_time_fairness`.
    max_rho: float
    resizes_per_job: float
    mean_time_to_90_s: float | None  # To 90% of a job's fall in loss; None without curves.
    below_guarantee_fraction: float | None  # Of the time that tenants had jobs; None without guarantees.
    largest_jobs_wait_s: float  # The longest time without workers, among the largest 1% of the jobs.


def summarise(replay: Replay) -> Summary:
    jcts, rhos = completion_times_s(replay), finish_time_fairness(replay)
    to_90 = [time_s for job in replay.jobs if (time_s := _time_to_90_s(job)) is not None]
    return Summary(
        jobs=len(jcts),
        mean_jct_s=float(jcts.mean()),
        p99_jct_s=float(np.percentile(jcts, 99)),
        makespan_s=max(job.epoch_ended_at_s[-1] for job in replay.jobs) - replay.jobs[0].submission.time_s,
        fair_fraction=float((rhos < 2).mean()),
        max_rho=float(rhos.max()),
        resizes_per_job=sum(job.moves for job in replay.jobs) / len(jcts),
        mean_time_to_90_s=float(np.mean(to_90)) if to_90 else None,
        below_guarantee_fraction=replay.short_s / replay.owed_s if replay.owed_s else None,
        largest_jobs_wait_s=_longest_wait_of_largest_s(replay),
    )


def completion_times_s(replay: Replay) -> Floats:
    return np.array([job.epoch_ended_at_s[-1] - job.submission.time_s for job in replay.jobs])


def finish_time_fairness(replay: Replay) -> Floats:
    """Themis's ρ for each job: its completion time over that alone on 1/N of the cluster.

    N is the mean number of unfinished jobs during its life. Alone, it has its best size within that
    share, and the best batch in each epoch if it may adapt. It still waits for a tick and for its start.
    """
    setup = replay.setup
    starts = np.array([job.submission.time_s for job in replay.jobs])
    ends = starts + completion_times_s(replay)
    times = np.concatenate([starts, ends])
    mean_jobs = _time_averages(times, np.repeat([1.0, -1.0], len(starts)), starts, ends)
    changed_at, gpus = np.array(replay.capacity, dtype=float).T
    capacities = _time_averages(changed_at, np.diff(gpus, prepend=0), starts, ends)

    alone_s = []
    for job, share in zip(replay.jobs, capacities / mean_jobs, strict=True):
        submission, app = job.submission, job.submission.application
        batch = None if setup.adaptive_batch and app.scales else submission.batch
        most = min(int(share + 1e-9), app.max_gpus, (batch or app.max_batch) // app.worker_batches[0])
        sizes = range(1, max(most, 1) + 1) if app.scales else [submission.gpus]
        train_s = min(_training_s(app, size, setup.gpus_per_node, batch) for size in sizes)
        first_tick_s = max(1, math.ceil(submission.time_s / TICK_S)) * TICK_S
        alone_s.append(first_tick_s - submission.time_s + setup.costs.start_s + train_s)
    rhos: Floats = (ends - starts) / np.array(alone_s)
    return rhos


def _longest_wait_of_largest_s(replay: Replay) -> float:
    gpus = np.array([job.submission.gpus for job in replay.jobs])
    waits_s = completion_times_s(replay) - [job.held_s for job in replay.jobs]
    # Ties count as large too, unless that would take in every job.
    least = max(np.percentile(gpus, 99, method="higher"), min(gpus.min() + 1, gpus.max()))
    return float(waits_s[gpus >= least].max())


def _time_averages(times: Floats, steps: Floats, starts: Floats, ends: Floats) -> Floats:
    """The mean over each interval of a level that changes by `steps` at `times`."""
    order = times.argsort(kind="stable")
    times = np.append(times[order], max(times.max(), ends.max()) + 1)
    area = np.concatenate([[0.0], np.cumsum(steps[order].cumsum() * np.diff(times))])
    means: Floats = (np.interp(ends, times, area) - np.interp(starts, times, area)) / (ends - starts)
    return means


@cache
def _training_s(app: Application, gpus: int, per_node: int, batch: int | None) -> float:
    """The time to train alone at this size. Without a batch, each epoch has its best one."""
    least = max(app.base_batch, gpus * app.worker_batches[0])
    batches = [batch] if batch else np.geomspace(least, app.max_batch, 24).round().astype(int).tolist()
    steps = [app.global_step(packed(gpus, per_node), choice) for choice in batches]
    rates = np.max([app.gains(step.batch) / step.step_s for step in steps], axis=0)
    return float((np.diff(app.epoch_ends, prepend=0) / rates).round().sum())


def _time_to_90_s(job: SimulatedJob) -> float | None:
    loss = job.submission.application.run_at(job.submission.batch).loss
    if (fall := loss[0] - loss.min()) <= 0:
        return None
    return job.epoch_ended_at_s[int((loss[0] - loss >= 0.9 * fall).argmax())] - job.submission.time_s
