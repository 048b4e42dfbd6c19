"""Turns a form into the document that the API would have been sent, and its faults back into fields.

A field is named by its path in that document, such as `workers.max`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from shoal.document import Document, parse
from shoal.errors import Invalid, ShoalError, TooLarge
from shoal.spec import exactly

REST = "rest"
"""The field that holds, as YAML, whatever has no field of its own."""

_NEXT_FAULT = re.compile(r"(?<=[.?]) (?=[\w.\[\]-]+: )")


def document(
    form: Mapping[str, str],
    *,
    texts: Collection[str] = (),
    scalars: Collection[str] = (),
    groups: Mapping[str, Callable[[], Document]] | None = None,
) -> Document:
    """The form's document. `texts` are taken as typed, and `scalars` are read as YAML, as in a file.

    `groups` are the parts of the document that take several fields each, with the function that reads them.
    """
    parts: dict[str, Document] = {}
    faults = []
    for field in (REST, *texts, *scalars):
        if not (typed := form.get(field, "")).strip():
            continue
        try:
            if field in texts:
                parts[field] = Document(typed.strip().replace("\r\n", "\n"))
            else:
                parts[field] = parse(typed.encode(), what="this")
        except (Invalid, TooLarge) as error:
            faults.append(f"{field}: {error}.")
    for field, read_group in (groups or {}).items():
        try:
            parts[field] = read_group()
        except Invalid as error:  # It names the fields that are at fault.
            faults.append(str(error))
    whole = Document({})
    for field, part in parts.items():
        try:
            whole = joined(whole, () if field == REST else tuple(field.split(".")), part)
        except Invalid as error:
            faults.append(f"{field}: {error}.")
        if bounds := exactly(whole.data.get("workers")):  # So that fields such as `workers.gpus` can join it.
            whole.data["workers"] = bounds
    if faults:
        raise Invalid(" ".join(faults))
    return whole


def joined(whole: Document, path: tuple[str, ...], part: Document) -> Document:
    """A document with a part added at a path. Raises `Invalid` if something is there already."""
    spellings = {(*path, *location): spelling for location, spelling in part.spellings.items()}
    return Document(_merged(whole.data, path, part.data), whole.spellings | spellings)


def faults_by_field(
    error: ShoalError,
    fields: Collection[str],
    place: Callable[[str], tuple[str, str] | None] = lambda _: None,
) -> dict[str, list[str]]:
    """An error's sentences, by the field that each is about. Those about no field have the key "".

    `place` is asked first. It gives the field and the cause of a sentence whose path is no field's name.
    """
    placed: dict[str, list[str]] = {}
    for fault in _NEXT_FAULT.split(str(error)):
        if found := place(fault):
            placed.setdefault(found[0], []).append(found[1])
            continue
        path, _, cause = fault.partition(": ")
        within = [field for field in fields if f"{path}.".startswith(f"{field}.")]
        beside = [field for field in fields if field.startswith(f"{path}.")]
        field = next(iter(within + beside), REST if REST in fields and cause and " " not in path else "")
        placed.setdefault(field, []).append(as_sentence(cause) if field == path else fault)
    return placed


def as_sentence(cause: str) -> str:
    return cause[:1].upper() + cause[1:]


def _merged(data: Any, path: tuple[str, ...], value: Any) -> Any:
    if not isinstance(data, dict):
        raise Invalid("this is also given in the rest of the spec")
    if not path:
        if not isinstance(value, dict | None):
            raise Invalid("write lines of `field: value`")
        return data | (value or {})
    key, *deeper = path
    if not deeper and key in data:
        raise Invalid("this is also given in the rest of the spec")
    return data | {key: _merged(data.get(key, {}), tuple(deeper), value) if deeper else value}
