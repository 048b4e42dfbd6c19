"""Opens and migrates the database, and hands out transactions."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import (
    ARRAY,
    Column,
    Connection,
    Engine,
    Insert,
    bindparam,
    create_engine,
    delete,
    event,
    exc,
    func,
    insert,
    make_url,
    select,
    text,
    tuple_,
)
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.orm import Session

from shoal.errors import Invalid, Unavailable
from shoal.service.db.tables import Base

Result = TypeVar("Result")

_CONNECTIONS = 20
# libpq's settings, unless the URL has its own. A server that has vanished is noticed within 10 s.
_CONNECTING = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "tcp_user_timeout": "10000",
}
_START_UP_LOCK = int.from_bytes(b"shoal")


class Database:
    """A SQLite or PostgreSQL database. No network call may be made inside a transaction."""

    def __init__(self, url: str) -> None:
        self.engine = _engine(url)
        self.is_shared = self.engine.name == "postgresql"
        """Whether several replicas can share the database."""
        # At its default isolation, PostgreSQL gives reads nothing for the two round trips of a transaction.
        reading = {"isolation_level": "AUTOCOMMIT"} if self.is_shared else {}
        self._reader = self.engine.execution_options(**reading)
        self._writer = self.engine.execution_options(writing=True)
        # SQLite has one writer at a time, and makes the others poll. Queueing here is quicker and fairer.
        self._write_lock: AbstractContextManager[object] = (
            nullcontext() if self.is_shared else threading.Lock()
        )

    def migrate(self) -> None:
        """Brings the tables up to this release's."""
        with self.write_exclusively() as session:
            try:
                command.upgrade(alembic_config(session.connection()), "head")
            except CommandError as error:
                raise Invalid(f"The database was written by a later release of Shoal ({error}).") from error

    @contextmanager
    def read(self) -> Iterator[Session]:
        with self._outage_reported(), Session(self._reader) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction that commits at the end. A row that is read in order to change it must be locked."""
        with (
            self._write_lock,
            self._outage_reported(),
            Session(self._writer, expire_on_commit=False) as session,
            session.begin(),
        ):
            yield session

    @contextmanager
    def write_exclusively(self) -> Iterator[Session]:
        """A write transaction that only one replica can be in at a time, for work at start-up."""
        with self.write() as session:
            if self.is_shared:
                session.execute(text("SET LOCAL idle_in_transaction_session_timeout = '2min'"))
                session.execute(text("SET LOCAL lock_timeout = 0"))
                session.execute(text(f"SELECT pg_advisory_xact_lock({_START_UP_LOCK})"))
            yield session

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _outage_reported(self) -> Iterator[None]:
        try:
            yield
        except exc.DBAPIError as error:
            if not (isinstance(error, exc.OperationalError) or error.connection_invalidated):
                raise
            cause = " ".join(str(error.orig).split())
            raise Unavailable(f"The database cannot be used: {cause}") from error
        except exc.TimeoutError as error:
            raise Unavailable("The database is busy.") from error


def is_outage(error: Exception) -> bool:
    """Whether the database as a whole has failed, and has not just refused what one statement asked."""
    if not isinstance(error, exc.DBAPIError):
        return False
    # Both drivers also call it operational when a statement passes a limit, such as an index entry's size.
    code = getattr(error.orig, "sqlstate", None) or getattr(error.orig, "sqlite_errorname", "")
    refused = code.startswith(("54", "SQLITE_ERROR"))
    return error.connection_invalidated or (isinstance(error, exc.OperationalError) and not refused)


def retry_if_raced(transaction: Callable[[], Result]) -> Result:
    """Runs a transaction once more if another has inserted the same key first, since it can read that now."""
    with suppress(exc.IntegrityError):
        return transaction()
    return transaction()


def insert_many(session: Session, table: type[Base], rows: Sequence[Mapping[str, object]]) -> None:
    """Inserts rows that have the same columns, in order. There must be at least one."""
    connection = session.connection()
    if connection.dialect.name != "postgresql":
        connection.execute(insert(table), rows)
        return
    names = tuple(rows[0])
    connection.execute(
        _from_arrays(table, names), {f"{name}_of": [row[name] for row in rows] for name in names}
    )


def delete_some(session: Session, column: Column[str], value: str, most: int) -> int:
    """Deletes at most so many of the rows that have this value, and returns how many it did."""
    key = column.table.primary_key.columns
    some = select(*key).where(column == value).limit(most)
    return session.connection().execute(delete(column.table).where(tuple_(*key).in_(some))).rowcount


@cache
def _from_arrays(table: type[Base], names: tuple[str, ...]) -> Insert:
    """An INSERT from one array for each column, which is several times quicker than one for each row."""
    types = {name: ARRAY(table.__table__.c[name].type, dimensions=1) for name in names}
    columns = [func.unnest(bindparam(f"{name}_of", type_=kind)) for name, kind in types.items()]
    return insert(table).from_select(names, select(*columns))


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "shoal.service.db:migrations")
    return config


def _engine(given: str) -> Engine:
    try:
        url = make_url(given)
    except (exc.ArgumentError, ValueError):
        url = None
    if url and url.get_backend_name() in ("postgresql", "postgres"):
        url = url.set(drivername="postgresql+psycopg", query={**_CONNECTING, **url.query})
        # No ping is needed: the reconciler's thread uses each connection in turn, and finds any that died.
        engine = create_engine(url, pool_size=_CONNECTIONS, max_overflow=0, hide_parameters=True)
        event.listen(engine, "connect", _prepare_postgresql)
        return engine
    if url and url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        engine = create_engine(url, connect_args={"timeout": 30}, hide_parameters=True)
        event.listen(engine, "connect", _prepare_sqlite)
        event.listen(engine, "begin", _begin_sqlite)
        return engine
    raise Invalid("The database must be a URL such as postgresql://user@host/name or sqlite:///shoal.db.")


def _prepare_postgresql(connection: DBAPIConnection, _record: object) -> None:
    cursor = connection.cursor()
    # A replica that freezes in mid-request must not keep a job's row from the leader for long.
    cursor.execute("SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '15s'")
    # Nearly all jobs are finished, so a plan that is made for any state would read them all.
    cursor.execute("SET plan_cache_mode = force_custom_plan")
    connection.commit()


def _prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.isolation_level = None  # The driver would begin transactions only at their first write.
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA foreign_keys = ON")


def _begin_sqlite(connection: Connection) -> None:
    # SQLite has no row locks: a writer takes the whole database before it reads.
    connection.exec_driver_sql(
        "BEGIN IMMEDIATE" if connection.get_execution_options().get("writing") else "BEGIN"
    )
