"""What the client's methods share: the server, uploads, and patience."""

import logging
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO

from shoal import wire
from shoal.client import credentials
from shoal.client.rest import Reply, RestApi, route
from shoal.client.retries import Result, retry
from shoal.errors import Invalid, Unavailable
from shoal.spec import JobSpec

_log = logging.getLogger(__name__)


class Connection:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout_s: float = 60,
        patience_s: float = 300,
        proxy: str | None = None,
    ) -> None:
        self._credentials = credentials.find(url, token)
        self._api = RestApi(self._credentials, proxy_url(proxy), timeout_s, patience_s)
        self._patience_s = patience_s

    def upload(self, folder: str | Path, tenant: str | None = None) -> wire.Upload:
        """Packs and stores a folder, and logs a warning of what it left out."""
        with tempfile.TemporaryFile() as file:
            pack(folder, file)
            url = route("uploads", tenant=tenant)
            return self._patiently(lambda: self._api.send(wire.Upload, "POST", url, file))

    def _submit(
        self, kind: type[Reply], resource: str, spec: JobSpec, folder: str | Path | None, key: str | None
    ) -> Reply:
        headers = idempotency_header(key)
        if folder is not None:
            tenant = spec.tenant if "tenant" in spec.model_fields_set else None
            spec = spec.model_copy(update={"code": self.upload(folder, tenant).digest})
        return self._patiently(lambda: self._api.send(kind, "POST", route(resource), spec, headers))

    def _patiently(self, call: Callable[[], Result], *, has_answered: bool = False) -> Result:
        """Repeats a call while the server is away. The call must be safe to repeat."""
        return retry(call, Unavailable, self._patience_s, has_answered)


def proxy_url(given: str | None) -> str:
    return (os.environ.get("SHOAL_PROXY", "") if given is None else given).strip()


def idempotency_header(key: str | None) -> dict[str, str]:
    """Without a key of the caller's it has a new one, which still makes a retry safe."""
    key = key or uuid.uuid4().hex
    if not (key.isascii() and key.isprintable()):
        raise Invalid("an idempotency key is printable ASCII")
    return {"Idempotency-Key": key.strip()}


def pack(folder: str | Path, target: IO[bytes]) -> None:
    from shoal.upload import archive  # It is slow to import, and most commands upload nothing.

    for omission in archive.pack(Path(folder), target):
        _log.warning("%s", omission)
