"""The checks that a job or search must pass to be accepted, and the defaults that are filled in."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from sqlalchemy import Select, bindparam, func, insert, literal, select
from sqlalchemy.orm import Session

from shoal import placeholders, schedulers
from shoal.access_wire import Role
from shoal.errors import Conflict, Invalid, TooMany
from shoal.service.artifacts import quotas, uploads
from shoal.service.db import scheduler_inputs, tables
from shoal.service.identity.auth import Caller, find_tenant, sha256
from shoal.service.tenants import tenant_secrets
from shoal.spec import JobSpec
from shoal.wire import JobState

Spec = TypeVar("Spec", bound=JobSpec)

_QUEUE_RETRY_S = 10

# These are built once, since building one takes longer than running it.
_CLUSTER, _NODES = select(tables.Cluster), select(tables.Node)
_WAITING: dict[type[tables.Submitted], Select[int]] = {
    queue: select(func.count()).where(
        queue.tenant == bindparam("tenant"), queue.state.in_([JobState.QUEUED, JobState.PAUSED])
    )
    for queue in (tables.Job, tables.Search)
}
_LAST_RUN = (
    select(tables.Job.id)
    .where(tables.Job.fingerprint == bindparam("fingerprint"), tables.Job.started_at.is_not(None))
    .where(tables.Job.deleted_at.is_(None))
    .order_by(tables.Job.started_at.desc())
    .limit(1)
)
_NEW_JOB = tables.Job.__table__.alias()
_INHERITED = dict(tables.StepTiming.__table__.c.items()) | {"job_id": _NEW_JOB.c.id, "steps": literal(0)}
_INHERIT = insert(tables.StepTiming).from_select(
    list(_INHERITED),
    select(*_INHERITED.values())
    .join_from(tables.StepTiming, _NEW_JOB, _NEW_JOB.c.id.in_(bindparam("new_ids")))
    .where(tables.StepTiming.job_id == _LAST_RUN.scalar_subquery()),
)


def with_tenant(caller: Caller, spec: Spec) -> Spec:
    """Gives a spec that names no tenant the caller's own."""
    return (
        spec if "tenant" in spec.model_fields_set else spec.model_copy(update={"tenant": caller.home_tenant})
    )


class Checker:
    """Admits work within one transaction. It reads the cluster and each tenant only once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._cluster = session.scalars(_CLUSTER).one()
        self._nodes = session.scalars(_NODES).all()
        self._tenants: dict[str, tables.Tenant] = {}
        self._waiting: dict[tuple[type[tables.Submitted], str], int] = {}
        self._storage_refusals: dict[str, str | None] = {}

    def admit(self, caller: Caller, spec: JobSpec) -> JobSpec:
        """Returns the spec with its defaults resolved, and refuses one that can never run."""
        tenant, cluster = self._tenant(caller, spec.tenant), self._cluster
        if spec.code:
            uploads.require(self._session, tenant.name, spec.code)
        tenant_secrets.require(self._session, spec)
        placeholders.check(spec)

        spec = scheduler_inputs.with_default_gpus(spec, cluster, self._nodes)
        job = scheduler_inputs.request("", spec.model_copy(update={"check": False}) if spec.check else spec)
        # A head that offers nothing is no sign of what the workers will be.
        nodes = [scheduler_inputs.node(row.offer, cluster) for row in self._nodes if row.offer.cpus]
        pools = _within_cap(job, scheduler_inputs.pools(cluster), nodes, cluster.max_nodes)
        if refusal := schedulers.refusal(job, scheduler_inputs.tenant(tenant), nodes, pools):
            raise Invalid(refusal)
        return spec

    def reserve_queue_place(self, queue: type[tables.Submitted], tenant: str, most: int) -> None:
        """Refuses new work if the queue or the storage is full. Transactions together may pass a limit."""
        if tenant not in self._storage_refusals:
            self._storage_refusals[tenant] = quotas.refusal(self._session, tenant)
        if refusal := self._storage_refusals[tenant]:
            raise Conflict(refusal)
        if (queue, tenant) not in self._waiting:
            self._waiting[queue, tenant] = self._session.scalars(_WAITING[queue], {"tenant": tenant}).one()
        if self._waiting[queue, tenant] >= most:
            raise TooMany(
                f"Tenant {tenant} may have {most:,} {queue.__tablename__} that are queued or paused. "
                "Wait for some to start, or cancel some.",
                _QUEUE_RETRY_S,
            )
        self._waiting[queue, tenant] += 1

    def _tenant(self, caller: Caller, name: str) -> tables.Tenant:
        if name not in self._tenants or not caller.has(Role.MEMBER, name):
            self._tenants[name] = find_tenant(self._session, caller, name, Role.MEMBER)
        return self._tenants[name]


def fingerprint(spec: JobSpec) -> str:
    """A digest that is equal for two runs of the same program on the same kind of worker."""
    worker = {"gpus", "cpus", "gpu_type"}
    program = dict.fromkeys(("tenant", "command", "recipe", "code", "params"), True)
    return sha256(json.dumps(spec.model_dump(include={**program, "workers": worker}), sort_keys=True))


def inherit_timings(session: Session, fingerprints: Mapping[str, str]) -> None:
    """Copies to each new job, given by id, the step timings of the last run with the same fingerprint."""
    for program in set(fingerprints.values()):
        new_ids = [job_id for job_id, own in fingerprints.items() if own == program]
        session.connection().execute(_INHERIT, {"fingerprint": program, "new_ids": new_ids})


def _within_cap(
    job: schedulers.Job, pools: tuple[schedulers.Pool, ...], nodes: list[schedulers.Node], cap: int | None
) -> list[schedulers.Pool]:
    """The pools, if all the nodes that the cap allows went to those that suit the job best."""
    if cap is None:
        return list(pools)
    spare = max(0, cap - sum(node.pool is None for node in nodes))
    capped = []
    for pool in sorted(pools, key=lambda pool: -pool.capacity.fits(job.worker) * job.accepts(pool)):
        capped.append(replace(pool, max_nodes=min(pool.max_nodes, spare)))
        spare -= capped[-1].max_nodes
    return capped
