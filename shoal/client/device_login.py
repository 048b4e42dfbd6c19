"""Gets a token by single sign-on. Only the server talks to the identity provider."""

import time
from collections.abc import Callable

from shoal.access_wire import DeviceLogin, DeviceLoginPoll, DeviceLoginStatus
from shoal.client.connection import proxy_url
from shoal.client.credentials import Credentials, full_url
from shoal.client.rest import RestApi, route
from shoal.errors import NotFound, Unavailable

_TIMEOUT_S = 60
_SLOW_DOWN_S = 5


def get_token(url: str, show: Callable[[DeviceLogin], None], proxy: str | None) -> str:
    """Begins a login, and waits until the user has confirmed it. The server says when it has expired."""
    url = full_url(url.strip())
    api = RestApi(Credentials(url, ""), proxy_url(proxy), _TIMEOUT_S, patience_s=_TIMEOUT_S)
    try:
        login = api.send(DeviceLogin, "POST", route("logins"))
    except NotFound:
        raise NotFound(f"{url} has no single sign-on: log in with a token instead") from None
    show(login)
    poll, interval_s = DeviceLoginPoll(handle=login.handle), login.interval_s
    deadline = time.monotonic() + login.expires_in_s
    while True:
        time.sleep(interval_s)
        try:
            status = api.send(DeviceLoginStatus, "POST", route("logins", "poll"), poll)
        except Unavailable:
            if time.monotonic() > deadline:
                raise
            continue
        if status.secret is not None:
            return status.secret
        if status.slow_down:
            interval_s += _SLOW_DOWN_S
