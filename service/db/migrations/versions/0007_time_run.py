"""How long a job has run, how long earlier runs of its program took, and how long it takes to stop."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("ran_s", sa.Double(), nullable=False, server_default="0"))
    for name in ("earlier_run_s", "stop_cost_s"):
        op.add_column("jobs", sa.Column(name, sa.Double(), nullable=True))
