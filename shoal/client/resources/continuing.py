"""The client's method for continuing a job."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import JsonValue

from shoal import wire
from shoal.client.connection import Connection, idempotency_header
from shoal.client.rest import route
from shoal.continue_wire import ContinueRequest


class Continuing(Connection):
    def continue_job(
        self,
        job_id: str,
        settings: Mapping[str, JsonValue] | None = None,
        folder: str | Path | None = None,
        *,
        idempotency_key: str | None = None,
    ) -> wire.Job:
        """Queues a job that goes on from the state of one that is over. A retry never makes a second job.

        `settings` are new values for fields such as `params.epochs`, and `folder` is its new code.
        """
        headers, code = idempotency_header(idempotency_key), None
        if folder is not None:
            code = self.upload(folder, self._api.get(wire.Job, route("jobs", job_id)).tenant).digest
        request = ContinueRequest(code=code, settings=dict(settings or {}))
        url = route("jobs", job_id, "continue")
        return self._patiently(lambda: self._api.send(wire.Job, "POST", url, request, headers))
