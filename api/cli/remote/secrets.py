"""The commands for a tenant's secrets."""

from typing import Annotated

import typer

from shoal.api.cli.inputs import AsJson, read_hidden
from shoal.api.cli.output import format_table, print_result, say
from shoal.client import Client
from shoal.errors import Invalid

app = typer.Typer(help="List a tenant's secrets, set one, or remove one.")

Name = Annotated[str, typer.Argument(help="The name of the variable in which a job gets it.")]
Tenant = Annotated[str | None, typer.Option(help="The tenant. By default your own.")]


@app.callback(invoke_without_command=True)
def _list(context: typer.Context, tenant: Tenant = None, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        client = Client()
        found = list(client.secrets(tenant or client.whoami().tenant))
        rows = [(one.name, one.set_by, f"{one.set_at.astimezone():%Y-%m-%d %H:%M}") for one in found]
        print_result(found, format_table(["NAME", "SET BY", "AT"], rows), as_json)
    elif tenant:
        raise Invalid(f"put --tenant after `{context.invoked_subcommand}`")


@app.command("set")
def set_secret(name: Name, tenant: Tenant = None) -> None:
    """Set a secret. Its value is asked for, or read from stdin."""
    client = Client()
    tenant = tenant or client.whoami().tenant
    client.set_secret(tenant, name, read_hidden("Value"))
    say(f"Jobs of {tenant} get it with `secrets: [{name}]` in the spec, or `--set 'secrets=[{name}]'`")


@app.command()
def remove(name: Name, tenant: Tenant = None) -> None:
    """Remove a secret."""
    client = Client()
    client.remove_secret(tenant or client.whoami().tenant, name)
