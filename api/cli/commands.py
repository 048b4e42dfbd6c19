"""Lists every command, and reports their errors. A new command is registered here.

All the commands' modules are imported whichever one runs. So none may import, at its top, a package that
the light client leaves out.
"""

import logging
import sys
from typing import Annotated

import typer

from shoal import __version__
from shoal.api.cli.local import demo, doctor, serve, simulate
from shoal.api.cli.output import NoteHandler, note
from shoal.api.cli.remote import (
    access,
    cluster,
    continuing,
    inside,
    jobs,
    models,
    naming,
    searches,
    secrets,
    storage,
    submitting,
    tenants,
    usage,
    webhooks,
)
from shoal.errors import ShoalError
from shoal.light_client import NeedsFullInstall, explaining_missing_packages

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shoal {__version__}")
        raise typer.Exit


@app.callback()
def _shoal(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Elastic training for teams that share a GPU cluster.

    Commands reach the server at SHOAL_URL with SHOAL_TOKEN, or else that of `shoal login`, or else the
    one that runs on this machine.
    """


for command in (
    demo.demo,
    serve.serve,
    doctor.doctor,
    access.login,
    access.logout,
    submitting.submit,
    submitting.run,
    submitting.clone,
    submitting.schema,
    jobs.ps,
    jobs.show,
    jobs.logs,
    jobs.metrics,
    inside.top,
    inside.stacks,
    jobs.wait,
    jobs.cancel,
    jobs.pause,
    jobs.resume,
    jobs.scale,
    jobs.priority,
    naming.rename,
    naming.label,
    jobs.download,
    jobs.pin,
    storage.delete,
    storage.storage,
    usage.usage,
    access.whoami,
    access.audit,
    simulate.simulate,
):
    parsing = {
        # What follows `shoal run python` is the script's own, options too.
        "allow_interspersed_args": command is not submitting.run,
        # In `shoal priority JOB -5`, the number is no option.
        "ignore_unknown_options": command is jobs.priority,
    }
    app.command(context_settings=parsing)(command)
app.command("exec", cls=inside.ExecCommand)(inside.execute)
searches.app.command("delete")(storage.delete_searches)
app.command("continue")(continuing.continue_job)
app.add_typer(searches.app, name="searches")
app.add_typer(models.app, name="models")
app.add_typer(secrets.app, name="secrets")
app.add_typer(webhooks.app, name="webhooks")
app.add_typer(tenants.app, name="tenants")
app.add_typer(cluster.app, name="cluster")
app.add_typer(access.users, name="users")
app.add_typer(access.members, name="members")
app.add_typer(access.tokens, name="tokens")


def run(arguments: list[str]) -> None:
    """Runs a command. An error that the user can fix is one line on stderr, with exit status 1."""
    client_log, handler = logging.getLogger("shoal.client"), NoteHandler()
    client_log.addHandler(handler)
    try:
        with explaining_missing_packages():
            app(arguments, prog_name="shoal")
    except (ShoalError, NeedsFullInstall) as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    finally:
        client_log.removeHandler(handler)


def _fail(message: str) -> None:
    note(f"shoal: {message}")
    sys.exit(1)
