"""Finds the server to talk to, and the token for it."""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from shoal import home
from shoal.errors import Invalid, Unauthorized, Unavailable
from shoal.text import decode


@dataclass(frozen=True)
class Credentials:
    url: str
    token: str = field(repr=False)
    """Empty while logging in by single sign-on, which is how a token is got."""
    is_sso: bool = False
    """Whether single sign-on made the token for this login, so that nothing else has a use for it."""

    def save(self) -> None:
        """Makes this server and token the default, in a file that only its owner can read."""
        folder = home.default()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            json.dump({"format": 1, "url": self.url, "token": self.token, "is_sso": self.is_sso}, file)
        os.replace(file.name, folder / home.LOGIN_FILE)


def find(url: str | None, token: str | None) -> Credentials:
    """Takes whatever is not given from the environment, or else from the files in Shoal's home."""
    folder = home.default()
    saved = _saved_tokens(folder)
    url = (url or os.environ.get("SHOAL_URL") or next(iter(saved), "")).strip()
    if not url:
        raise Unavailable(
            f"no server runs in {folder}: use `shoal serve` or `shoal login URL`, or set SHOAL_URL"
        )
    url = full_url(url)
    token = (token or os.environ.get("SHOAL_TOKEN") or saved.get(url, "")).strip()
    if not token:
        raise Unauthorized(f"no token for {url}: use `shoal login {url}`, or set SHOAL_TOKEN")
    if not (token.isascii() and token.isprintable()):
        raise Unauthorized("the token holds a character that no token has")
    return Credentials(url, token)


def last_login() -> Credentials | None:
    """What `Credentials.save` has kept."""
    with suppress(ValueError, LookupError, TypeError):  # A damaged file is mended by logging in again.
        login = json.loads(_read(home.default() / home.LOGIN_FILE))
        return Credentials(str(login["url"]), str(login["token"]), login.get("is_sso") is True)
    return None


def forget_login() -> None:
    (home.default() / home.LOGIN_FILE).unlink(missing_ok=True)


def full_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").removesuffix("/")


def _saved_tokens(folder: Path) -> dict[str, str]:
    """Tokens by URL, so that none goes to another server: the last login's first, then the local server's."""
    saved = {login.url: login.token} if (login := last_login()) else {}
    if local_url := _read(folder / home.URL_FILE):
        saved.setdefault(local_url, _read(folder / home.TOKEN_FILE))
    return saved


def _read(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path)).strip()
    except (OSError, Invalid):
        return ""
