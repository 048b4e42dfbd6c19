"""Lists of jobs by owner, and the name that a renamed job was submitted with."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.create_index("ix_jobs_owner_number", "jobs", ["owner", "number"])
    op.add_column("jobs", sa.Column("submitted_name", sa.Text()))
