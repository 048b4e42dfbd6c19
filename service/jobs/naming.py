"""Changes the name and labels of a job or search, in any state. Neither has an effect on what runs."""

from sqlalchemy import delete
from sqlalchemy.orm import Session

from shoal.errors import Invalid
from shoal.service.db import tables
from shoal.service.identity import audit
from shoal.service.identity.auth import Caller
from shoal.spec import MAX_LABELS
from shoal.wire import NamingPatch


def apply(session: Session, caller: Caller, row: tables.Job | tables.Search, change: NamingPatch) -> None:
    """The row must be locked."""
    made: list[str] = []
    fields: dict[str, object] = {}
    if change.name is not None and change.name != row.name:
        made.append(f"Renamed from {row.name!r} to {change.name!r}.")
        if isinstance(row, tables.Job):
            row.submitted_name = row.submitted_name or row.name
        row.name = fields["name"] = change.name

    before = row.spec.labels
    labels = {name: value for name, value in (before | change.labels).items() if value is not None}
    if len(labels) > MAX_LABELS:
        raise Invalid(
            f"labels: {row.kind()} {row.id} would have {len(labels)}, and the most is {MAX_LABELS}."
        )
    if labels != before:
        made += [f"Label {name} removed." for name in before if name not in labels]
        made += [
            f"Label {name} set to {value!r}." for name, value in labels.items() if before.get(name) != value
        ]
        fields["labels"] = labels
        if isinstance(row, tables.Job):
            session.execute(delete(tables.JobLabel).filter_by(job_id=row.id))
            session.add_all(tables.JobLabel(job_id=row.id, name=name, value=labels[name]) for name in labels)

    if made:
        row.spec = row.spec.model_copy(update=fields)
        audit.record(session, caller, f"{row.kind()}.update", row.tenant, row.id, " ".join(made))
