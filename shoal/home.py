"""Where Shoal keeps files on a machine. A client finds its server from the files in the home."""

import os
from pathlib import Path

URL_FILE = "url"
TOKEN_FILE = "admin-token"
LOGIN_FILE = "login.json"


def default() -> Path:
    """`SHOAL_HOME`, or else ~/.shoal."""
    return Path(os.environ.get("SHOAL_HOME") or "~/.shoal").expanduser()


def cache_folder(kind: str) -> Path:
    """One of the node's caches, which all its jobs share."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shoal", kind)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
