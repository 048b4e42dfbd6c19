"""How much longer a job will hold its workers, from whatever is known of it."""

from shoal.schedulers.snapshot import Job


def known_left_s(job: Job, by_progress_s: float | None) -> float | None:
    """The time left by its progress, or else by its earlier runs, and at most what its limit leaves."""
    left_s = by_progress_s
    # A job that has outlasted its earlier runs is not like them, and may go on for any time.
    if left_s is None and job.earlier_run_s is not None and job.earlier_run_s > job.ran_s:
        left_s = job.earlier_run_s - job.ran_s
    return min((time_s for time_s in (left_s, allowed_s(job)) if time_s is not None), default=None)


def allowed_s(job: Job) -> float | None:
    """The time that its limit leaves it."""
    return None if job.time_limit_s is None else max(job.time_limit_s - job.ran_s, 0.0)
