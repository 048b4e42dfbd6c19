"""Puts new jobs in the queue, many at a time."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from shoal.access_wire import Role
from shoal.errors import Conflict, ShoalError, Unavailable
from shoal.service.context import Context
from shoal.service.db import stored, tables
from shoal.service.db.database import insert_many, retry_if_raced
from shoal.service.db.job_state import copying_reason, waiting_reason
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller, find_job, sha256
from shoal.service.jobs import admission, chains, earlier_runs, priorities, spec_warnings, starting_weights
from shoal.spec import JobSpec
from shoal.wire import JobState

_WITH_IDS = select(tables.Job).where(tables.Job.id.in_(bindparam("ids")))
_WITH_KEYS = select(*tables.Job.__table__.c["tenant", "idempotency_key", "id", "request_sha256"]).where(
    tables.Job.tenant.in_(bindparam("tenants")), tables.Job.idempotency_key.in_(bindparam("keys"))
)
_NEVER = 1e11
"""A replica of release 0.1.0 would start a continued job without its state. It does wait for `retry_at`."""
_ByKey = dict[tuple[str, str | None], tuple[str, str]]
"""The id of a job and the digest of its request, by its tenant and idempotency key."""


@dataclass(frozen=True)
class JobRequest:
    caller: Caller
    spec: JobSpec
    key: str | None
    continues: str | None = None

    @property
    def digest(self) -> str:
        digest = request_digest(self.spec)
        return sha256(f"{digest} continues {self.continues}") if self.continues else digest


@dataclass(frozen=True)
class _NewJob:
    spec: JobSpec
    submitter: str
    owner: str | None
    key: str | None = None
    digest: str = ""
    awaited: Sequence[str] = ()
    """Those of its parents that have yet to succeed."""
    continues: tables.Job | None = None
    id: str = field(default_factory=lambda: f"j{secrets.token_hex(5)}")

    @property
    def name(self) -> str:
        return self.spec.name or self.spec.recipe or self.id


def accept(context: Context, requests: list[JobRequest]) -> Sequence[tables.Job | Exception]:
    """Returns each request's job or refusal. They share a transaction, and are tried alone if it fails."""
    try:
        return _accept(context, requests)
    except Unavailable:
        raise
    except Exception:
        return [_accept_alone(context, request) for request in requests]


def add(session: Session, spec: JobSpec, submitter: str, owner: str | None, now: float) -> tables.Job:
    """Queues a job that has been admitted."""
    job = _NewJob(spec, submitter, owner)
    _enqueue(session, [job], now)
    # SQLite reuses the number of a job whose insertion was rolled back, and the session may still hold that.
    return session.scalars(_WITH_IDS.execution_options(populate_existing=True), {"ids": [job.id]}).one()


def request_digest(spec: JobSpec) -> str:
    """Defaults are left out, so that a retry still matches after an upgrade that adds a field."""
    if spec.sync.balance:  # It was the default when some of the stored digests were made.
        spec = spec.model_copy(update={"sync": spec.sync.model_copy(update={"balance": None})})
    return sha256(json.dumps(spec.model_dump(exclude_defaults=True), sort_keys=True))


def _accept_alone(context: Context, request: JobRequest) -> tables.Job | Exception:
    try:
        return retry_if_raced(lambda: _accept(context, [request])[0])
    except Exception as error:
        return error


def _accept(context: Context, requests: list[JobRequest]) -> list[tables.Job | Exception]:
    outcomes: list[str | Exception] = []
    new: list[tuple[_NewJob, Caller]] = []
    empty = set[str]().union(*(chains.without_outputs(context, one.caller, one.spec) for one in requests))
    with context.database.write() as session:
        checker, known = admission.Checker(session), _earlier_jobs(session, requests)
        for request in requests:
            try:
                job_id = _find_repeated(request, known)
                if job_id is None:
                    job = _admit(session, request, checker, context.limits.max_queued_jobs, empty)
                    job_id, known[job.spec.tenant, job.key] = job.id, (job.id, job.digest)
                    new.append((job, request.caller))
                outcomes.append(job_id)
            except ShoalError as refusal:
                outcomes.append(refusal)
        if new:
            _enqueue(session, [job for job, _ in new], time.time())
            audit.record_many(
                session, "job.submit", [(caller, job.spec.tenant, job.id, job.name) for job, caller in new]
            )
        rows = session.scalars(_WITH_IDS, {"ids": [one for one in outcomes if isinstance(one, str)]})
        jobs = {row.id: row for row in rows}
    return [jobs[one] if isinstance(one, str) else one for one in outcomes]


def _earlier_jobs(session: Session, requests: list[JobRequest]) -> _ByKey:
    if not (keys := [request.key for request in requests if request.key]):
        return {}
    wanted = {"tenants": list({request.spec.tenant for request in requests}), "keys": keys}
    rows = session.execute(_WITH_KEYS, wanted)
    return {(tenant, key): (job_id, digest) for tenant, key, job_id, digest in rows}


def _find_repeated(request: JobRequest, known: _ByKey) -> str | None:
    place = request.spec.tenant, request.key
    if not (request.key and place in known and request.caller.has(Role.MEMBER, request.spec.tenant)):
        return None
    job_id, digest = known[place]
    if digest != request.digest:
        raise Conflict(f"This idempotency key was used for job {job_id}, with another spec.")
    return job_id


def _admit(
    session: Session, request: JobRequest, checker: admission.Checker, most_queued: int, empty: set[str]
) -> _NewJob:
    spec = checker.admit(request.caller, request.spec)
    priorities.check_new(session, request.caller, spec.tenant, spec.priority)
    awaited = chains.check(session, spec, empty)
    checker.reserve_queue_place(tables.Job, spec.tenant, most_queued)
    # The lock keeps the parent from being deleted before the job that needs it is on record.
    parent = (
        find_job(session, request.caller, request.continues, to_change=True) if request.continues else None
    )
    spec = starting_weights.resolve(session, spec, waits=bool(awaited))
    job = _NewJob(
        spec, request.caller.name, request.caller.name, request.key, request.digest, awaited, parent
    )
    if parent:
        audit.record(session, request.caller, "job.continue", parent.tenant, parent.id, f"As job {job.id}.")
    return job


def _from_parent(parent: tables.Job | None) -> dict[str, object]:
    """The columns of a job that continues another. Its global batch follows from `first_workers`."""
    if parent is None:
        return {"continues": None, "inheritance": None, "first_workers": None, "retry_at": 0}
    inheritance = stored.Inheritance(parent.inheritance.first_job if parent.inheritance else parent.id)
    own = {"continues": parent.id, "inheritance": inheritance, "reason": copying_reason(parent.id)}
    return own | {"first_workers": parent.first_workers, "retry_at": _NEVER}


def _enqueue(session: Session, jobs: list[_NewJob], now: float) -> None:
    queued = {"state": JobState.QUEUED, "submitted_at": now, "wanted_at": now}
    programs = {job.id: admission.fingerprint(job.spec) for job in jobs}
    run_s = earlier_runs.for_new_jobs(session, {job.id: job.spec for job in jobs}, programs)
    rows = [
        queued
        | {"id": job.id, "tenant": job.spec.tenant, "name": job.name, "spec": job.spec}
        | {"idempotency_key": job.key, "request_sha256": job.digest, "fingerprint": programs[job.id]}
        | {"owner": job.owner, "earlier_run_s": run_s[job.id]}
        | {"reason": waiting_reason(job.awaited), "ready_at": None if job.awaited else now}
        | _from_parent(job.continues)
        for job in jobs
    ]
    insert_many(session, tables.Job, rows)
    labels = [
        {"job_id": job.id, "name": name, "value": value}
        for job in jobs
        for name, value in job.spec.labels.items()
    ]
    if labels:
        insert_many(session, tables.JobLabel, labels)
    event = {"at": now, "kind": JobState.QUEUED.value, "samples": 0}
    events = [event | {"job_id": job.id, "message": f"Submitted by {job.submitter}."} for job in jobs]
    events += [
        event | {"job_id": job.id, "kind": "warning", "message": text}
        for job in jobs
        for text in spec_warnings.find(job.spec)
    ]
    insert_many(session, tables.Event, events)
    admission.inherit_timings(session, programs)
