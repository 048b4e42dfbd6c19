"""The parents of a job or search: the jobs that its spec's `after` and `inputs` name.

A spec can name only jobs that exist already, so a parent is older than its child, and no chain is a cycle.
"""

from collections.abc import Collection
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.orm import Session

from shoal.access_wire import Role
from shoal.chain_spec import NO_OUTPUTS_ADVICE
from shoal.errors import Conflict, NotFound
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.identity.auth import Caller, find_job
from shoal.spec import JobSpec
from shoal.storage.stores import output_prefix
from shoal.wire import JobState


def without_outputs(context: Context, caller: Caller, spec: JobSpec) -> set[str]:
    """The jobs of a spec's `inputs` that have succeeded and left no file.

    Storage can be slow, so call this outside any transaction. If it is away, the job's workers will find out.
    """
    if not (spec.inputs and caller.has(Role.MEMBER, spec.tenant)):
        return set()
    query = select(tables.Job.id).filter_by(tenant=spec.tenant, state=JobState.SUCCEEDED)
    with context.database.read() as session:
        sources = {source.job for source in spec.inputs.values()}
        succeeded = session.scalars(query.where(tables.Job.id.in_(sources))).all()
    with suppress(OSError):
        return {job_id for job_id in succeeded if not context.storage.listing(output_prefix(job_id))}
    return set()


def check(session: Session, spec: JobSpec, empty: Collection[str]) -> list[str]:
    """Refuses a spec that its parents would never let start. Returns those that it has to wait for.

    `empty` is what `without_outputs` has found.
    """
    # It is the job's tenant that must see the parents, whatever else the submitter may.
    tenant, awaited = Caller(spec.tenant, {spec.tenant: Role.VIEWER}), []
    fields = dict.fromkeys(spec.after, "after")
    fields |= {source.job: f"inputs.{name}" for name, source in spec.inputs.items()}
    for job_id, field in fields.items():
        try:
            parent = find_to_use(session, tenant, job_id)
        except NotFound as error:
            raise NotFound(f"{field}: {error} Give the id of a job of tenant {spec.tenant}.") from None
        if cause := failure_of(parent):
            raise Conflict(f"{field}: job {job_id} is over, and has not succeeded. {cause}")
        if job_id in empty:
            raise Conflict(f"{field}: job {job_id} has no outputs. {NO_OUTPUTS_ADVICE}")
        if parent.state != JobState.SUCCEEDED:
            awaited.append(job_id)
    return awaited


def find_to_use(session: Session, caller: Caller, job_id: str) -> tables.Job:
    """A job that new work is to rely on. If it is over, it cannot be deleted until this transaction ends.

    One that is not over is left unlocked, since the reconciler locks all of those in an order of its own.
    """
    if find_job(session, caller, job_id).state.final:
        session.execute(select(tables.Job.id).filter_by(id=job_id).with_for_update(read=True, key_share=True))
    return find_job(session, caller, job_id)


def ending_after(parent: tables.Job) -> str | None:
    """The reason with which a parent's children end, if it is over and has not succeeded."""
    cause = failure_of(parent)
    return cause and f"It needed job {parent.id} to succeed. {cause}"


def failure_of(job: tables.Job) -> str | None:
    """Why a job will never succeed. If it has ended for an ancestor, this is about that ancestor."""
    if job.state not in (JobState.FAILED, JobState.CANCELLED):
        return None
    if job.awaits_parents and job.wanted != "cancel":
        return job.reason.partition(". ")[2]  # The cause in `ending_after`.
    named = job.id if job.name == job.id else f"{job.id} ({job.name})"
    return f"Job {named} {'failed' if job.state == JobState.FAILED else 'was cancelled'}: {job.reason}"
