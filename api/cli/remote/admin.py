"""The commands for tenants, their usage, and the cluster."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from shoal import wire
from shoal.access_wire import TenantsFile
from shoal.api.cli.inputs import AsJson, validated
from shoal.api.cli.output import format_fields, format_table, print_json, print_result, say
from shoal.api.formats import short_id
from shoal.client import Client
from shoal.document import parse, parse_file
from shoal.errors import Invalid
from shoal.specfile import validate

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
UserCeiling = Annotated[
    list[str] | None,
    typer.Option(metavar="RESOURCE=N", help="The most that any one of its users may hold."),
]
MaxPriority = Annotated[
    str | None, typer.Option(metavar="N", help="The highest priority that a member may set; null lifts it.")
]
StorageQuota = Annotated[
    str | None, typer.Option(metavar="N", help="The storage past which new work is refused; null lifts it.")
]
DeleteAfter = Annotated[
    str | None, typer.Option(metavar="N", help="Delete jobs this long after they end; null keeps them.")
]
Moment = Annotated[
    datetime | None, typer.Option(metavar="TIME", help="Local time, as 2026-01-31[T12:00:00].")
]


@tenants.callback(invoke_without_command=True)
def _list_tenants(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        found = list(Client().tenants())
        print_result(found, _format_tenants(found), as_json)


@tenants.command("create")
def create_tenant(
    name: Name,
    guarantee: Guarantee = None,
    ceiling: Ceiling = None,
    weight: Weight = None,
    user_ceiling: UserCeiling = None,
    max_priority: MaxPriority = None,
    storage_quota_gb: StorageQuota = None,
    delete_after_days: DeleteAfter = None,
    as_json: AsJson = False,
) -> None:
    """Add a tenant."""
    limits = _limits(
        max_priority=max_priority, storage_quota_gb=storage_quota_gb, delete_after_days=delete_after_days
    )
    tenant = validated(
        wire.NewTenant, name=name, **_terms(guarantee, ceiling, weight, user_ceiling), **limits
    )
    created = Client().create_tenant(tenant)
    print_result(created, _format_tenants([created]), as_json)


@tenants.command("set")
def set_tenant(
    name: Name,
    guarantee: Guarantee = None,
    ceiling: Ceiling = None,
    weight: Weight = None,
    user_ceiling: UserCeiling = None,
    max_priority: MaxPriority = None,
    storage_quota_gb: StorageQuota = None,
    delete_after_days: DeleteAfter = None,
    as_json: AsJson = False,
) -> None:
    """Change a tenant's terms. Running jobs follow at once."""
    limits = _limits(
        max_priority=max_priority, storage_quota_gb=storage_quota_gb, delete_after_days=delete_after_days
    )
    patch = validated(wire.TenantPatch, **_terms(guarantee, ceiling, weight, user_ceiling), **limits)
    tenant = Client().update_tenant(name, patch)
    print_result(tenant, _format_tenants([tenant]), as_json)


@tenants.command("apply")
def apply_tenants(
    file: Annotated[Path, typer.Argument(help="YAML or JSON, with a list of `tenants`.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would change.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make the tenants in a file, with their terms and members, what it says. Safe to repeat."""
    applied = Client().apply_tenants(validate(TenantsFile, parse_file(file)), dry_run=dry_run)
    rows = [(one.action, one.tenant or "-", one.target, one.detail) for one in applied.changes]
    table = format_table(["WOULD DO" if dry_run else "DID", "TENANT", "TARGET", "DETAIL"], rows)
    print_result(applied, table if rows else "Nothing to change.", as_json)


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
    reopen: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="Reopen a node that failures have closed.")
    ] = None,
    allow_webhook_host: Annotated[
        list[str] | None, typer.Option(metavar="HOST[:PORT]", help="Let tenants' webhooks go to this host.")
    ] = None,
    forbid_webhook_host: Annotated[
        list[str] | None, typer.Option(metavar="HOST[:PORT]", help="Take a host off that list.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change the policy, the autoscaler's pools and cap, prices or webhooks' hosts, or reopen nodes."""
    fields = parse_file(file).data if file else {}
    if not isinstance(fields, dict):
        raise Invalid(f"{file} should hold a mapping")
    if policy is not None:
        fields["policy"] = policy
    if reopen:
        fields["reopen"] = reopen
    if max_nodes is not None:
        fields["max_nodes"] = parse(max_nodes.encode(), what="--max-nodes").data
    if allow_webhook_host or forbid_webhook_host:
        if "webhook_hosts" in fields:
            raise Invalid(f"give the webhooks' hosts either in {file} or as options")
        fields["webhook_hosts"] = _webhook_hosts(allow_webhook_host or [], forbid_webhook_host or [])
    _print_cluster(Client().update_cluster(validated(wire.ClusterPatch, **fields)), as_json)


def _webhook_hosts(allowed: list[str], forbidden: list[str]) -> list[str]:
    present = Client().cluster().webhook_hosts
    for host in forbidden:
        if host not in present:
            raise Invalid(
                f"{host} is not among the webhooks' hosts: {', '.join(present) or 'there are none'}"
            )
    return [host for host in present if host not in forbidden] + allowed


def _terms(
    guarantee: list[str] | None,
    ceiling: list[str] | None,
    weight: float | None,
    user_ceiling: list[str] | None,
) -> dict[str, Any]:
    terms = {
        "guarantee": _amounts(guarantee),
        "ceiling": _amounts(ceiling),
        "weight": weight,
        "user_ceiling": _amounts(user_ceiling),
    }
    return {name: value for name, value in terms.items() if value not in (None, {})}


def _limits(**options: str | None) -> dict[str, Any]:
    """Those of the options that were given, each a number or null."""
    limits = {}
    for name, text in options.items():
        flag = f"--{name.replace('_', '-')}"
        if text is not None:
            if not text.strip():  # YAML would take that for null.
                raise Invalid(f"{flag} should be a number, or null to lift the limit")
            limits[name] = parse(text.encode(), what=flag).data
    return limits


def _amounts(options: list[str] | None) -> dict[str, Any]:
    amounts = {}
    for pair in (pair for option in options or () for pair in option.split(",")):
        resource, _, amount = pair.partition("=")
        if not amount.strip():
            raise Invalid(f"{pair!r} should be a resource and an amount, such as gpus=4")
        amounts[resource.strip()] = parse(amount.encode(), what=repr(pair)).data
    return amounts


_FIGURES = ("WORKER-HOURS", "GPU-HOURS", "COST")


def _figures(used: wire.Usage | wire.JobUsage | wire.OwnerUsage) -> tuple[str, ...]:
    return f"{used.worker_hours:,.3f}", f"{used.gpu_hours:,.3f}", f"{used.cost:,.2f}"


def _format_quota(quota: wire.Quota) -> str:
    return ",".join(f"{name}={amount:g}" for name, amount in quota if amount is not None) or "-"


def _format_held(held: wire.Resources, capacity: wire.Resources | None = None) -> str:
    if capacity is None:
        return ",".join(f"{name}={amount:g}" for name, amount in held if amount) or "-"
    return ", ".join(f"{getattr(held, name):g}/{whole:.4g} {name}" for name, whole in capacity if whole)


def _format_tenants(found: list[wire.Tenant]) -> str:
    headers = ["TENANT", "GUARANTEE", "CEILING", "WEIGHT", "IN USE", "RECENT SHARE", "JOBS"]
    rows = [_tenant_row(tenant) for tenant in found]
    if any(tenant.user_ceiling != wire.Quota() or tenant.max_priority is not None for tenant in found):
        headers += ["USER CEILING", "MAX PRIORITY"]
        rows = [(*row, *_limits_for_users(tenant)) for row, tenant in zip(rows, found, strict=True)]
    if any(tenant.storage_quota_gb is not None or tenant.delete_after_days for tenant in found):
        headers += ["STORAGE QUOTA", "DELETES AFTER"]
        rows = [(*row, *_storage_terms(tenant)) for row, tenant in zip(rows, found, strict=True)]
    return format_table(headers, rows)


def _storage_terms(tenant: wire.Tenant) -> tuple[str, str]:
    quota, days = tenant.storage_quota_gb, tenant.delete_after_days
    return "-" if quota is None else f"{quota:g} GB", "-" if days is None else f"{days:g} days"


def _limits_for_users(tenant: wire.Tenant) -> tuple[str, str]:
    max_priority = "-" if tenant.max_priority is None else str(tenant.max_priority)
    return _format_quota(tenant.user_ceiling), max_priority


def _tenant_row(tenant: wire.Tenant) -> tuple[str, ...]:
    terms = _format_quota(tenant.guarantee), _format_quota(tenant.ceiling), f"{tenant.weight:g}"
    jobs = ", ".join(f"{count} {state}" for state, count in tenant.jobs.items() if count)
    return tenant.name, *terms, _format_held(tenant.in_use), f"{tenant.recent_share:.0%}", jobs or "-"


def _print_cluster(view: wire.Cluster, as_json: bool) -> None:
    fields = {
        "warning": "" if view.reachable else "the cluster does not answer; this is how it was last seen",
        "policy": view.policy,
        "in use": _format_held(view.in_use, view.capacity),
        "max nodes": view.max_nodes,
        "webhook hosts": ", ".join(view.webhook_hosts),
        "autoscaler": "not at work; run `shoal doctor`" if view.autoscaler_up is False else "",
    }
    headers = ["POOL", "NODES", "WANTED", "PRICE/H", "PREEMPTIONS/NODE-H", "SOLD OUT"]
    pools = format_table(headers, [_pool_row(pool, view) for pool in view.pools]) if view.pools else ""
    nodes = format_table(["NODE", "HOST", "KIND", "IN USE", "BLOCKS", "CLOSED"], map(_node_row, view.nodes))
    print_result(view, "\n\n".join(filter(None, [format_fields(fields), pools, nodes])), as_json)


def _pool_row(pool: wire.Pool, view: wire.Cluster) -> tuple[object, ...]:
    wanted = view.nodes_wanted.get(pool.name, 0)
    if not (supply := next((one for one in view.supply if one.pool == pool.name), None)):
        return pool.name, f"up to {pool.max_nodes}", wanted, "-", "-", "-"  # A server of release 0.1.0.
    price = "-" if supply.price is None else f"{supply.price:g}"
    nodes, rate = f"{supply.nodes} of {pool.max_nodes}", f"{supply.preemption_rate:.3f}"
    return pool.name, nodes, wanted, price, rate, "yes" if supply.sold_out else "no"


def _node_row(node: wire.Node) -> tuple[str, ...]:
    kind = f"{'spot' if node.spot else 'on-demand'} {node.gpu_type or ''}"
    held = _format_held(node.in_use, node.capacity)
    blocks = ", ".join(f"{part.job or part.tenant} x{part.workers} {part.state}" for part in node.blocks)
    return short_id(node.id), node.host or "-", kind, held, blocks or "-", node.closed or "-"
