"""Cheap SQLite: a new database is copied from a migrated one, and no commit waits for the disk."""

import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

from sqlalchemy import Engine, event

from shoal.service.db.database import Database


def copy_template(url):
    """Puts a migrated database where the URL points, if that is a SQLite file which does not exist yet."""
    path = Path(url.removeprefix("sqlite:///"))
    if url.startswith("sqlite:///") and not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(_template())


@cache
def _template():
    with tempfile.TemporaryDirectory() as folder:
        with closing(Database(f"sqlite:///{folder}/template.db")) as database:
            database.migrate()
        return Path(folder, "template.db").read_bytes()


@event.listens_for(Engine, "connect")
def _never_sync(connection, _record):
    """Only a crash of the whole machine could show the difference."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")
