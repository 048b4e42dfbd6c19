"""Who may set which priority. A tenant with no `max_priority` leaves that to its members."""

from sqlalchemy.orm import Session

from shoal.access_wire import Role
from shoal.errors import Forbidden
from shoal.service.db import tables
from shoal.service.identity.auth import Caller


def check_new(session: Session, caller: Caller, tenant: str, priority: int) -> None:
    """Refuses new work of a priority that the caller may not set."""
    if (limit := _limit(session, caller, tenant)) is not None and priority > limit:
        raise Forbidden(
            f"priority: {priority} is above {limit}, the highest that a member of tenant {tenant} may set. "
            "One of its admins can set a higher one."
        )


def check_change(session: Session, caller: Caller, row: tables.Submitted, priority: int) -> None:
    """Members change only their own work, since lowering another's would get round the limit."""
    if row.owner and row.owner != caller.name and _limit(session, caller, row.tenant) is not None:
        raise Forbidden(
            f"Tenant {row.tenant} limits its members' priorities, so only {row.owner} or one of its admins "
            f"may change that of {row.kind()} {row.id}."
        )
    check_new(session, caller, row.tenant, priority)


def _limit(session: Session, caller: Caller, tenant: str) -> int | None:
    return None if caller.has(Role.ADMIN, tenant) else session.get_one(tables.Tenant, tenant).max_priority
