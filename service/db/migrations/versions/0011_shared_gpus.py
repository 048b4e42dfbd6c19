"""Which of its tenant's shared GPUs on a node a block lies on, or is planned for."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    for table in ("blocks", "assignments"):
        op.add_column(table, sa.Column("device", sa.BigInteger(), nullable=False, server_default="0"))
