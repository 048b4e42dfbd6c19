"""Tells a user of the light client, `shoal-client`, what to install when they reach for the rest of Shoal."""

from collections.abc import Iterator
from contextlib import contextmanager


class NeedsFullInstall(ModuleNotFoundError):
    """A package is missing because only the light client is installed."""


@contextmanager
def explaining_missing_packages() -> Iterator[None]:
    """Turns a failed import into `NeedsFullInstall`, if the light client is the cause."""
    try:
        yield
    except ModuleNotFoundError as error:
        from importlib.metadata import distributions  # It is slow to import, and seldom needed.

        if not any(distributions(name="shoal-client")):
            raise
        # The light client has to go first: removing it later would take away the files that the two share.
        raise NeedsFullInstall(
            f"this needs {error.name}, which the light client leaves out. To get all of Shoal, run "
            "`pip uninstall shoal-client`, and then `pip install .` in a checkout of Shoal "
            "or `pip install git+URL` with its repository's URL",
            name=error.name,
        ) from None
