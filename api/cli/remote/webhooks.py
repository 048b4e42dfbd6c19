"""The commands for a tenant's webhooks."""

from itertools import islice
from typing import Annotated

import typer

from shoal.api.cli.inputs import AsJson, Limit, read_hidden, validated
from shoal.api.cli.output import format_table, note, print_result
from shoal.client import Client
from shoal.errors import Invalid, ShoalError
from shoal.webhook_wire import KINDS, Delivery, NewWebhook, Webhook

app = typer.Typer(help="List a tenant's webhooks, add, test or remove one, or see what was sent.")

Name = Annotated[str, typer.Argument(help="The webhook's name.")]
Tenant = Annotated[str | None, typer.Option(help="The tenant. By default your own.")]


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, tenant: Tenant = None, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_webhooks(tenant, as_json)
    elif tenant:
        raise Invalid(f"put --tenant after `{context.invoked_subcommand}`")


@app.command("list")
def list_webhooks(tenant: Tenant = None, as_json: AsJson = False) -> None:
    """List the webhooks, and why any is failing."""
    client = Client()
    found = list(client.webhooks(tenant or client.whoami().tenant))
    headers = ["NAME", "HOST", "FORMAT", "KINDS", "PENDING", "ERROR"]
    print_result(found, format_table(headers, map(_webhook_row, found)), as_json)


@app.command()
def add(
    name: Name,
    form: Annotated[str, typer.Option("--format", help="json or slack.")] = "json",
    kinds: Annotated[
        list[str] | None,
        typer.Option("--kind", metavar="KIND", help=f"Tell only of these: {', '.join(KINDS)}."),
    ] = None,
    long_wait_s: Annotated[
        int, typer.Option(metavar="SECONDS", help="How long a wait must be to be told of.")
    ] = 3600,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Add a webhook. Its URL is asked for, or read from stdin. Prints the secret that it signs with."""
    client = Client()
    tenant = tenant or client.whoami().tenant
    chosen = [kind.strip() for option in kinds or KINDS for kind in option.split(",")]
    # The options are checked before anyone is asked to paste a URL.
    new = validated(NewWebhook, name=name, url="", format=form, kinds=chosen, long_wait_s=long_wait_s)
    added = client.add_webhook(tenant, new.model_copy(update={"url": read_hidden("URL").strip()}))
    note(f"Added. Try it with `shoal webhooks test {name} --tenant {tenant}`.")
    if added.format == "json":
        note("Its receiver can check signatures with this secret, which is not shown again:")
    if added.format == "json" or as_json:
        print_result(added, added.secret, as_json)


@app.command("test")
def send_test(name: Name, tenant: Tenant = None, as_json: AsJson = False) -> None:
    """Send a test, and wait for the receiver's answer. Exits with status 1 unless it is delivered."""
    client = Client()
    sent = client.test_webhook(tenant or client.whoami().tenant, name)
    if sent.status == "delivered" or as_json:
        print_result(sent, f"Delivered {sent.id}.", as_json)
    if sent.status != "delivered":
        raise ShoalError(sent.last_error or "the test is still waiting: see `shoal webhooks deliveries`")


@app.command()
def deliveries(
    name: Annotated[str | None, typer.Argument(help="Only this webhook's.")] = None,
    tenant: Tenant = None,
    limit: Limit = 20,
    as_json: AsJson = False,
) -> None:
    """List the recent notifications, newest first, each with its last error."""
    client = Client()
    found = list(islice(client.deliveries(tenant or client.whoami().tenant, webhook=name), limit))
    headers = ["ID", "AT", "WEBHOOK", "KIND", "ABOUT", "STATUS", "TRIES", "LAST ERROR"]
    print_result(found, format_table(headers, map(_delivery_row, found)), as_json)


@app.command()
def remove(name: Name, tenant: Tenant = None) -> None:
    """Remove a webhook, with whatever has yet to be sent to it."""
    client = Client()
    client.remove_webhook(tenant or client.whoami().tenant, name)


def _webhook_row(one: Webhook) -> tuple[object, ...]:
    kinds = "all" if set(one.kinds) == set(KINDS) else ",".join(one.kinds)
    return one.name, one.host, one.format, kinds, one.pending, one.error or "-"


def _delivery_row(one: Delivery) -> tuple[object, ...]:
    at, about = f"{one.at.astimezone():%Y-%m-%d %H:%M:%S}", one.job or one.search or "-"
    return one.id, at, one.webhook, one.kind, about, one.status, one.tries, one.last_error or "-"
