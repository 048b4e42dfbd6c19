"""`shoal doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from shoal.api.cli.inputs import AsJson
from shoal.api.cli.local.serve import read_settings
from shoal.api.cli.output import print_json, say


def doctor(
    home: Annotated[Path | None, typer.Option(help="The service's home.  [default: ~/.shoal]")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Its Ray cluster.")] = None,
    database: Annotated[str | None, typer.Option(metavar="URL", help="Its database.")] = None,
    storage: Annotated[str | None, typer.Option(metavar="URL", help="Its storage.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the database, the storage, Ray and the GPUs.

    Run it where `shoal serve` runs, with the same options or variables. The server need not be up.
    """
    from shoal.service.doctor.checks import examine

    findings = []
    for finding in examine(read_settings(home=home, ray=ray, database=database, storage=storage)):
        findings.append(finding)
        if not as_json:
            say(f"{finding.check:<10}{'ok' if finding.ok else 'FAILED':<8}{finding.detail}")
    if as_json:
        print_json(findings)
    raise typer.Exit(0 if all(finding.ok for finding in findings) else 1)
