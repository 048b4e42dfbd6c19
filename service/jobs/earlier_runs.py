"""How long a job is likely to run, going by the jobs that have done the same work before it."""

from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from shoal.service.db import tables
from shoal.spec import JobSpec
from shoal.wire import JobState

_RUNS_COMPARED = 5
_RUNS_READ = 30
"""Runs of the same program may have had another size or other settings, so more are read than compared."""
_NO_EFFECT_ON_TIME = {"name", "labels", "priority", "retries", "time_limit_s", "resumable", "after"}

_job = tables.Job
_SUCCEEDED = (
    select(_job.spec, _job.ran_s)
    .where(_job.fingerprint == bindparam("fingerprint"), _job.state == JobState.SUCCEEDED)
    .where(_job.ran_s > 0, _job.stop.is_(None), _job.continues.is_(None), _job.deleted_at.is_(None))
    .order_by(_job.started_at.desc())
    .limit(_RUNS_READ)
)


def estimates(session: Session, fingerprint: str, specs: Sequence[JobSpec]) -> list[float | None]:
    """For each of these specs of one program, the longest of the last few runs with its settings."""
    found = session.execute(_SUCCEEDED, {"fingerprint": fingerprint})
    runs = [(_work(spec), ran_s) for spec, ran_s in found if _has_one_size(spec)]
    if not runs:
        return [None] * len(specs)
    alike = ([ran_s for work, ran_s in runs if work == own] for own in map(_work, specs))
    return [max(times[:_RUNS_COMPARED], default=None) for times in alike]


def for_new_jobs(
    session: Session, specs: Mapping[str, JobSpec], fingerprints: Mapping[str, str]
) -> dict[str, float | None]:
    """The estimates of several programs' jobs. All three mappings are by the job's id."""
    found: dict[str, float | None] = {}
    for program in set(fingerprints.values()):
        ids = [job_id for job_id, own in fingerprints.items() if own == program]
        found |= zip(ids, estimates(session, program, [specs[job_id] for job_id in ids]), strict=True)
    return found


def refresh(session: Session, fingerprint: str, jobs: Iterable[tables.Job]) -> None:
    """Renews the estimates of those jobs that run this program."""
    if same := [job for job in jobs if job.fingerprint == fingerprint]:
        for job, run_s in zip(same, estimates(session, fingerprint, [job.spec for job in same]), strict=True):
            job.earlier_run_s = run_s


def _has_one_size(spec: JobSpec) -> bool:
    """The time of a job that may be resized says how busy the cluster was."""
    return not spec.elastic or spec.workers.min == spec.workers.max


def _work(spec: JobSpec) -> dict[str, object]:
    return spec.model_dump(exclude=_NO_EFFECT_ON_TIME)
