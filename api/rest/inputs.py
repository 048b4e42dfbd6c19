"""What routes take from a request: the service, the caller, a page's bounds, and a body within its limit."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any, BinaryIO

from fastapi import Depends, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from shoal import document, specfile
from shoal.errors import Invalid, TooLarge, Unauthorized
from shoal.service.app import Service
from shoal.service.identity import auth
from shoal.spec import JobSpec
from shoal.text import format_bytes
from shoal.upload import archive
from shoal.wire import MAX_PAGE

_CURL_DEFAULT = "application/x-www-form-urlencoded"
_QUICK_BYTES = 4096

Cursor = Annotated[str | None, Query(max_length=2000, description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE, description="The most items in the page.")]


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def authenticate(
    request: Request,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> auth.Caller:
    """Who is calling."""
    if bearer is None:
        raise Unauthorized("send a token in the header `Authorization: Bearer TOKEN`")
    lookup = auth.begin_authenticate(request.app.state.service, bearer.credentials)
    return admitted(request, await asyncio.wrap_future(lookup))


def admitted(request: Request, caller: auth.Caller) -> auth.Caller:
    """Notes who is calling, and counts the request against their token's rate."""
    request.state.caller = caller
    request.app.state.throttle.admit(caller.token_id, request.app.state.service.limits.max_requests_per_s)
    return caller


Caller = Annotated[auth.Caller, Depends(authenticate)]


async def refuse_nul(request: Request) -> None:
    """PostgreSQL cannot even compare text that holds a NUL."""
    if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
        raise Invalid("the URL holds a NUL character")


@dataclass(frozen=True)
class RawBody:
    """JSON or YAML, for a route to parse in its own thread."""

    content: bytes
    media_type: str
    syntax: document.Syntax | None

    def read(self, model: type[specfile.Model]) -> specfile.Model:
        return specfile.validate(model, document.parse(self.content, self.syntax, "the body"))

    def read_spec(self) -> JobSpec:
        try:
            return specfile.read_spec(self.content, self.syntax)
        except Invalid as error:
            is_joined = b"\n" not in self.content and not self.content.startswith(b"{")
            if self.media_type == _CURL_DEFAULT and is_joined:
                raise Invalid(f"{error} (curl's -d drops a file's line ends: use --data-binary)") from error
            raise

    async def read_spec_soon(self) -> JobSpec:
        """For a route that has no thread. A little JSON is read sooner than one would be found."""
        is_quick = self.syntax == "json" and len(self.content) <= _QUICK_BYTES
        return self.read_spec() if is_quick else await run_in_threadpool(self.read_spec)


async def _raw_body(request: Request) -> RawBody:
    media_type = _media_type(request)
    syntax: document.Syntax | None = None
    if media_type.endswith("json"):
        syntax = "json"
    elif media_type.endswith("yaml"):
        syntax = "yaml"
    elif media_type not in ("", "text/plain", "application/octet-stream", _CURL_DEFAULT):
        raise HTTPException(415, f"send application/json or application/yaml, not {media_type}")
    content = b"".join([chunk async for chunk in _chunks(request, document.MAX_BYTES)])
    return RawBody(content, media_type, syntax)


Body = Annotated[RawBody, Depends(_raw_body)]


async def _spooled_body(request: Request) -> AsyncIterator[BinaryIO]:
    if _media_type(request).startswith("multipart/"):
        raise HTTPException(415, "send the archive itself as the body, as with curl's --data-binary")
    with tempfile.TemporaryFile() as file:
        async for chunk in _chunks(request, archive.MAX_BYTES):
            await run_in_threadpool(file.write, chunk)
        file.seek(0)
        yield file


ArchiveBody = Annotated[BinaryIO, Depends(_spooled_body)]


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _chunks(request: Request, limit_bytes: int) -> AsyncIterator[bytes]:
    too_large = TooLarge(f"the body is larger than {format_bytes(limit_bytes)}")
    if int(request.headers.get("content-length", 0)) > limit_bytes:
        raise too_large
    received_bytes = 0
    async for chunk in request.stream():
        received_bytes += len(chunk)
        if received_bytes > limit_bytes:
            raise too_large
        yield chunk


def takes(model: type[BaseModel]) -> dict[str, Any]:
    """Describes a `Body` for OpenAPI, since FastAPI does not see what a route reads for itself."""
    schema = {"schema": {"$ref": f"#/components/schemas/{model.__name__}"}}
    return {
        "requestBody": {"required": True, "content": {"application/json": schema, "application/yaml": schema}}
    }
