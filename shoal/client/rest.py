"""Sends requests to the REST API, and turns its replies into models, files and errors."""

import copy
import io
import re
import ssl
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import IO, Any, Self, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import httpx
from pydantic import BaseModel, ValidationError

from shoal.client.credentials import Credentials
from shoal.client.retries import Unreachable, retry
from shoal.errors import Invalid, ShoalError, TooMany, Unavailable
from shoal.wire import Page

Reply = TypeVar("Reply", bound=BaseModel)
AnyPage = TypeVar("AnyPage", bound=Page[Any])
Body = BaseModel | IO[bytes] | None
"""A model is sent as JSON, and a file as a gzipped archive."""

_ERRORS = {kind.status: kind for kind in ShoalError.__subclasses__()} | {502: Unavailable, 504: Unavailable}


def route(*parts: str, **query: Any) -> httpx.URL:
    """The address of `/v1/PART/PART?QUERY` on any server. Parameters that are None are left out."""
    if not all(parts):
        raise Invalid("an id or a name is empty")
    quoted = [quote(part, safe="", errors="replace") for part in parts]
    # httpx would resolve a name such as `..`, and so reach another route.
    path = "/".join(part if part.strip(".") else part.replace(".", "%2E") for part in quoted)
    given = {name: value for name, value in query.items() if value is not None}
    try:
        return httpx.URL(f"/v1/{path}?{urlencode(given, doseq=True, errors='replace')}".removesuffix("?"))
    except httpx.InvalidURL as error:
        raise Invalid("an id or a name is too long") from error


class RestApi:
    """One server's API. It holds no socket between requests, so threads and forks may share it."""

    def __init__(self, credentials: Credentials, proxy: str, timeout_s: float, patience_s: float) -> None:
        if not _is_http_url(credentials.url):
            raise Invalid(
                f"{credentials.url!r} is not a server's URL: give one such as http://127.0.0.1:8000"
            )
        if proxy and not _is_http_url(proxy):  # It is not quoted, because it may hold a password.
            raise Invalid("the proxy's URL is malformed: give one such as http://127.0.0.1:3128")
        self._url, self._token, self._proxy = credentials.url, credentials.token, proxy or None
        self._timeout_s, self._patience_s = timeout_s, patience_s
        self._answer_s = timeout_s

    def with_timeout(self, least_s: float) -> Self:
        """The same API, for a request whose answer may take at least this long."""
        patient = copy.copy(self)
        patient._answer_s = max(self._answer_s, least_s)
        return patient

    def get(self, kind: type[Reply], url: httpx.URL) -> Reply:
        return self.send(kind, "GET", url)

    def send(
        self,
        kind: type[Reply],
        method: str,
        url: httpx.URL,
        body: Body = None,
        headers: Mapping[str, str] = {},
    ) -> Reply:
        """Sends a request, and reads the reply as a model of this `kind`."""
        reply = self.request(method, url, body, headers)
        try:
            return kind.model_validate_json(reply, extra="ignore")  # A newer server may say more.
        except ValidationError as error:
            raise ShoalError(f"{self._url} does not answer as this version of Shoal does") from error

    def items(self, kind: type[Reply], url: httpx.URL) -> Iterator[Reply]:
        """The items of a list, fetched a page at a time as they are read."""
        pages = self.pages(Page[kind], url)  # type: ignore[valid-type]
        return (item for page in pages for item in page.items)

    def pages(self, kind: type[AnyPage], url: httpx.URL) -> Iterator[AnyPage]:
        yield (page := self.get(kind, url))
        while page.next is not None:  # `tail` only says where the first page starts.
            yield (page := self.get(kind, url.copy_remove_param("tail").copy_set_param("cursor", page.next)))

    def request(
        self, method: str, url: httpx.URL, body: Body = None, headers: Mapping[str, str] = {}
    ) -> bytes:
        """Sends a request, and returns the reply's body."""
        reply = io.BytesIO()
        # Any request may be repeated after a 429, because the server did nothing with it.
        retry(lambda: self._exchange(method, url, body, headers, reply), TooMany, self._patience_s)
        return reply.getvalue()

    def download(self, url: httpx.URL, folder: Path, name: str) -> Path:
        """Streams a reply into a file, which appears whole or not at all."""
        target = folder / name
        if Path(name).anchor or ".." in Path(name).parts:
            raise ShoalError(f"the server offered {name!r}, which lies outside {folder}")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                retry(lambda: self._exchange("GET", url, None, {}, file), TooMany, self._patience_s)
            return partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def _exchange(
        self, method: str, url: httpx.URL, body: Body, headers: Mapping[str, str], target: IO[bytes]
    ) -> None:
        """Makes one try, and writes the reply's body to `target`."""
        headers = {"Authorization": f"Bearer {self._token}", **headers} if self._token else {**headers}
        content: str | IO[bytes] | None = None
        if isinstance(body, BaseModel):
            content, headers["Content-Type"] = body.model_dump_json(exclude_unset=True), "application/json"
        elif body:
            body.seek(0)
            content, headers["Content-Type"] = body, "application/gzip"
        options = {"timeout": httpx.Timeout(self._timeout_s, read=self._answer_s).as_dict()}
        request = httpx.Request(
            method, f"{self._url}{url}", headers=headers, content=content, extensions=options
        )
        try:
            with self._transport(request) as transport, closing(transport.handle_request(request)) as reply:
                if not reply.is_success:
                    raise self._error_of(reply)
                target.writelines(reply.iter_bytes())
        except httpx.RequestError as error:
            is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
            where = f"{self._url}, through the proxy" if self._proxy else self._url
            cause = re.sub(r"^\[Errno -?\d+\] ", "", str(error))
            kind = Unreachable if is_unsent else Unavailable
            raise kind(f"no answer from the server at {where}: {cause}") from error

    def _transport(self, request: httpx.Request) -> httpx.HTTPTransport:
        """Unlike `httpx.Client`, a transport takes no proxy or password from elsewhere, and logs nothing."""
        # The system's certificates are slow to load, and plain HTTP needs none.
        is_tls = request.url.scheme == "https"
        tls = ssl.create_default_context() if is_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return httpx.HTTPTransport(verify=tls, proxy=self._proxy)

    def _error_of(self, reply: httpx.Response) -> ShoalError:
        """The error of the reply's status, with the message of its problem document."""
        reply.read()
        try:
            detail = reply.json()["detail"]
        except (ValueError, LookupError, TypeError):
            detail = f"{self._url} answered {reply.status_code} {reply.reason_phrase}"
        if reply.status_code == TooMany.status:
            wait = reply.headers.get("Retry-After", "")
            return TooMany(detail, max(1, int(wait)) if wait.isdecimal() else 1)
        return _ERRORS.get(reply.status_code, ShoalError)(detail)


def _is_http_url(text: str) -> bool:
    try:
        url, _ = httpx.URL(text), urlsplit(text).port  # Only the latter checks the port's range.
    except (httpx.InvalidURL, ValueError):
        return False
    return url.scheme in ("http", "https") and bool(url.host) and text.isascii() and " " not in text
