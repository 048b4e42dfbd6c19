"""When the parents of a job or a search had succeeded."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for table in ("jobs", "searches"):
        op.add_column(table, sa.Column("ready_at", sa.Double()))
        op.execute(f"UPDATE {table} SET ready_at = submitted_at WHERE finished_at IS NULL")
