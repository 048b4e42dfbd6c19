"""Accepts a job that continues one that is over. `inheriting.py` then copies that job's state to it."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from shoal import wire
from shoal.access_wire import Role
from shoal.document import Document
from shoal.errors import Conflict, Invalid, NotFound, Unavailable
from shoal.overrides import original_of
from shoal.search_spec import SearchSpec
from shoal.service.artifacts import retention
from shoal.service.context import Context
from shoal.service.db import tables
from shoal.service.identity.auth import Caller, find_job, sha256
from shoal.service.jobs import inheriting, jobs, starting_weights, submission
from shoal.spec import JobSpec
from shoal.specfile import revised
from shoal.storage.stores import output_prefix
from shoal.wire import JobState

_DECIDE_THE_BUDGET = {"command", "recipe", "code", "params", "env", "secrets", "inputs", "requirements"}


@dataclass(frozen=True)
class Parent:
    """A job that is over, and the checkpoint from which another would go on."""

    job: tables.Job
    checkpoint: tables.Checkpoint | None

    @property
    def ended_before_saving(self) -> bool:
        """The new job then starts from the beginning, as this one's next attempt would have."""
        return self.checkpoint is None and self.job.has_loop


def continue_job(
    context: Context,
    caller: Caller,
    job_id: str,
    settings: Mapping[str, JsonValue | Document],
    key: str | None = None,
) -> wire.Job:
    """Queues a job like this one, with other values for some fields, that goes on from its state."""
    parent = find_parent(context, caller, job_id)
    spec = _spec_after(parent.job.spec, settings)
    if parent.checkpoint:
        _check_starting_weights(context, spec)
        _check_has_more_to_train(parent.job, spec)
    elif not parent.ended_before_saving:
        _check_resumes_from_outputs(context, parent.job, spec)
    elif spec.start_from != parent.job.spec.start_from:
        raise Invalid(f"start_from: job {job_id} has no checkpoint, so the new job needs those weights.")
    request = submission.JobRequest(caller, spec, sha256(key) if key else None, continues=parent.job.id)
    (outcome,) = submission.accept(context, [request])
    if isinstance(outcome, Exception):
        raise outcome
    context.changed.set()
    job = jobs.describe(outcome)
    if parent.ended_before_saving:
        return job.model_copy(update={"warnings": [inheriting.starting_again(parent.job), *job.warnings]})
    return job


def find_parent(context: Context, caller: Caller, job_id: str) -> Parent:
    """Refuses a job that cannot be continued with any settings."""
    with context.database.read() as session:
        job = find_job(session, caller, job_id)
        caller.require(Role.MEMBER, job.tenant)
        _check_is_over(job)
        parent = Parent(job, retention.latest(retention.list_kept(session, job_id)))
    if parent.ended_before_saving and job.state == JobState.SUCCEEDED:
        raise Conflict(
            f"Job {job.id} finished, but could not save a checkpoint to go on from. Start it anew, as "
            f"`shoal clone {job.id}` does."
        )
    return parent


def _check_is_over(job: tables.Job) -> None:
    if not job.state.final:
        advice = "Resume it" if job.state == JobState.PAUSED else "Wait for its end"
        raise Conflict(
            f"Job {job.id} is in state {job.state}, and only a job that is over can be continued. "
            f"{advice}, or cancel it first."
        )
    if job.spec.check:
        raise Conflict(f"Job {job.id} was only a check, and cannot be continued.")
    if job.awaits_inheritance:
        raise Conflict(
            f"Job {job.id} ended before it had the state of job {job.continues}. Continue that job instead."
        )


def _spec_after(earlier: JobSpec, settings: Mapping[str, JsonValue | Document]) -> JobSpec:
    # The jobs that the earlier one waited for have succeeded, and may have been deleted since.
    spec = revised(original_of(earlier.model_copy(update={"after": []}), settings), settings)
    if isinstance(spec, SearchSpec):
        raise Invalid("search: a job is continued as one job, and not as a search.")
    if spec.tenant != earlier.tenant:
        raise Invalid(f"tenant: a job is continued in its own tenant, which is {earlier.tenant}.")
    if spec.check:
        raise Invalid("check: a job cannot be continued as a check.")
    if spec.start_from not in (None, earlier.start_from):
        raise Invalid("start_from: a continued job has the weights of the job that it continues.")
    if _sites(spec) != _sites(earlier):
        raise Invalid("federated: a continued job has the same sites, in the same order.")
    return spec


def _sites(spec: JobSpec) -> list[str]:
    return spec.federated.sites if spec.federated else []


def _check_starting_weights(context: Context, spec: JobSpec) -> None:
    """The job will not load them. Its spec keeps them all the same, or a clone would start without them."""
    with context.database.read() as session:
        try:
            starting_weights.resolve(session, spec, hold=False)
        except NotFound as error:
            advice = "A continued job does not need those weights: set start_from=null."
            raise NotFound(f"start_from: {error} {advice}") from None


def _check_has_more_to_train(parent: tables.Job, spec: JobSpec) -> None:
    """Only the script knows its budget. But the same script with the same settings has the same one."""
    same = spec.model_dump(include=_DECIDE_THE_BUDGET) == parent.spec.model_dump(include=_DECIDE_THE_BUDGET)
    if same and parent.state == JobState.SUCCEEDED and parent.spent_budget:
        raise Conflict(
            f"Job {parent.id} has spent its budget of {parent.samples:,} samples. Give it a larger one, "
            "in new code, or with a setting that its script reads, such as params.epochs."
        )


def _check_resumes_from_outputs(context: Context, parent: tables.Job, spec: JobSpec) -> None:
    try:
        has_outputs = bool(context.storage.listing(output_prefix(parent.id)))
    except OSError as error:
        raise Unavailable(f"The storage does not answer: {error}") from None
    if not has_outputs:
        raise Conflict(
            f"Job {parent.id} has no checkpoint and no outputs to go on from. Start it anew, as "
            f"`shoal clone {parent.id}` does."
        )
    if not spec.resumable:
        raise Conflict(
            f"Job {parent.id} has no checkpoint, so its script would start from the beginning. If it "
            "resumes by itself from the files in its outputs, say so: set resumable=true."
        )
