"""The commands for tenants and their terms."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shoal import wire
from shoal.access_wire import TenantsFile
from shoal.api.cli.inputs import AsJson, validated
from shoal.api.cli.output import format_table, print_result
from shoal.client import Client
from shoal.document import parse, parse_file
from shoal.errors import Invalid
from shoal.specfile import validate

app = typer.Typer(help="List tenants, add one, change its terms, or apply a file of them.")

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


@app.callback(invoke_without_command=True)
def _list_tenants(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        found = list(Client().tenants())
        print_result(found, _format_tenants(found), as_json)


@app.command("create")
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


@app.command("set")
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


@app.command("apply")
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


def _format_quota(quota: wire.Quota) -> str:
    return ",".join(f"{name}={amount:g}" for name, amount in quota if amount is not None) or "-"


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


def _format_held(held: wire.Resources) -> str:
    return ",".join(f"{name}={amount:g}" for name, amount in held if amount) or "-"
