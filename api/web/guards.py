"""Who is looking at a page, and what keeps other sites from acting or reading in their name."""

from typing import Annotated
from urllib.parse import parse_qsl, urlsplit

from fastapi import Depends, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.api.rest.bodies import read_bytes
from shoal.api.rest.inputs import TheService, admitted
from shoal.errors import Forbidden
from shoal.service.identity import auth, sign_ins

_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self' 'unsafe-inline'",  # plotly writes its own styles into the page.
    "img-src 'self'",
    "connect-src 'self'",
    "form-action 'self'",
    "base-uri 'none'",
    "frame-ancestors 'none'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


def cookie_name(request: Request) -> str:
    """The sign-in cookie's name. It has the port, or two servers on a host would sign each other out."""
    return f"shoal_{request.url.port}" if request.url.port else "shoal"


def _viewer(request: Request, service: TheService) -> auth.Caller:
    return admitted(request, sign_ins.authenticate(service, request.cookies.get(cookie_name(request), "")))


Viewer = Annotated[auth.Caller, Depends(_viewer)]
"""The same caller as the API would see with the token that signed in."""


async def _form(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await read_bytes(request)).decode(errors="replace")))


Form = Annotated[dict[str, str], Depends(_form)]
"""The fields that were filled in."""


async def refuse_other_sites(request: Request) -> None:
    """Stops cross-site request forgery, by headers that a browser sets and a page cannot.

    Browsers send Sec-Fetch-Site only over HTTPS and to loopback. Origin comes with every POST.
    """
    if request.method in ("GET", "HEAD"):
        return
    if site := request.headers.get("sec-fetch-site"):
        is_own = site == "same-origin"
    else:
        is_own = urlsplit(request.headers.get("origin", "")).netloc == request.url.netloc
    if not is_own:
        raise Forbidden("This form was not sent from one of Shoal's own pages.")


def with_headers(app: ASGIApp) -> ASGIApp:
    """Gives every reply the content security policy and related headers, errors included."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await app(scope, receive, send_with_headers)

    return guarded
