"""What the tables have in common."""

from typing import Any, ClassVar

from sqlalchemy import BigInteger, Double, Index, MetaData, text
from sqlalchemy.orm import DeclarativeBase

from shoal.service.db.columns import SafeText

# Without this, SQLite gives the id of a deleted row to the next one.
NEW_IDS = {"sqlite_autoincrement": True}


def index_unless_null(column: str) -> Index:
    """For a column that is nearly always null. SQLite would take a whole index to be good for `IS NULL`."""
    is_set = text(f"{column} IS NOT NULL")
    return Index(None, column, sqlite_where=is_set, postgresql_where=is_set)


class Base(DeclarativeBase):
    # Constraints need names that a later migration can alter them by.
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {str: SafeText, int: BigInteger, float: Double}
