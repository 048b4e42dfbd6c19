"""Reads requests' bodies within their limits. A route asks for one with a parameter such as `Body[NewUser]`.

FastAPI's own bodies would be read before the token is checked, at any size, and only as JSON.
"""

import inspect
import tempfile
from collections.abc import AsyncIterator, Callable
from functools import cache
from typing import Annotated, BinaryIO, get_args

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from shoal import document, specfile
from shoal.errors import Invalid, TooLarge
from shoal.search_spec import SearchSpec
from shoal.spec import JobSpec
from shoal.text import format_bytes
from shoal.upload import archive

_CURL_DEFAULT = "application/x-www-form-urlencoded"
_UNTYPED = ("", "text/plain", "application/octet-stream", _CURL_DEFAULT)
_INLINE_BYTES = 4096
"""Parsing this much JSON takes less time than handing it to a thread."""


async def read_bytes(request: Request) -> bytes:
    """The whole body, which must be text of at most a document's size."""
    media_type = _media_type(request)
    if not media_type.endswith(("json", "yaml")) and media_type not in _UNTYPED:
        raise HTTPException(415, f"send application/json or application/yaml, not {media_type}")
    return b"".join([chunk async for chunk in _chunks(request, document.MAX_BYTES)])


async def _read_model(request: Request) -> BaseModel:
    content, media_type = await read_bytes(request), _media_type(request)
    model = model_taken_by(request.scope["endpoint"])
    assert model is not None
    # Even a short search is slow to check, since each value that it lists is tried in its field.
    if media_type.endswith("json") and len(content) <= _INLINE_BYTES and b'"search"' not in content:
        return _parse(model, content, media_type)
    return await run_in_threadpool(_parse, model, content, media_type)


_READ_MODEL = Depends(_read_model)
Body = Annotated[specfile.Model, _READ_MODEL]
"""A body of JSON or YAML, checked against the model in the brackets."""


@cache
def model_taken_by(endpoint: Callable[..., object]) -> type[BaseModel] | None:
    """The model of a route's `Body` parameter, if it has one."""
    annotations = map(get_args, inspect.get_annotations(endpoint).values())
    return next((arguments[0] for arguments in annotations if _READ_MODEL in arguments), None)


def _parse(model: type[BaseModel], content: bytes, media_type: str) -> BaseModel:
    syntax: document.Syntax | None = "json" if media_type.endswith("json") else None  # YAML includes JSON.
    if not issubclass(model, JobSpec):
        return specfile.validate(model, document.parse(content, syntax, "the body"))
    try:
        spec = specfile.read_spec(content, syntax)
    except Invalid as error:
        is_one_line_of_yaml = b"\n" not in content and not content.startswith(b"{")
        if media_type == _CURL_DEFAULT and is_one_line_of_yaml:
            raise Invalid(f"{error} (curl's -d drops a file's line ends: use --data-binary)") from error
        raise
    if model is SearchSpec and not isinstance(spec, SearchSpec):
        raise Invalid("search: is required; send a single job to /v1/jobs")
    return spec


async def _read_archive(request: Request) -> AsyncIterator[BinaryIO]:
    if _media_type(request).startswith("multipart/"):
        raise HTTPException(415, "send the archive itself as the body, as with curl's --data-binary")
    with tempfile.TemporaryFile() as file:
        async for chunk in _chunks(request, archive.MAX_BYTES):
            await run_in_threadpool(file.write, chunk)
        file.seek(0)
        yield file


ArchiveBody = Annotated[BinaryIO, Depends(_read_archive)]
"""An uploaded archive, in a temporary file."""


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
