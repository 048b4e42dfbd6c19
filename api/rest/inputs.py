"""The parameters that many routes share, such as the service, the caller, and a page's cursor and size."""

import asyncio
from typing import Annotated, TypedDict

from fastapi import Depends, Header, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from shoal.errors import Invalid, Unauthorized
from shoal.service.app import Service
from shoal.service.identity import auth
from shoal.wire import MAX_PAGE, JobState

Cursor = Annotated[str | None, Query(max_length=2000, description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE, description="The most items in the page.")]
States = Annotated[list[JobState] | None, Query(description="Repeat it to allow several.")]
IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=200)]


class PageQuery(TypedDict):
    cursor: str | None
    limit: int


async def _page(cursor: Cursor = None, limit: Limit = 100) -> PageQuery:
    return {"cursor": cursor, "limit": limit}


async def _long_page(cursor: Cursor = None, limit: Limit = 1000) -> PageQuery:
    return {"cursor": cursor, "limit": limit}


Paging = Annotated[PageQuery, Depends(_page)]
LongPaging = Annotated[PageQuery, Depends(_long_page)]
"""For lists of small items, such as the lines of a log."""


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def _bearer_token(
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> str:
    if bearer is None:
        raise Unauthorized("send a token in the header `Authorization: Bearer TOKEN`")
    return bearer.credentials


BearerToken = Annotated[str, Depends(_bearer_token)]


async def authenticate(request: Request, token: BearerToken) -> auth.Caller:
    """Finds out who holds the request's token."""
    lookup = auth.begin_authenticate(request.app.state.service, token)
    return admitted(request, await asyncio.wrap_future(lookup))


def admitted(request: Request, caller: auth.Caller) -> auth.Caller:
    """Notes who is calling, and counts the request against their token's rate."""
    request.state.caller = caller
    request.app.state.throttle.admit(caller.token_id, request.app.state.service.limits.max_requests_per_s)
    return caller


Caller = Annotated[auth.Caller, Depends(authenticate)]


async def refuse_nul(request: Request) -> None:
    """Refuses a URL with a NUL character, which PostgreSQL cannot even compare."""
    if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
        raise Invalid("the URL holds a NUL character")
