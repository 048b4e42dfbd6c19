"""Bounds what callers without a token can make a replica ask of the identity provider."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from fastapi import Request

from shoal.errors import TooMany
from shoal.service.identity.sso import accounts
from shoal.service.identity.sso.provider import Provider

Step = Literal["begin a login", "poll a login", "begin a sign-in", "finish a sign-in"]

PER_S: dict[Step, int] = {
    "begin a login": 2,
    "poll a login": 20,
    "begin a sign-in": 20,
    "finish a sign-in": 20,
}
"""For all callers together: behind a proxy, their addresses cannot be told apart."""
AT_ONCE = 8
"""A provider that hangs holds this many of the server's threads, and leaves the rest to holders of tokens."""

_waiting = threading.BoundedSemaphore(AT_ONCE)


@contextmanager
def provider_for_stranger(request: Request, step: Step) -> Iterator[Provider]:
    provider = accounts.required(request.app.state.service.provider)
    busy = TooMany(f"Too many are trying to {step} just now. Try again.")
    try:
        request.app.state.throttle.admit(step, PER_S[step])
    except TooMany:
        raise busy from None
    if not _waiting.acquire(blocking=False):
        raise busy
    try:
        yield provider
    finally:
        _waiting.release()
