"""The client's way to a server: where it is, and one request at a time.

This uses the standard library because importing an HTTP package would take a third of a command's time.
"""

import http.client
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlencode, urlsplit

from shoal import home
from shoal.errors import Invalid, ShoalError, TooMany, Unauthorized, Unavailable

_ERRORS = {kind.status: kind for kind in ShoalError.__subclasses__()} | {502: Unavailable, 504: Unavailable}
_CHUNK_BYTES = 1 << 20
_log = logging.getLogger(__name__)


class Unreachable(Unavailable):
    """No connection could be made, so the request was never sent."""


class Connection:
    """A server's URL and a token for it. It holds no socket between requests, so threads may share it."""

    def __init__(self, url: str | None, token: str | None, timeout_s: float, patience_s: float) -> None:
        folder = home.default()
        known = _known_servers(folder)
        url = (url or os.environ.get("SHOAL_URL") or next(iter(known), "")).strip()
        if not url:
            raise Unavailable(
                f"no server runs in {folder}: use `shoal serve` or `shoal login`, or set SHOAL_URL"
            )
        url = (url if "://" in url else f"http://{url}").removesuffix("/")
        self._token = (token or os.environ.get("SHOAL_TOKEN") or known.get(url, "")).strip()
        if not self._token:
            raise Unauthorized(f"no token for {url}: use `shoal login`, or set SHOAL_TOKEN")
        if not (self._token.isascii() and self._token.isprintable()):
            raise Unauthorized("the token holds a character that no token has")
        self.url = url
        self._timeout_s, self._patience_s = timeout_s, patience_s
        self._connect()  # A malformed URL is reported now.

    def remember(self) -> None:
        """Makes this server and token the default, in a file that only its owner can read."""
        folder = home.default()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump({"format": 1, "url": self.url, "token": self._token}, file)
        os.replace(file.name, folder / home.LOGIN_FILE)

    def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: bytes | IO[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> bytes:
        """The reply's body. A problem document is raised as the `ShoalError` of its status."""
        with self._exchange(method, with_query(path, query or {}), body, headers or {}) as reply:
            return reply.read()

    def stream(self, path: str) -> Iterator[bytes]:
        """A file, in pieces. One that is cut short is an error."""
        with self._exchange("GET", path, None, {}) as reply:
            while chunk := reply.read(_CHUNK_BYTES):
                yield chunk
            if reply.length:
                raise http.client.IncompleteRead(b"", reply.length)

    def _connect(self) -> http.client.HTTPConnection:
        try:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname or not self.url.isascii():
                raise ValueError("give one such as http://127.0.0.1:8000")
            kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
            return kind(
                parts.hostname,
                parts.port or kind.default_port,
                timeout=self._timeout_s,
                blocksize=_CHUNK_BYTES,
            )
        except (ValueError, http.client.InvalidURL) as error:
            raise Invalid(f"{self.url!r} is not a server's URL: {error}") from error

    @contextmanager
    def _exchange(
        self, method: str, path: str, body: bytes | IO[bytes] | None, headers: Mapping[str, str]
    ) -> Iterator[http.client.HTTPResponse]:
        """Waits as long as a 429 asks, and sends again. That is safe for any request: it did nothing."""
        deadline, has_warned = time.monotonic() + self._patience_s, False
        with ExitStack() as opened:
            while True:
                try:
                    reply = opened.enter_context(self._exchange_once(method, path, body, headers))
                    break
                except TooMany as error:
                    if time.monotonic() + error.retry_after_s > deadline:
                        raise
                    if not has_warned:
                        _log.warning("Trying again for up to %g s: %s", self._patience_s, error)
                    has_warned = True
                    time.sleep(error.retry_after_s)
            yield reply

    @contextmanager
    def _exchange_once(
        self, method: str, path: str, body: bytes | IO[bytes] | None, headers: Mapping[str, str]
    ) -> Iterator[http.client.HTTPResponse]:
        if not isinstance(body, bytes | None):
            body.seek(0)
        headers = {"Authorization": f"Bearer {self._token}", **headers}
        failure: type[Unavailable] = Unreachable
        try:
            with closing(self._connect()) as connection:
                connection.connect()
                failure = Unavailable
                with suppress(BrokenPipeError, ConnectionResetError):  # A refusal may come before the end.
                    connection.request(method, urlsplit(self.url).path + path, body, headers)
                reply = connection.getresponse()
                if reply.status >= 300:
                    raise self._refusal(reply)
                yield reply
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or error
            raise failure(f"no answer from the server at {self.url}: {cause}") from error

    def _refusal(self, reply: http.client.HTTPResponse) -> ShoalError:
        try:
            detail = json.loads(reply.read(_CHUNK_BYTES))["detail"]
        except (ValueError, LookupError, TypeError):
            detail = f"{self.url} answered {reply.status} {reply.reason}"
        if reply.status == TooMany.status:
            wait = reply.getheader("Retry-After", "").strip()
            return TooMany(detail, max(1, int(wait)) if wait.isdecimal() else 1)
        return _ERRORS.get(reply.status, ShoalError)(detail)


def with_query(path: str, query: Mapping[str, Any]) -> str:
    """Parameters that are None are left out."""
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path


def _known_servers(folder: Path) -> dict[str, str]:
    """That of `shoal login`, then the home's own, with their tokens. A token is for its own URL alone."""
    known = {}
    with suppress(ValueError, LookupError, TypeError):  # A damaged file is mended by logging in again.
        login = json.loads(_read(folder / home.LOGIN_FILE))
        known[str(login["url"])] = str(login["token"])
    if local_url := _read(folder / home.URL_FILE):
        known.setdefault(local_url, _read(folder / home.TOKEN_FILE))
    return known


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
