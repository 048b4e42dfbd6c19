"""The hardware faults of nodes and of jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    for table in ("nodes", "jobs"):
        op.add_column(table, sa.Column("faults", sa.Text(), nullable=False, server_default="[]"))
