"""`shoal serve`."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ValidationError

from shoal.api.cli.output import note, say
from shoal.api.signals import StopSignals
from shoal.errors import Invalid

if TYPE_CHECKING:
    from shoal.service.settings import Settings

_log = logging.getLogger(__name__)


def serve(
    home: Annotated[Path | None, typer.Option(help="Where it keeps its state.  [default: ~/.shoal]")] = None,
    port: Annotated[
        int, typer.Option(envvar="SHOAL_HTTP_PORT", min=0, max=65535, help="0 takes any.")
    ] = 8470,
    host: Annotated[
        str, typer.Option(envvar="SHOAL_HTTP_HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    nodes: Annotated[int | None, typer.Option(min=1, help="Local nodes in its own Ray cluster.")] = None,
    slots: Annotated[int | None, typer.Option(min=1, help="One-CPU workers on each of those.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="An existing Ray cluster.")] = None,
    database: Annotated[
        str | None, typer.Option(metavar="URL", help="PostgreSQL, in place of SQLite.")
    ] = None,
    storage: Annotated[
        str | None, typer.Option(metavar="URL", help="A directory, or s3://bucket/path.")
    ] = None,
    policy: Annotated[str | None, typer.Option(help="The scheduling policy.")] = None,
) -> None:
    """Run the service until Ctrl-C or SIGTERM.

    Options that are left out are read from SHOAL_HOME, SHOAL_DATABASE and so on.
    """
    if ray and (nodes or slots):
        raise Invalid("--nodes and --slots shape a cluster of the server's own, so they cannot go with --ray")
    result: Callable[[str], None] = say
    progress: Callable[[str], None] = note
    with suppress(KeyboardInterrupt):
        signals = StopSignals()
        settings = read_settings(
            home=home, nodes=nodes, slots=slots, ray=ray, database=database, storage=storage, policy=policy
        )
        from shoal.service.telemetry import logs

        logs.configure(settings.log_format)
        if settings.log_format == "json":
            result = progress = _log.info
        progress(f"Starting in {settings.home}")
        from shoal.api.server import running

        with running(settings, host, port) as server:
            gc.freeze()  # Each full collection would hold up every request to look through the imports.
            token_file = server.service.token_file
            result(
                f"Shoal is listening on {server.url}" + ("" if host in server.url else f" (bound to {host})")
            )
            result(f"The admin token is in {token_file or 'SHOAL_ADMIN_TOKEN'}")
            is_ready = False
            while not signals.received:
                if not is_ready and (is_ready := server.service.not_ready() is None):
                    progress("Ready for jobs.")
                time.sleep(0.5)  # A signal that reaches another thread is seen only when this one wakes.
    progress("Stopped.")


def read_settings(**options: Any) -> "Settings":
    """The settings from these options, and from the environment for those that are None."""
    from pydantic_settings import SettingsError

    from shoal.service.settings import Settings

    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        faults = (
            f"SHOAL_{'_'.join(map(str, fault['loc'])).upper()}: {fault['msg']}" for fault in error.errors()
        )
        raise Invalid(". ".join(faults)) from error
    except SettingsError as error:
        name = str(error).split('"')[1]  # Only its message says which field it is about.
        raise Invalid(f"SHOAL_{name.upper()} is not JSON: {error.__cause__}") from error
