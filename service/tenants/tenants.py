"""Adding, changing and listing tenants, with their quotas and what they hold."""

import json
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from shoal import wire
from shoal.access_wire import Applied, TenantsFile
from shoal.errors import Conflict, Invalid
from shoal.schedulers import Resources
from shoal.service.context import Context
from shoal.service.db import scheduler_inputs, tables
from shoal.service.db.database import retry_if_raced
from shoal.service.db.job_state import UNFINISHED
from shoal.service.db.paging import paginate
from shoal.service.db.replies import from_row
from shoal.service.identity import audit, members
from shoal.service.identity.auth import Caller, find_tenant

HOUR_S = 3600
_QUOTAS = {"guarantee", "ceiling", "user_ceiling"}
_LIMITS = {"max_priority", "storage_quota_gb", "delete_after_days"}
"""Each of these is one number, and null lifts it."""
_OPTIONAL = {"user_ceiling", *_LIMITS}
_SETTINGS = {*_QUOTAS, *_LIMITS, "weight"}


def create(context: Context, caller: Caller, new: wire.NewTenant) -> wire.Tenant:
    caller.require_admin()
    try:
        with context.database.write() as session:
            _add(session, caller, new)
    except IntegrityError:
        raise Conflict(f"There is a tenant {new.name!r} already.") from None
    return get(context, caller, new.name)


def get(context: Context, caller: Caller, name: str) -> wire.Tenant:
    with context.database.read() as session:
        return _describe(session, [find_tenant(session, caller, name)])[0]


def patch(context: Context, caller: Caller, name: str, change: wire.TenantPatch) -> wire.Tenant:
    """Changes a tenant's terms. Its running jobs are resized to fit them, but keep their priorities."""
    with context.database.write() as session:
        tenant = find_tenant(session, caller, name, lock=True)
        caller.require_admin()
        terms = {setting: getattr(tenant, setting) for setting in _SETTINGS}
        for setting in change.model_fields_set & _QUOTAS:
            terms[setting] = _merged(terms[setting], getattr(change, setting))
        terms["weight"] = change.weight or tenant.weight
        terms |= {setting: getattr(change, setting) for setting in change.model_fields_set & _LIMITS}
        _update(session, caller, wire.NewTenant(name=name, **terms))
    context.changed.set()
    return get(context, caller, name)


def list_tenants(
    context: Context, caller: Caller, *, cursor: str | None = None, limit: int = 100
) -> wire.Page[wire.Tenant]:
    """Tenants, by name."""
    name = tables.Tenant.name
    with context.database.read() as session:
        page = paginate(session, select(tables.Tenant).where(caller.sees(name)), name, cursor, limit)
        return wire.Page[wire.Tenant](items=_describe(session, page.items), next=page.next)


def apply(context: Context, caller: Caller, file: TenantsFile, *, dry_run: bool = False) -> Applied:
    """Makes the listed tenants what a file says: all of them, or none. A second time changes nothing."""
    caller.require_admin()
    return retry_if_raced(lambda: _apply(context, caller, file, dry_run))


def _apply(context: Context, caller: Caller, file: TenantsFile, dry_run: bool) -> Applied:
    with context.database.write() as session:
        for entry in sorted(file.tenants, key=lambda entry: entry.name):  # So that two lock in one order.
            if session.get(tables.Tenant, entry.name, with_for_update={"key_share": True}):
                _update(session, caller, entry)
            else:
                _add(session, caller, entry)
            if entry.members is not None:
                members.replace_all(session, caller, entry.name, entry.members)
        applied = Applied(changes=audit.changes(session))
        if dry_run:
            session.rollback()
    context.changed.set()
    return applied


def _add(session: Session, caller: Caller, new: wire.NewTenant) -> None:
    _check(new)
    session.add(tables.Tenant(name=new.name, **{setting: getattr(new, setting) for setting in _SETTINGS}))
    session.flush()
    unused = _OPTIONAL - new.model_dump(exclude_defaults=True).keys()
    audit.record(session, caller, "tenant.create", new.name, new.name, _as_json(new, _SETTINGS - unused))


def _update(session: Session, caller: Caller, wanted: wire.NewTenant) -> None:
    _check(wanted)
    tenant = session.get_one(tables.Tenant, wanted.name)
    if changed := {setting for setting in _SETTINGS if getattr(tenant, setting) != getattr(wanted, setting)}:
        for setting in changed:
            setattr(tenant, setting, getattr(wanted, setting))
        audit.record(session, caller, "tenant.update", tenant.name, tenant.name, _as_json(wanted, changed))


def _as_json(tenant: wire.NewTenant, which: set[str]) -> str:
    terms = tenant.model_dump(mode="json", include=which, exclude_none=True)
    terms |= {limit: getattr(tenant, limit) for limit in sorted(which & _LIMITS)}  # A lifted one must show.
    return json.dumps(terms, separators=(",", ":"))


def _merged(quota: wire.Quota, change: wire.Quota | None) -> wire.Quota:
    return quota.model_copy(update=change.model_dump(exclude_unset=True)) if change else wire.Quota()


def _check(tenant: wire.NewTenant) -> None:
    for (resource, promised), (_, most) in zip(tenant.guarantee, tenant.ceiling, strict=True):
        if promised is not None and most is not None and promised > most:
            guarantee = f"Tenant {tenant.name}'s guarantee of {resource} ({promised:g})"
            raise Invalid(f"{guarantee} is above the ceiling ({most:g}).")


def _describe(session: Session, rows: Sequence[tables.Tenant]) -> list[wire.Tenant]:
    job = tables.Job
    described = {
        row.name: from_row(
            wire.Tenant, row, in_use=wire.Resources(), jobs={}, worker_hours=row.worker_s / HOUR_S
        )
        for row in rows
    }
    unfinished = select(job.tenant, job.state, job.allocated, job.spec).where(job.state.in_(UNFINISHED))
    for name, state, allocated, spec in session.execute(unfinished):
        if tenant := described.get(name):
            tenant.jobs[state] = tenant.jobs.get(state, 0) + 1
            held = Resources(**dict(tenant.in_use)).plus(scheduler_inputs.worker_resources(spec), allocated)
            tenant.in_use = wire.Resources(**held._asdict())
    return list(described.values())
