"""The lease that makes one replica the leader, and the fence that keeps a former leader from writing.

Each taking of the lease begins a new epoch. Only the database's clock decides when a lease has run out.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import ColumnElement, Double, cast, exc, extract, func, select, text, true, update
from sqlalchemy.orm import Mapped, Session, mapped_column

from shoal.errors import Unavailable
from shoal.service.db.database import Database
from shoal.service.db.tables import Base

TERM_S = 6.0
RENEW_S = 1.0
_EVICT_AFTER_S = 1
_LOCK_NOT_AVAILABLE = "55P03"

# A leader that froze or was cut off in mid-transaction would keep its locks, on the lease and on every job.
_EVICT = text("""
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE relation = 'lease'::regclass AND mode IN ('RowShareLock', 'RowExclusiveLock')
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND pid <> pg_backend_pid()
""")


class NotLeader(Unavailable):
    """This replica does not lead, or no longer does."""

    def __init__(self) -> None:
        super().__init__("This replica does not hold the lease.")


class LeaseRow(Base):
    """The lease's only row, which its migration makes."""

    __tablename__ = "lease"
    epoch: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    """The epoch is the key, so that it can be locked against a takeover while renewals go on."""
    holder: Mapped[str]
    expires_at: Mapped[float]


class LeaderLease:
    """One replica's claim to lead. `holder` must be a name that no two living replicas share."""

    def __init__(self, database: Database, holder: str) -> None:
        self.epoch: int | None = None
        """The epoch in which this replica leads, as far as it knows."""
        self._database = database
        self._holder = holder
        self._now = _clock(database)
        self._safe_until = 0.0

    def take(self, *, starting: bool = False) -> bool:
        """Takes the lease if it has run out. A `starting` replica also takes back its own lease."""
        free = LeaseRow.expires_at <= self._now
        if starting:
            # SQLite has only ever one service.
            free |= LeaseRow.holder == self._holder if self._database.is_shared else true()
        asked_at = time.monotonic()
        with self._database.write() as session:
            if session.scalar(select(LeaseRow.epoch).where(free)) is None:
                return False
            if self._database.is_shared:
                _wait_or_evict(session, free)
            claim = update(LeaseRow).where(free).returning(LeaseRow.epoch)
            epoch = session.connection().scalar(
                claim.values(epoch=LeaseRow.epoch + 1, holder=self._holder, expires_at=self._now + TERM_S)
            )
        self.epoch, self._safe_until = epoch, asked_at + TERM_S
        return epoch is not None

    def renew(self) -> None:
        """Extends the lease, even one that has run out, if nobody has taken the lease meanwhile."""
        asked_at = time.monotonic()
        with self.write() as session:
            session.connection().execute(update(LeaseRow).values(expires_at=self._now + TERM_S))
        self._safe_until = asked_at + TERM_S

    def release(self) -> None:
        """Lets another replica take over at once."""
        epoch, self.epoch = self.epoch, None
        if epoch is not None:
            with self._database.write() as session:
                session.connection().execute(update(LeaseRow).filter_by(epoch=epoch).values(expires_at=0))

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction that commits before any takeover, or not at all."""
        epoch = self.epoch
        with self._database.write() as session:
            fence = select(LeaseRow.epoch).filter_by(epoch=epoch).with_for_update(read=True, key_share=True)
            if session.scalar(fence) is None:
                if self.epoch == epoch:
                    self.epoch = None
                raise NotLeader
            yield session

    def confirm(self) -> None:
        """Checks the lease before an action outside the database. Only one that may be over needs a query."""
        if self.epoch is None or time.monotonic() > self._safe_until:
            self.renew()


def _wait_or_evict(session: Session, free: ColumnElement[bool]) -> None:
    """Whoever has the lease's row locked may be a replica that is taking it too, and about to commit."""
    try:
        with session.begin_nested():
            session.execute(text(f"SET LOCAL lock_timeout = '{_EVICT_AFTER_S}s'"))
            session.execute(select(LeaseRow.epoch).where(free).with_for_update())
    except exc.OperationalError as error:
        if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
            raise
        session.execute(_EVICT)


def _clock(database: Database) -> ColumnElement[float]:
    if database.is_shared:
        return cast(extract("epoch", func.clock_timestamp()), Double)
    return (func.julianday("now", type_=Double) - func.julianday("1970-01-01", type_=Double)) * 86400
