"""Cheap SQLite: a new database is a copy of a migrated one, no commit waits, and SQL is compiled once."""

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


class _CompiledOnce(dict):
    """SQLAlchemy's keys begin with an engine's own dialect, so each test would compile all again."""

    def get(self, key):
        return super().get(key[1:])

    def __setitem__(self, key, statement):
        super().__setitem__(key[1:], statement)


_COMPILED = _CompiledOnce()


@event.listens_for(Engine, "engine_connect")
def _share_compiled_statements(connection):
    if connection.dialect.name == "sqlite":
        connection.execution_options(compiled_cache=_COMPILED)
