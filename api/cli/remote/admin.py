"""The commands for tenants, their usage, and the cluster."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel

from shoal import wire
from shoal.access_wire import TenantsFile
from shoal.api.cli.output import AsJson, print_fields, print_json, print_table, say
from shoal.api.formats import short_id
from shoal.client import Client
from shoal.errors import Invalid

Model = TypeVar("Model", bound=BaseModel)

tenants = typer.Typer(help="List tenants, add one, change its terms, or apply a file of them.")
cluster = typer.Typer(help="Show the nodes and who holds them, or change the cluster's settings.")

Name = Annotated[str, typer.Argument(help="The tenant's name.")]
Guarantee = Annotated[
    list[str] | None,
    typer.Option(metavar="RESOURCE=N", help="What it can always have, such as gpus=4,cpus=32."),
]
Ceiling = Annotated[
    list[str] | None,
    typer.Option(metavar="RESOURCE=N", help="The most that it may hold; gpus=null lifts one."),
]
Weight = Annotated[float | None, typer.Option(help="Its share of what guarantees leave over.")]
Moment = Annotated[
    datetime | None, typer.Option(metavar="TIME", help="Local time, as 2026-01-31[T12:00:00].")
]


@tenants.callback(invoke_without_command=True)
def _list_tenants(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        found = list(Client().tenants())
        if as_json:
            print_json(found)
        else:
            _print_tenants(found)


@tenants.command("create")
def create_tenant(
    name: Name,
    guarantee: Guarantee = None,
    ceiling: Ceiling = None,
    weight: Weight = None,
    as_json: AsJson = False,
) -> None:
    """Add a tenant."""
    tenant = checked(wire.NewTenant, {"name": name, **_terms(guarantee, ceiling, weight)})
    _print_tenant(Client().create_tenant(tenant), as_json)


@tenants.command("set")
def set_tenant(
    name: Name,
    guarantee: Guarantee = None,
    ceiling: Ceiling = None,
    weight: Weight = None,
    as_json: AsJson = False,
) -> None:
    """Change a tenant's terms. Running jobs follow at once."""
    patch = checked(wire.TenantPatch, _terms(guarantee, ceiling, weight))
    _print_tenant(Client().update_tenant(name, patch), as_json)


@tenants.command("apply")
def apply_tenants(
    file: Annotated[Path, typer.Argument(help="YAML or JSON, with a list of `tenants`.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would change.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make the tenants in a file, with their terms and members, what it says. Safe to repeat."""
    from shoal import document, specfile

    with file.open("rb") as opened:
        read = document.parse(opened.read(document.MAX_BYTES + 1), what=str(file))
    applied = Client().apply_tenants(specfile.validate(TenantsFile, read), dry_run=dry_run)
    if as_json:
        print_json(applied)
    elif applied.changes:
        rows = [(one.action, one.tenant or "-", one.target, one.detail) for one in applied.changes]
        print_table(["WOULD DO" if dry_run else "DID", "TENANT", "TARGET", "DETAIL"], rows)
    else:
        say("Nothing to change.")


def usage(
    tenant: Annotated[str | None, typer.Argument(help="List this tenant's jobs.")] = None,
    since: Moment = None,
    until: Moment = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a row for each job.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show worker-hours and cost, by tenant or by job."""
    client = Client()
    since, until = since and since.astimezone(), until and until.astimezone()
    if as_csv:
        if as_json:
            raise Invalid("give --csv or --json, not both")
        sys.stdout.buffer.write(client.export_usage(tenant, since=since, until=until))
        return
    names = [tenant] if tenant else [found.name for found in client.tenants()]
    usages = [client.usage(name, since=since, until=until) for name in names]
    if as_json:
        print_json(usages[0] if tenant else usages)
    elif tenant:
        rows = [(item.job, item.name, *_figures(item)) for item in usages[0].items]
        print_table(["JOB", "NAME", *_FIGURES], [*rows, ("total", "", *_figures(usages[0]))])
    else:
        print_table(["TENANT", *_FIGURES], [(used.tenant, *_figures(used)) for used in usages])


@cluster.callback(invoke_without_command=True)
def _show_cluster(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        _print_cluster(Client().cluster(), as_json)


@cluster.command("set")
def set_cluster(
    policy: Annotated[str | None, typer.Option(help="The scheduling policy.")] = None,
    max_nodes: Annotated[
        str | None, typer.Option(metavar="N", help="The autoscaler's cap; null lifts it.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option(help="YAML or JSON with any of these, pools and prices.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change the policy, the autoscaler's pools and cap, or the prices."""
    fields = _parsed(file.read_bytes(), str(file)) if file else {}
    if not isinstance(fields, dict):
        raise Invalid(f"{file} should hold a mapping")
    if policy is not None:
        fields["policy"] = policy
    if max_nodes is not None:
        fields["max_nodes"] = _parsed(max_nodes.encode(), "--max-nodes")
    _print_cluster(Client().update_cluster(checked(wire.ClusterPatch, fields)), as_json)


def _terms(guarantee: list[str] | None, ceiling: list[str] | None, weight: float | None) -> dict[str, Any]:
    terms = {"guarantee": _amounts(guarantee), "ceiling": _amounts(ceiling), "weight": weight}
    return {name: value for name, value in terms.items() if value not in (None, {})}


def _amounts(options: list[str] | None) -> dict[str, Any]:
    amounts = {}
    for pair in (pair for option in options or () for pair in option.split(",")):
        resource, _, amount = pair.partition("=")
        if not amount.strip():
            raise Invalid(f"{pair!r} should be a resource and an amount, such as gpus=4")
        amounts[resource.strip()] = _parsed(amount.encode(), repr(pair))
    return amounts


def _parsed(raw: bytes, what: str) -> Any:
    from shoal.document import parse

    return parse(raw, what=what).data


def checked(model: type[Model], fields: dict[str, Any]) -> Model:
    from shoal.document import Document
    from shoal.specfile import validate

    if not fields:
        raise Invalid("nothing to change: --help lists the options")
    return validate(model, Document(fields))


_FIGURES = ("WORKER-HOURS", "GPU-HOURS", "COST")


def _figures(used: wire.Usage | wire.JobUsage) -> tuple[str, ...]:
    return f"{used.worker_hours:,.3f}", f"{used.gpu_hours:,.3f}", f"{used.cost:,.2f}"


def _format_quota(quota: wire.Quota) -> str:
    return ",".join(f"{name}={amount:g}" for name, amount in quota if amount is not None) or "-"


def _format_held(held: wire.Resources, capacity: wire.Resources | None = None) -> str:
    if capacity is None:
        return ",".join(f"{name}={amount:g}" for name, amount in held if amount) or "-"
    return ", ".join(f"{getattr(held, name):g}/{whole:.4g} {name}" for name, whole in capacity if whole)


def _print_tenant(tenant: wire.Tenant, as_json: bool) -> None:
    if as_json:
        print_json(tenant)
    else:
        _print_tenants([tenant])


def _print_tenants(found: list[wire.Tenant]) -> None:
    print_table(
        ["TENANT", "GUARANTEE", "CEILING", "WEIGHT", "IN USE", "RECENT SHARE", "JOBS"],
        [
            (
                tenant.name,
                _format_quota(tenant.guarantee),
                _format_quota(tenant.ceiling),
                f"{tenant.weight:g}",
                _format_held(tenant.in_use),
                f"{tenant.recent_share:.0%}",
                ", ".join(f"{count} {state}" for state, count in tenant.jobs.items() if count) or "-",
            )
            for tenant in found
        ],
    )


def _print_cluster(view: wire.Cluster, as_json: bool) -> None:
    if as_json:
        print_json(view)
        return
    print_fields(
        {
            "warning": None
            if view.reachable
            else "the cluster does not answer; this is how it was last seen",
            "policy": view.policy,
            "in use": _format_held(view.in_use, view.capacity),
            "max nodes": view.max_nodes,
            "pools": ", ".join(f"{pool.name} (up to {pool.max_nodes})" for pool in view.pools),
            "nodes wanted": ", ".join(f"{count} of {pool}" for pool, count in view.nodes_wanted.items()),
        }
    )
    say("")
    print_table(
        ["NODE", "KIND", "IN USE", "BLOCKS", "CLOSED"],
        [
            (
                short_id(node.id),
                f"{'spot' if node.spot else 'on-demand'} {node.gpu_type or ''}",
                _format_held(node.in_use, node.capacity),
                ", ".join(f"{part.job or part.tenant} x{part.workers} {part.state}" for part in node.blocks)
                or "-",
                node.closed or "-",
            )
            for node in view.nodes
        ],
    )
