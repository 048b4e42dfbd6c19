"""The commands for a tenant's secrets."""

import sys
from typing import Annotated

import typer

from shoal.api.cli.output import AsJson, print_json, print_table, say
from shoal.client import Client
from shoal.errors import Invalid
from shoal.text import decode

app = typer.Typer(help="List a tenant's secrets, set one, or remove one.")

Name = Annotated[str, typer.Argument(help="That of the variable in which a job gets it.")]
Tenant = Annotated[str | None, typer.Option(help="By default your own.")]


@app.callback(invoke_without_command=True)
def _list(context: typer.Context, tenant: Tenant = None, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        client = Client()
        found = list(client.secrets(tenant or client.whoami().tenant))
        if as_json:
            print_json(found)
        else:
            rows = [(one.name, one.set_by, f"{one.set_at.astimezone():%Y-%m-%d %H:%M}") for one in found]
            print_table(["NAME", "SET BY", "AT"], rows)
    elif tenant:
        raise Invalid(f"put --tenant after `{context.invoked_subcommand}`")


@app.command("set")
def set_secret(name: Name, tenant: Tenant = None) -> None:
    """Set a secret. Its value is asked for, or read from stdin."""
    client = Client()
    tenant = tenant or client.whoami().tenant
    client.set_secret(tenant, name, read_hidden("Value"))
    say(f"Jobs of {tenant} get it with `secrets: [{name}]`")


@app.command()
def remove(name: Name, tenant: Tenant = None) -> None:
    """Remove a secret."""
    client = Client()
    client.remove_secret(tenant or client.whoami().tenant, name)


def read_hidden(what: str) -> str:
    """Never from an argument, which the shell's history and the list of processes would show."""
    if sys.stdin.isatty():
        return str(typer.prompt(what, hide_input=True, err=True))
    if not (text := decode(sys.stdin.buffer.read(), "stdin")).strip():
        raise Invalid(f"stdin holds no {what.lower()}")
    # The newline after one line is no part of it. A file of several, such as a key, needs its last.
    return text if "\n" in text.strip() else text.strip()
