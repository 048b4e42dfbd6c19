"""What several commands take from the user: options and hidden values."""

import sys
from typing import Annotated, Any

import typer

from shoal.document import Document
from shoal.errors import Invalid
from shoal.specfile import Model, validate
from shoal.text import decode

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else on stdout.")]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, max=10**9, help="At most this many.")]
OnlyTenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]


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
    # The newline after one line is no part of it. A file of several, such as a key, needs its last.
    return text if "\n" in text.strip() else text.strip()
