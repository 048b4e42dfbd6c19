"""A scripted service behind a real socket, and the files that a job would have stored."""

import io
import time
from contextlib import contextmanager

from shoal.api.server import answering, listen
from shoal.protocol.progress import Progress
from shoal.storage.checkpoints import CheckpointStore, Manifest
from shoal.storage.stores import output_prefix
from tests.support.cluster import settle, submit


@contextmanager
def served(service, port=0):
    with listen("127.0.0.1", port) as listener, answering(service, listener) as url:
        yield url


def start_job(service, **fields):
    """The id of a running job, and its scripted coordinator."""
    job_id = submit(service, **fields)
    settle(service)
    return job_id, service.runtime.coordinator(job_id)


def store_output(service, job_id, path, content):
    service.storage.put(f"{output_prefix(job_id)}/{path}", io.BytesIO(content))


def store_checkpoint(service, job_id, name, weights, **metrics):
    store = CheckpointStore(service.storage, job_id)
    service.storage.put(store.key(name, "model.safetensors"), io.BytesIO(weights))
    manifest = Manifest(
        name=name,
        created_at=time.time(),
        progress=Progress(epoch=1, samples=100, dataset_size=100, pending=[]),
        metrics=metrics or {"loss": 0.5},
        size_bytes=len(weights),
        sha256={"model.safetensors": "", "state.pt": ""},
    )
    service.runtime.coordinator(job_id).spool.add(manifest)
    settle(service)
