"""Builds the API's replies from rows."""

from typing import TypeVar

from shoal.wire import Reply

Kind = TypeVar("Kind", bound=Reply)


def from_row(kind: type[Kind], row: object, /, **given: object) -> Kind:
    """Each field that is not given takes the row's attribute of that name. Times become UTC datetimes."""
    copied = {name: getattr(row, name) for name in kind.model_fields if hasattr(row, name)}
    return kind.model_validate(copied | given, from_attributes=True, extra="forbid")
