"""One try to send a notification. It ends within a deadline, whatever the receiver does."""

import asyncio
import os
import socket
import ssl
from dataclasses import dataclass
from functools import cache

import httpx

from shoal import __version__

DEADLINE_S = 10.0


@dataclass(frozen=True)
class Failure:
    """`error` quotes nothing that the receiver said, since that could repeat the URL."""

    error: str
    retry_after_s: int = 0


def post(url: httpx.URL, headers: dict[str, str], body: bytes, proxy: str | None) -> Failure | None:
    """Returns None if the receiver has accepted the body."""
    headers = headers | {"content-type": "application/json", "user-agent": f"Shoal/{__version__}"}
    try:
        # httpx's own timeouts are for each read, so a receiver that drips its answer would outlast them.
        reply = asyncio.run(_exchange(httpx.Request("POST", url, headers=headers, content=body), proxy))
    except TimeoutError:
        return Failure(f"The receiver did not answer within {DEADLINE_S:g} s.")
    except httpx.ProxyError:
        return Failure("The proxy refused to connect to the receiver.")
    except httpx.ProtocolError:
        return Failure("The receiver hung up, or did not answer in HTTP.")
    except (httpx.TransportError, OSError) as error:
        return Failure(f"The connection{' through the proxy' if proxy else ''} failed: {_cause(error)}.")
    if reply.is_success:
        return None
    status = f"{reply.status_code} {httpx.codes.get_reason_phrase(reply.status_code)}".strip()
    advice = " Redirects are not followed." if reply.is_redirect else ""
    wait = reply.headers.get("retry-after", "")
    retry_after_s = int(wait) if wait.isdecimal() and len(wait) < 10 else 0
    return Failure(f"The receiver answered {status}.{advice}", retry_after_s)


async def _exchange(request: httpx.Request, proxy: str | None) -> httpx.Response:
    """Unlike a client, a transport follows no redirect, reads no proxy variable, and logs no URL."""
    async with httpx.AsyncHTTPTransport(verify=_tls(), proxy=proxy) as transport, asyncio.timeout(DEADLINE_S):
        reply = await transport.handle_async_request(request)
        await reply.aclose()  # Its body is never read, and so may be endless.
        return reply


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _cause(error: BaseException) -> str:
    """The system's words for a fault, which lie under several libraries' exceptions."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
    if isinstance(error, ssl.SSLError):
        return f"TLS could not be used ({error.reason})"
    if isinstance(error, socket.gaierror):
        return "its name could not be resolved"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    inner = error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__ or error.__context__
    return _cause(inner) if inner else "it was cut off"
