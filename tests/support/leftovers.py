"""Finished jobs that have left something of every kind, and all that the tables and the storage hold."""

import io

from sqlalchemy import func, select

from shoal.service.artifacts import measuring, retention, uploads
from shoal.service.db import tables
from shoal.service.deletion import marking, purging
from shoal.service.jobs import jobs
from shoal.service.searches import searches
from shoal.storage.checkpoints import CheckpointStore
from shoal.storage.frozen import FrozenStore
from tests.support.cluster import ADMIN, settle, submit
from tests.support.searches import search_spec
from tests.support.served import start_job, store_checkpoint, store_output

CHECKPOINT = "00001-000001"
_OUTLIVING = {"usage", "audit_entries", "blocks"}
"""An idle block is its tenant's, and waits for the next job."""


def upload(service, content, tenant=None):
    return uploads.store(service, ADMIN, io.BytesIO(content), tenant).digest


def fill(service, job_id, weights=b"weights"):
    """Gives a running job a log, metrics, a checkpoint with a frozen tensor, and an output."""
    coordinator, frozen = service.runtime.coordinator(job_id), FrozenStore(service.storage, "default")
    for step in range(3):
        coordinator.say("a line")
        coordinator.report(step, loss=1.0)
    store_output(service, job_id, "samples/one.txt", b"an output")
    service.storage.put(f"jobs/{job_id}/output-leader.json", io.BytesIO(b"{}"))
    CheckpointStore(service.storage, job_id).claim(1)
    frozen.refer(job_id, CHECKPOINT, ["base"])
    frozen.put("base", io.BytesIO(b"frozen"))
    store_checkpoint(service, job_id, CHECKPOINT, weights)


def finished_job(service, weights=b"weights", **fields):
    job_id, coordinator = start_job(service, **fields)
    fill(service, job_id, weights)
    coordinator.finish()
    assert settle(service, job_id).state == "succeeded"
    return job_id


def cancelled_job_and_search(service, spec):
    job = jobs.cancel(service, ADMIN, submit(service, **spec))
    search = searches.cancel(service, ADMIN, searches.submit(service, ADMIN, search_spec(spec)).id)
    settle(service)
    return {"job_id": job.id, "search_id": search.id}


def delete(service, row_id, caller=ADMIN):
    marking.delete(service, caller, tables.Search if row_id.startswith("s") else tables.Job, row_id)


def clean_up(service, grace_s=0):
    """Does the leader's work in the background, until none is left."""
    for _ in range(200):
        retention.clean_up(service)
        if not (purging.purge(service) | measuring.measure(service) | uploads.sweep(service, grace_s)):
            return
    raise AssertionError("the clean-up never comes to rest")


def contents(service):
    """The keys in storage, and how many rows each table has that a deletion should put back."""
    with service.database.read() as session:
        counts = {
            name: session.scalar(select(func.count()).select_from(table))
            for name, table in tables.Base.metadata.tables.items()
            if name not in _OUTLIVING
        }
    return counts | {"files": sorted(service.storage.listing())}
