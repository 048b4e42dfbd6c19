"""Notes the size of what workers store without telling the server: outputs, and frozen tensors."""

import logging
import time

from sqlalchemy import select, update

from shoal.service.context import Context
from shoal.service.db import tables
from shoal.storage.frozen import FrozenStore
from shoal.storage.stores import output_prefix
from shoal.wire import JobState

_AT_A_TIME = 50
_AGAIN_S = 60.0
"""How soon a running job is measured again, or one that could not be measured."""
_log = logging.getLogger(__name__)

_job = tables.Job


def measure(context: Context) -> bool:
    """Measures some of the jobs that are due, and returns whether there were any."""
    now = time.time()
    jobs = select(_job.id, _job.tenant, _job.state, _job.measure_at).limit(_AT_A_TIME)
    with context.database.read() as session:
        due = [
            *session.execute(jobs.where(_job.state == JobState.RUNNING, _job.measure_at.is_(None))),
            # The latest come first, so that an earlier release's many jobs hold up no new one.
            *session.execute(jobs.where(_job.measure_at <= now).order_by(_job.measure_at.desc())),
        ]
    for tenant in {job.tenant for job in due}:
        measure_frozen(context, tenant)
    for job in due:
        values: dict[str, float | None] = {"measure_at": now + _AGAIN_S}
        try:
            values["output_bytes"] = sum(context.storage.sizes(output_prefix(job.id)).values())
            if job.state != JobState.RUNNING:
                values["measure_at"] = None
        except OSError as error:  # One job's trouble must not hold up the others'.
            _log.warning("The outputs of job %s cannot be measured yet: %s", job.id, error)
        with context.lease.write() as session:
            session.execute(update(_job).filter_by(id=job.id).values(values))
    return bool(due)


def measure_frozen(context: Context, tenant: str) -> None:
    """If storage is away, the last figure stays."""
    try:
        size = sum(file.size for file in FrozenStore(context.storage, tenant).listing().values())
    except OSError as error:
        _log.warning("The frozen weights of tenant %s cannot be measured: %s", tenant, error)
        return
    changed = update(tables.Tenant).filter_by(name=tenant).where(tables.Tenant.frozen_bytes != size)
    with context.lease.write() as session:
        session.execute(changed.values(frozen_bytes=size))
