"""The job that a job continues, and how much of it has been copied."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("continues", sa.Text()))
    op.add_column("jobs", sa.Column("inheritance", sa.Text()))
