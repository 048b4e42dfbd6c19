"""`shoal login` and `shoal logout`."""

from typing import Annotated

import typer

from shoal import home
from shoal.api.cli.inputs import read_hidden
from shoal.api.cli.output import (
    say,
)
from shoal.client import Client


def login(url: Annotated[str, typer.Argument(help="The server's address.")]) -> None:
    """Keep a server's URL and your token for later commands. The token is asked for, or read from stdin."""
    say(f"Logged in as {Client(url, read_hidden('Token')).login().name}")


def logout() -> None:
    """Forget what `shoal login` has kept. The token itself stays valid."""
    (home.default() / home.LOGIN_FILE).unlink(missing_ok=True)
