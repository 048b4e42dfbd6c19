"""What several commands take from the user: options and hidden values."""

import sys
from typing import Annotated, Any

import typer

from shoal.client import Client
from shoal.document import Document
from shoal.errors import Invalid
from shoal.specfile import Model, validate
from shoal.text import decode, pasted_secret

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else on stdout.")]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
JobOrSearchId = Annotated[str, typer.Argument(metavar="JOB", help="The id of a job, or of a search.")]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, max=10**9, help="At most this many.")]
OnlyTenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]
OnlyOwner = Annotated[str | None, typer.Option(metavar="USER", help="Only those that this user submitted.")]
OnlyMine = Annotated[bool, typer.Option("--mine", help="Only those that you submitted.")]


def is_search(job_or_search: str) -> bool:
    return job_or_search.startswith("s")  # A job's id starts with j.


def chosen_owner(client: Client, owner: str | None, mine: bool) -> str | None:
    """The user whom `--owner` or `--mine` names."""
    if mine and owner is not None:
        raise Invalid("give either --mine or --owner")
    return client.whoami().name if mine else owner


def validated(model: type[Model], /, **fields: Any) -> Model:
    """A request made from a command's options. Its faults are explained as those of a spec are."""
    if not fields:
        raise Invalid("nothing to change: --help lists the options")
    return validate(model, Document(fields))


def read_hidden(what: str) -> str:
    """Reads a secret from a prompt or stdin. An argument would show in the shell's history and in `ps`."""
    if sys.stdin.isatty():
        return str(typer.prompt(what, hide_input=True, err=True))
    if not (text := decode(sys.stdin.buffer.read(), "stdin")).strip():
        raise Invalid(f"stdin holds no {what.lower()}")
    return pasted_secret(text)
