"""Masks a job's secrets in what its coordinator says, before that is stored or sent to a webhook.

Supervisors mask what a command prints. A `Loop`'s stacks and errors go to the coordinator directly.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from sqlalchemy.orm import Session

from shoal.service.coordinator.control import BlockStatus, Status
from shoal.service.db.vault import Vault
from shoal.service.runtime.node.log_lines import Mask
from shoal.service.tenants import tenant_secrets
from shoal.spec import JobSpec


def masked(session: Session, vault: Vault, spec: JobSpec, status: Status) -> Status:
    """The secrets are read only if there is a text to mask, which in most turns there is not."""
    if not spec.secrets:
        return status
    mask_of_secrets = cache(lambda: Mask(tenant_secrets.values(session, vault, spec).values()))

    def mask(text: str) -> str:
        return mask_of_secrets()(text)

    events = [replace(event, message=mask(event.message)) for event in status.records.events]
    return replace(
        status,
        error=status.error and mask(status.error),
        storage_error=status.storage_error and mask(status.storage_error),
        blocks=[_masked_loss(block, mask) if block.ending == "lost" else block for block in status.blocks],
        records=replace(status.records, events=events),
    )


def _masked_loss(block: BlockStatus, mask: Callable[[str], str]) -> BlockStatus:
    if fault := block.fault:
        fault = replace(fault, reason=mask(fault.reason), error=mask(fault.error))
    return replace(block, reason=mask(block.reason), fault=fault)
