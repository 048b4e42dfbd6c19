"""What tenants have used."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query

from shoal.api.rest.inputs import Caller, LongPaging, TheService
from shoal.api.rest.routes.files import CsvResponse, csv_attachment
from shoal.service.tenants import usage
from shoal.wire import Usage

router = APIRouter(tags=["tenants"])

Moment = Annotated[datetime | None, Query(description="UTC, unless it has an offset.")]


@router.get("/tenants/{name}/usage")
def get_usage(
    service: TheService,
    caller: Caller,
    name: str,
    page: LongPaging,
    owner: str | None = None,
    since: Moment = None,
    until: Moment = None,
) -> Usage:
    """Worker-hours and cost in a period: in all, by owner, and by job."""
    return usage.of_tenant(service, caller, name, owner=owner, since=since, until=until, **page)


@router.get("/usage.csv", response_class=CsvResponse)
def export_usage(
    service: TheService,
    caller: Caller,
    tenant: str | None = None,
    owner: str | None = None,
    since: Moment = None,
    until: Moment = None,
) -> CsvResponse:
    """What each job used in a period, safe to open in a spreadsheet."""
    table = usage.to_csv(service, caller, tenant=tenant, owner=owner, since=since, until=until)
    return csv_attachment(table, "usage")
