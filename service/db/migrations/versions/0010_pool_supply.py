"""What each pool has delivered and lost, and whether the autoscaler is at work."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("cluster", sa.Column("pool_supply", sa.Text(), nullable=False, server_default="[]"))
    op.add_column("cluster", sa.Column("autoscaler_up", sa.Boolean()))
