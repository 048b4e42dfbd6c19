"""The command that shows what tenants, their users and their jobs have used."""

import sys
from datetime import datetime
from typing import Annotated

import typer

from shoal import wire
from shoal.api.cli.inputs import AsJson
from shoal.api.cli.output import format_table, print_json, say
from shoal.client import Client
from shoal.errors import Invalid

Moment = Annotated[
    datetime | None, typer.Option(metavar="TIME", help="Local time, as 2026-01-31[T12:00:00].")
]


def usage(
    tenant: Annotated[str | None, typer.Argument(help="List this tenant's jobs.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this user's jobs.")] = None,
    by_owner: Annotated[bool, typer.Option("--by-owner", help="Show a row for each owner.")] = False,
    since: Moment = None,
    until: Moment = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each job.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show worker-hours and cost, by tenant, by owner or by job."""
    client = Client()
    since, until = since and since.astimezone(), until and until.astimezone()
    if as_csv:
        if as_json or by_owner:
            raise Invalid(f"give --csv or {'--json' if as_json else '--by-owner'}, not both")
        sys.stdout.buffer.write(client.export_usage(tenant, owner=owner, since=since, until=until))
        return
    names = [tenant] if tenant else [found.name for found in client.tenants()]
    usages = [client.usage(name, owner=owner, since=since, until=until) for name in names]
    if as_json:
        print_json(usages[0] if tenant else usages)
    elif by_owner:
        rows = [(used.tenant, one.owner or "-", *_figures(one)) for used in usages for one in used.owners]
        say(format_table(["TENANT", "OWNER", *_FIGURES], rows))
    elif tenant:
        rows = [(item.job, item.name, item.owner or "-", *_figures(item)) for item in usages[0].items]
        say(
            format_table(
                ["JOB", "NAME", "OWNER", *_FIGURES], [*rows, ("total", "", "", *_figures(usages[0]))]
            )
        )
    else:
        say(format_table(["TENANT", *_FIGURES], [(used.tenant, *_figures(used)) for used in usages]))


_FIGURES = ("WORKER-HOURS", "GPU-HOURS", "COST")


def _figures(used: wire.Usage | wire.JobUsage | wire.OwnerUsage) -> tuple[str, ...]:
    return f"{used.worker_hours:,.3f}", f"{used.gpu_hours:,.3f}", f"{used.cost:,.2f}"
