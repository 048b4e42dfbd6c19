"""The commands that show what is kept in storage, and delete jobs and searches."""

from collections.abc import Callable
from itertools import islice
from typing import Annotated

import typer

from shoal.api.cli.inputs import AsJson, Limit, is_search
from shoal.api.cli.output import format_table, note, print_json, print_result, say
from shoal.client import Client
from shoal.errors import Conflict, Forbidden, Invalid, NotFound
from shoal.storage_wire import JobStorage, Stored, TenantStorage
from shoal.text import format_bytes

_KINDS = ("CHECKPOINTS", "OUTPUTS", "LOGS", "MODELS")


def delete(
    ids: Annotated[list[str], typer.Argument(metavar="JOB...", help="The ids of jobs, or of searches.")],
    as_json: AsJson = False,
) -> None:
    """Delete jobs that are over, with their logs, metrics and files. It does not ask first."""
    client = Client()
    _delete_each(ids, lambda one: (client.delete_search if is_search(one) else client.delete)(one), as_json)


def delete_searches(
    ids: Annotated[list[str], typer.Argument(metavar="SEARCH...", help="The searches' ids.")],
    as_json: AsJson = False,
) -> None:
    """Delete searches that are over, with all their trials. It does not ask first."""
    _delete_each(ids, Client().delete_search, as_json)


def storage(
    tenant: Annotated[str | None, typer.Argument(help="List this tenant's largest jobs.")] = None,
    limit: Limit = 20,
    as_json: AsJson = False,
) -> None:
    """Show what is kept in storage, by tenant or by job."""
    client = Client()
    if tenant is None:
        tenants = list(client.storage())
        print_result(tenants, _format_tenants(tenants), as_json)
        return
    total, jobs = client.tenant_storage(tenant), list(islice(client.storage_by_job(tenant), limit))
    text = f"{_format_tenants([total])}\n\n{_format_jobs(jobs)}"
    print_result({**dict(total), "items": jobs}, text, as_json)


def _delete_each(ids: list[str], delete_one: Callable[[str], None], as_json: bool) -> None:
    """One that is refused does not keep the others from being deleted."""
    deleted = []
    for one in dict.fromkeys(ids):
        try:
            delete_one(one)
        except (Conflict, Forbidden, Invalid, NotFound) as refusal:
            note(f"shoal: {refusal}")
            continue
        deleted.append(one)
        if not as_json:
            say(f"{one} is deleted")
    if as_json:
        print_json({"deleted": deleted})
    if len(deleted) < len(set(ids)):
        raise typer.Exit(1)


def _sizes(stored: Stored) -> list[str]:
    sizes = stored.checkpoint_bytes, stored.output_bytes, stored.log_bytes, stored.model_bytes
    return [format_bytes(size) for size in sizes]


def _format_tenants(tenants: list[TenantStorage]) -> str:
    rows = [
        (
            one.tenant,
            *_sizes(one),
            format_bytes(one.upload_bytes),
            format_bytes(one.total_bytes),
            "-" if one.quota_bytes is None else format_bytes(one.quota_bytes),
            "-" if one.delete_after_days is None else f"{one.delete_after_days:g} days",
        )
        for one in tenants
    ]
    return format_table(["TENANT", *_KINDS, "UPLOADS", "TOTAL", "QUOTA", "DELETES AFTER"], rows)


def _format_jobs(jobs: list[JobStorage]) -> str:
    rows = [
        (one.job, one.name, one.owner or "-", one.state, *_sizes(one), format_bytes(one.total_bytes))
        for one in jobs
    ]
    return format_table(["JOB", "NAME", "OWNER", "STATE", *_KINDS, "TOTAL"], rows)
