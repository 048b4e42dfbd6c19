"""Which hosts webhooks may reach. A URL is parsed once, so the host that is checked is the one contacted."""

import ipaddress
import re
from collections.abc import Collection, Iterable

import httpx

from shoal.errors import Invalid

_MAX_URL = 2000
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_ENTRY = re.compile(r"(\[[^\]]+\]|[^/?#@:\[\]]+)(?::([0-9]{1,5}))?")


def checked_entries(entries: Iterable[str]) -> list[str]:
    """An admin's list of `HOST` and `HOST:PORT`, spelt as `host_of` spells them."""
    return sorted({_checked_entry(entry) for entry in entries})


def checked_url(text: str, allowed: Collection[str]) -> httpx.URL:
    """The URL to send to. No refusal quotes more of it than its host, since the rest may be a secret."""
    if len(text) > _MAX_URL:
        raise Invalid(f"The URL is longer than {_MAX_URL:,} characters.")
    if (url := _parse(text)) is None:
        raise Invalid("The URL is malformed. Give one such as https://hooks.example.com/shoal.")
    if url.userinfo:
        raise Invalid("The URL may not hold a user or a password. Let the receiver check the signature.")
    host = host_of(url)
    if host not in allowed and (url.port or f"{host}:{_DEFAULT_PORTS[url.scheme]}" not in allowed):
        raise Invalid(
            f"Webhooks may not go to {host}. "
            f"A cluster admin can allow that with `shoal cluster set --allow-webhook-host {host}`."
        )
    return url


def host_of(url: httpx.URL) -> str:
    """The host in ASCII, followed by the port unless that is the scheme's own."""
    return url.netloc.decode()


def _checked_entry(entry: str) -> str:
    parts = _ENTRY.fullmatch(entry)
    url = _parse(f"http://{entry}") if parts else None
    if parts is None or url is None:
        quoted = "A URL" if "/" in entry else repr(entry[:300])  # Its path may be a secret.
        raise Invalid(
            f"{quoted} is not a host. Give a name or an address, with a port if it is not the usual "
            "one, such as hooks.slack.com or 10.0.0.5:8080."
        )
    host = host_of(url.copy_with(port=None))
    return f"{host}:{int(parts[2])}" if parts[2] else host


def _parse(text: str) -> httpx.URL | None:
    """Spells the host in one way: in lower case and IDNA's ASCII, and without a final dot."""
    try:
        url = httpx.URL(text)
        host = url.raw_host.decode("ascii").removesuffix(".")
        if ":" in host and "%" not in host:
            host = ipaddress.IPv6Address(host).compressed
        elif not (len(host) <= 253 and _HOST_NAME.fullmatch(host)):
            return None
        url = url.copy_with(host=host)
        # `host` decodes IDNA, and so refuses a name that only looks like it.
        is_sound = url.host and url.scheme in _DEFAULT_PORTS and (url.port is None or 0 < url.port < 2**16)
    except (httpx.InvalidURL, ValueError):
        return None
    return url if is_sound else None
