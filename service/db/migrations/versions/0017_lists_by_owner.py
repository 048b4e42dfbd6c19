"""Finds one user's jobs without reading everyone's."""

from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.create_index("ix_jobs_owner_number", "jobs", ["owner", "number"])
