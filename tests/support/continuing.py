"""Jobs of a scripted service that are over, with the files from which another can go on."""

import hashlib
import io
import time

from shoal.protocol.progress import Progress
from shoal.service.artifacts import retention
from shoal.service.jobs import continuing
from shoal.storage.checkpoints import STATE, WEIGHTS, CheckpointStore, Manifest, checkpoint_name
from tests.support.cluster import ADMIN, settle
from tests.support.served import start_job


def save(service, job_id, samples, **fields):
    """Has a running job save a checkpoint, whose files hold its position."""
    store, name, content = (
        CheckpointStore(service.storage, job_id),
        checkpoint_name(1, samples),
        b"%d" % samples,
    )
    for file in (WEIGHTS, STATE):
        service.storage.put(store.key(name, file), io.BytesIO(content))
    checksums = dict.fromkeys((WEIGHTS, STATE), hashlib.sha256(content).hexdigest())
    known = {"name": name, "created_at": time.time(), "size_bytes": 2 * len(content), "sha256": checksums}
    manifest = Manifest(
        **known | {"progress": Progress(samples // 100, samples, 100, []), "metrics": {}} | fields
    )
    store.seal(manifest, attempt=1)
    coordinator = service.runtime.coordinator(job_id)
    coordinator.progress(samples)
    coordinator.spool.add(manifest)
    settle(service)
    return name


def end(service, job_id, error="NameError"):
    service.runtime.coordinator(job_id).finish(error)
    settle(service)
    retention.clean_up(service)


def failed_job(service, **fields):
    job_id, _ = start_job(service, **fields)
    save(service, job_id, 100)
    end(service, job_id)
    return job_id


def go_on(service, job_id, settings=None, key=None):
    return continuing.continue_job(service, ADMIN, job_id, settings or {}, key).id


def inherit(service, job_id=None):
    """Copies all that jobs wait for, and returns the job."""
    while service.inheritances.advance():
        pass
    return settle(service, job_id)
