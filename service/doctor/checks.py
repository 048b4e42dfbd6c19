"""The checks of `shoal doctor`. They need no server, are safe beside one, and leave nothing behind."""

import io
import json
import secrets
import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import exc, select, text

from shoal import __version__
from shoal.errors import Invalid, ShoalError, Unavailable
from shoal.service.db import tables
from shoal.service.db.database import Database, alembic_config
from shoal.service.doctor.nodes import NodeReport, count_gpus
from shoal.service.identity.sso.provider import Provider
from shoal.service.runtime.on_ray.local_cluster import visible_gpus
from shoal.service.runtime.on_ray.runtime import check_address
from shoal.service.runtime.processes import python_module
from shoal.service.settings import Settings
from shoal.storage.stores import Storage

_SAMPLE_BYTES = 1 << 16
_RAY_PATIENCE_S = 180
_FAILURES = (ShoalError, OSError, ValueError, exc.DBAPIError)
_MAY_WRITE = text(
    "SELECT has_schema_privilege(current_schema(), 'CREATE')"
    " AND NOT current_setting('transaction_read_only')::boolean"
)


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str


def examine(settings: Settings) -> Iterator[Finding]:
    """Gives each finding as soon as it is known. A check that a failure makes impossible is left out."""
    yield _finding("database", lambda: _database(settings.database_url))
    if settings.oidc_issuer:
        yield _finding("sign-on", lambda: Provider(settings).check())
    if settings.storage is None:
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The sample stays in storage until the nodes have looked for it.
    folder = f"doctor-{secrets.token_hex(8)}"
    sample = f"{folder}/sample"
    try:
        yield (stored := _finding("storage", lambda: _round_trip(settings.storage_url, sample)))
        if settings.ray:
            readable = sample if stored.ok else None
            yield from _cluster(settings.ray, settings.storage_url, readable, _has_pools(settings))
        else:
            yield Finding("ray", True, f"Ray {version('ray')}, for a cluster of the service's own.")
            yield _gpus({"this machine": (len(visible_gpus()), count_gpus())})
    finally:
        with suppress(OSError, ValueError):
            Storage(settings.storage_url).delete(folder)


def _finding(check: str, run: Callable[[], str]) -> Finding:
    try:
        return Finding(check, True, run())
    except _FAILURES as error:
        return Finding(check, False, " ".join(str(error).split()))


def _database(url: str) -> str:
    with closing(Database(url)) as database:
        is_sqlite = database.engine.name == "sqlite"
        if path := _file_to_make(database):
            return f"SQLite. The service will make {path}."
        with database.read() as session:
            if not is_sqlite and not session.scalar(_MAY_WRITE):
                raise Invalid("PostgreSQL answers, but is read-only or lets this user make no tables.")
            connection = session.connection()
            stored = MigrationContext.configure(connection).get_current_revision()
            migrations = ScriptDirectory.from_config(alembic_config(connection))
            release = ".".join(map(str, connection.dialect.server_version_info or ()))
    server = f"{'SQLite' if is_sqlite else 'PostgreSQL'} {release}"
    if stored == migrations.get_current_head():
        return f"{server}, with this release's tables."
    if stored is None:
        return f"{server}. The service will make its tables."
    if stored in (migration.revision for migration in migrations.walk_revisions()):
        return f"{server}. The service will migrate its tables."
    raise Invalid("The database was written by a later release of Shoal.")


def _has_pools(settings: Settings) -> bool:
    if settings.pools is not None:
        return bool(settings.pools)
    # A database that cannot be read has its own finding, and one without tables has no pools.
    with suppress(*_FAILURES), closing(Database(settings.database_url)) as database:
        if _file_to_make(database) is None:
            with database.read() as session:
                return bool(session.scalar(select(tables.Cluster.pools)))
    return False


def _file_to_make(database: Database) -> str | None:
    """The path of an SQLite database that does not exist yet. Connecting would make it."""
    path = str(database.engine.url.database)
    return path if database.engine.name == "sqlite" and not Path(path).exists() else None


def _round_trip(url: str, key: str) -> str:
    storage, content = Storage(url), secrets.token_bytes(_SAMPLE_BYTES)
    spare = f"{key}-spare"
    for each in (key, f"{spare}/file"):
        storage.put(each, io.BytesIO(content))
    with storage.read(key) as file:
        if file.read() != content:
            raise Unavailable("A file came back changed.")
    if storage.sizes(spare) != {"file": len(content)}:
        raise Unavailable("A file that was written is not listed.")
    storage.delete(spare)
    if storage.sizes(spare):
        raise Unavailable("A file that was deleted is still listed.")
    return "A file was written, read, listed and deleted."


def _cluster(address: str, storage: str, sample: str | None, has_pools: bool) -> Iterator[Finding]:
    try:
        nodes, foreign_jobs, autoscaler_fault = _ask_nodes(address, storage, sample, has_pools)
    except ShoalError as error:
        yield Finding("ray", False, str(error))
        return
    workers = sum(node.takes_workers for node in nodes)
    summary = f"Ray {version('ray')} at {address}. Nodes: {len(nodes)}, of which {workers} take workers."
    yield Finding("ray", True, summary)
    faults = [f"{node.name} {fault}" for node in nodes if (fault := _fault(node))]
    all_well = f"Each has Shoal {__version__}{' and reads the storage' if sample else ''}."
    yield Finding("nodes", not faults, " ".join(faults) or all_well)
    if foreign_jobs:
        yield Finding("jobs", False, foreign_jobs)
    if has_pools:
        yield Finding("autoscaler", not autoscaler_fault, autoscaler_fault or "Version 2 is at work.")
    # A node with an error has not counted its GPUs.
    if not any(node.gpus and node.error for node in nodes):
        yield _gpus({node.name: (node.gpus, node.usable_gpus) for node in nodes})


def _ask_nodes(
    address: str, storage: str, sample: str | None, has_pools: bool
) -> tuple[list[NodeReport], str | None, str | None]:
    check_address(address)
    # Ray would take minutes to find that nothing answers.
    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise Unavailable(f"Nothing answers at {address}: {error}") from None
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise Invalid(f"This machine is not a Ray node. Run `ray start --address {address} --num-cpus 0`.")

    # In a process of its own, because Ray can hang a driver or end it.
    try:
        survey = subprocess.run(
            python_module("shoal.service.doctor.nodes"),
            input=json.dumps([address, storage, sample, has_pools]),
            cwd="/",
            capture_output=True,
            text=True,
            timeout=_RAY_PATIENCE_S,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"Ray at {address} did not answer in {_RAY_PATIENCE_S} s.") from None
    last_line = (survey.stdout.strip() or survey.stderr.strip()).rpartition("\n")[2]
    if survey.returncode:
        raise Unavailable(last_line)
    reports, foreign_jobs, autoscaler_fault = json.loads(last_line)
    return [NodeReport(**fields) for fields in reports], foreign_jobs, autoscaler_fault


def _fault(node: NodeReport) -> str | None:
    if node.error:
        return node.error
    return None if node.shoal == __version__ else f"has Shoal {node.shoal}, and this machine {__version__}."


def _gpus(machines: dict[str, tuple[int, int]]) -> Finding:
    """Takes the GPUs that each machine offers, and those that torch can use there."""
    faults = [
        f"torch can use {usable} of the {offered} on {name}."
        for name, (offered, usable) in machines.items()
        if usable < offered
    ]
    if faults:
        return Finding("gpus", False, " ".join([*faults, "Check the driver against torch's CUDA version."]))
    total = sum(offered for offered, _ in machines.values())
    return Finding("gpus", True, f"torch can use all {total}." if total else "There are none at present.")
