"""What tenants keep in storage, and the deletion of jobs and searches."""

from fastapi import APIRouter

from shoal.api.rest.inputs import Caller, Paging, TheService
from shoal.service.artifacts import storage_use
from shoal.service.db import tables
from shoal.service.deletion import marking
from shoal.storage_wire import StorageReport, TenantStorage
from shoal.wire import Page

router = APIRouter()


@router.get("/storage", tags=["tenants"])
def list_storage(service: TheService, caller: Caller, page: Paging) -> Page[TenantStorage]:
    """What each tenant that the caller may see keeps in storage."""
    return storage_use.list_tenants(service, caller, **page)


@router.get("/tenants/{name}/storage", tags=["tenants"])
def get_storage(service: TheService, caller: Caller, name: str, page: Paging) -> StorageReport:
    """What a tenant keeps in storage: in all, and by job, the largest first."""
    return storage_use.of_tenant(service, caller, name, **page)


@router.delete("/jobs/{job_id}", status_code=204, tags=["jobs"])
def delete_job(service: TheService, caller: Caller, job_id: str) -> None:
    """Deletes a job that is over, with its history and files. Its usage and its models stay."""
    marking.delete(service, caller, tables.Job, job_id)


@router.delete("/searches/{search_id}", status_code=204, tags=["searches"])
def delete_search(service: TheService, caller: Caller, search_id: str) -> None:
    """Deletes a search that is over, with all its trials."""
    marking.delete(service, caller, tables.Search, search_id)
