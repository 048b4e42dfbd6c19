"""The client's methods for jobs, and for what they record."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pydantic import JsonValue

from shoal import wire
from shoal.client.connection import Connection, pack
from shoal.client.rest import route
from shoal.errors import NotFound
from shoal.light_client import explaining_missing_packages
from shoal.overrides import original_of
from shoal.spec import JobSpec
from shoal.specfile import revised

_POLL_S = 0.5


@dataclass(frozen=True)
class Update:
    """A job as it stands, and what it has recorded since the update before."""

    job: wire.Job
    events: list[wire.Event]
    logs: list[wire.LogLine]


class Jobs(Connection):
    def submit(
        self, spec: JobSpec, folder: str | Path | None = None, *, idempotency_key: str | None = None
    ) -> wire.Job:
        """Queues a job, to run in a copy of `folder` if one is given. A retry never makes a second job."""
        return self._submit(wire.Job, "jobs", spec, folder, idempotency_key)

    def dry_run(self, spec: JobSpec, folder: str | Path | None = None) -> wire.Forecast:
        """Checks a job or a search as a submit would, and says when it would start. Nothing is stored."""
        if folder is not None:
            with tempfile.TemporaryFile() as file:
                pack(folder, file)
        return self._api.send(wire.Forecast, "POST", route("jobs", "dry-run"), spec)

    def clone(self, job_id: str, settings: Mapping[str, JsonValue] | None = None) -> wire.Job:
        """Queues a job like another, in the same code, with other values for fields such as `params.lr`."""
        settings = settings or {}
        return self.submit(revised(original_of(self.job(job_id).spec, settings), settings))

    def job(self, job_id: str) -> wire.Job:
        """A job as it stands."""
        return self._api.get(wire.Job, route("jobs", job_id))

    def jobs(
        self,
        *,
        tenant: str | None = None,
        states: Sequence[str] = (),
        name: str | None = None,
        labels: Sequence[str] = (),
        owner: str | None = None,
    ) -> Iterator[wire.Job]:
        """Jobs, newest first. A label is `NAME=VALUE` or `NAME`. Every list is fetched as it is read."""
        url = route("jobs", tenant=tenant, state=states, name=name, label=labels, owner=owner)
        return self._api.items(wire.Job, url)

    def cancel(self, job_id: str) -> wire.Job:
        """Ends a job. Its state changes once its workers are gone."""
        return self._api.send(wire.Job, "POST", route("jobs", job_id, "cancel"))

    def pause(self, job_id: str) -> wire.Job:
        """Saves a job and frees its workers."""
        return self._api.send(wire.Job, "POST", route("jobs", job_id, "pause"))

    def resume(self, job_id: str) -> wire.Job:
        """Queues a paused job again."""
        return self._api.send(wire.Job, "POST", route("jobs", job_id, "resume"))

    def update_job(self, job_id: str, patch: wire.JobPatch) -> wire.Job:
        """Changes a job's name or labels at any time, and its size or priority while it runs."""
        return self._api.send(wire.Job, "PATCH", route("jobs", job_id), patch)

    def events(self, job_id: str, *, after: int | None = None) -> Iterator[wire.Event]:
        """A job's events, oldest first. `after` is the id of the last one to skip."""
        return self._api.items(wire.Event, route("jobs", job_id, "events", cursor=after))

    def metrics(self, job_id: str, name: str | None = None) -> Iterator[wire.MetricPoint]:
        """A job's metric points, oldest first, without those that a return to a checkpoint undid."""
        return self._api.items(wire.MetricPoint, route("jobs", job_id, "metrics", name=name))

    def export_metrics(self, job_id: str, name: str | None = None) -> bytes:
        """A job's metric points, as a CSV file."""
        return self._api.request("GET", route("jobs", job_id, "metrics.csv", name=name))

    def export_tensorboard(self, job_id: str, folder: str | Path, name: str | None = None) -> Path:
        """Writes a job's metrics as a TensorBoard run whose steps are samples. Returns the run's file."""
        with explaining_missing_packages():
            from shoal.client.tensorboard import write_run

        return write_run(Path(folder) / self.job(job_id).id, self.metrics(job_id, name))

    def logs(
        self,
        job_id: str,
        *,
        after: int | None = None,
        tail: int | None = None,
        attempt: int | None = None,
        block: str | None = None,
        rank: int | None = None,
    ) -> Iterator[wire.LogLine]:
        """A job's log, oldest first: all of it, the lines `after` an id, or the last `tail` lines."""
        url = route("jobs", job_id, "logs", cursor=after, tail=tail, attempt=attempt, block=block, rank=rank)
        return self._api.items(wire.LogLine, url)

    def follow(
        self,
        job_id: str,
        *,
        logs: bool = True,
        tail: int | None = None,
        attempt: int | None = None,
        block: str | None = None,
        rank: int | None = None,
    ) -> Iterator[Update]:
        """Yields an update twice a second until the job is over. A server's restart loses none of it."""
        last_event: int | None = None
        last_line: int | None = None

        def poll() -> Update:
            job = self.job(job_id)  # First, because the records of a job that is over are complete.
            events = list(self.events(job_id, after=last_event))
            if not logs:
                return Update(job, events, [])
            lines = self.logs(job_id, after=last_line, tail=tail, attempt=attempt, block=block, rank=rank)
            return Update(job, events, list(lines))

        for turn in count():
            update = self._patiently(poll, has_answered=turn > 0)
            yield update
            if update.job.state.final:
                return
            last_event = update.events[-1].id if update.events else last_event
            last_line = update.logs[-1].id if update.logs else last_line
            tail = None
            time.sleep(_POLL_S)

    def wait(self, job_id: str) -> wire.Job:
        """Waits until a job is over, and returns it however it ended."""
        return next(update.job for update in self.follow(job_id, logs=False) if update.job.state.final)

    def checkpoints(self, job_id: str) -> Iterator[wire.Checkpoint]:
        """A job's checkpoints, newest first."""
        return self._api.items(wire.Checkpoint, route("jobs", job_id, "checkpoints"))

    def pin(self, job_id: str, name: str, pinned: bool = True) -> wire.Checkpoint:
        """Keeps a checkpoint from being cleaned up. With `pinned` false, unpins it."""
        patch = wire.CheckpointPatch(pinned=pinned)
        return self._api.send(wire.Checkpoint, "PATCH", route("jobs", job_id, "checkpoints", name), patch)

    def outputs(self, job_id: str) -> Iterator[wire.Output]:
        """The files that a job left in `./output`, and in its spec's `outputs`."""
        return self._api.items(wire.Output, route("jobs", job_id, "outputs"))

    def download(self, job_id: str, folder: str | Path, *, checkpoint: str | None = None) -> list[Path]:
        """Saves a job's outputs in a folder, or else a checkpoint: `latest`, `best`, or one by name."""
        if checkpoint is None:
            parts, names = ["outputs"], [output.path for output in self.outputs(job_id)]
        else:
            found = self._find_checkpoint(job_id, checkpoint)
            parts, names = ["checkpoints", found.name], found.files
        return [self._api.download(route("jobs", job_id, *parts, name), Path(folder), name) for name in names]

    def _find_checkpoint(self, job_id: str, name: str) -> wire.Checkpoint:
        for checkpoint in self.checkpoints(job_id):
            if name in ("latest", checkpoint.name) or (name == "best" and checkpoint.best):
                return checkpoint
        raise NotFound(f"job {job_id} has no checkpoint {name!r}")
