"""The commands that change the name and labels of a job or search."""

from typing import Annotated

import typer

from shoal.api.cli.inputs import AsJson, JobOrSearchId, is_search, validated
from shoal.api.cli.output import print_result
from shoal.client import Client
from shoal.errors import Invalid
from shoal.search_wire import Search, SearchPatch
from shoal.wire import Job, JobPatch


def rename(
    job_or_search: JobOrSearchId,
    name: Annotated[str, typer.Argument(help="The new name.")],
    as_json: AsJson = False,
) -> None:
    """Give a job or a search another name."""
    changed = _change(job_or_search, name=name)
    print_result(changed, f"{changed.id} is now named {changed.name}", as_json)


def label(
    job_or_search: JobOrSearchId,
    labels: Annotated[
        list[str] | None, typer.Argument(metavar="NAME=VALUE...", help="Labels to add or change.")
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A label to take off; may be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add, change or remove labels of a job, or of a search and its trials."""
    changes: dict[str, str | None] = dict.fromkeys(remove or ())
    for text in labels or ():
        name, has_value, value = text.partition("=")
        if not has_value:
            raise Invalid(f"{text!r} has no value: write a label as NAME=VALUE, or take it off with --remove")
        if name in changes:
            raise Invalid(f"the label {name!r} is given twice")
        changes[name] = value
    if not changes:
        raise Invalid("give a label as NAME=VALUE, or --remove NAME")
    changed = _change(job_or_search, labels=changes)
    held = ", ".join(f"{name}={value}" for name, value in changed.spec.labels.items())
    print_result(changed, f"{changed.id} now has {held or 'no labels'}", as_json)


def _change(job_or_search: str, **fields: object) -> Job | Search:
    if is_search(job_or_search):
        return Client().extend_search(job_or_search, validated(SearchPatch, **fields))
    return Client().update_job(job_or_search, validated(JobPatch, **fields))
