"""Each earlier release's database and storage, restored as from a backup, on SQLite and on PostgreSQL."""

import json
import sqlite3
import subprocess
import tarfile
import uuid
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from shoal.service.settings import Settings
from tests.support import postgres

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


@dataclass(frozen=True)
class Installation:
    """The settings that open what a release stored, and what `record.py` noted about it."""

    settings: Settings
    jobs: dict
    search: str
    tokens: dict
    answers: dict
    openapi: dict


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of a release."""
    return request.param


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def installation(request, release, tmp_path):
    home = tmp_path / "home"
    with tarfile.open(release / f"{request.param}.tar.xz") as archive:
        archive.extractall(home, filter="data")
    if request.param == "sqlite":
        database = _load_sqlite(home)
    else:
        database = _load_postgresql(home, request.getfixturevalue("postgres_server"))
    recorded = json.loads((home / "record.json").read_text())
    return Installation(Settings(home=home, database=database, **recorded.pop("keys")), **recorded)


def _load_sqlite(home):
    with closing(sqlite3.connect(home / "shoal.db")) as connection:
        connection.executescript((home / "database.sql").read_text())
    return f"sqlite:///{home / 'shoal.db'}"


def _load_postgresql(home, server):
    """The dump names the schema `public`, so it needs a database of its own."""
    name = f"release_{uuid.uuid4().hex}"
    server.execute(f"CREATE DATABASE {name}")
    psql = [postgres.program("psql"), "--no-psqlrc", "--set", "ON_ERROR_STOP=1", "--single-transaction"]
    subprocess.run(
        [*psql, "--file", home / "database.sql", server.url(name)], check=True, stdout=subprocess.PIPE
    )
    return server.url(name)
