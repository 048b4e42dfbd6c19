"""Models that are copies of a job's output files."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("models", sa.Column("output", sa.Text()))
    op.add_column("models", sa.Column("copy_id", sa.Text()))
    op.add_column("models", sa.Column("file_count", sa.BigInteger()))
    op.add_column("models", sa.Column("size_bytes", sa.BigInteger()))
