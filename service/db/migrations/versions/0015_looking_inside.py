"""The host names of a block's nodes, what workers use, and requests for their stacks or to run a command."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.add_column("assignments", sa.Column("hosts", sa.Text(), nullable=False, server_default="{}"))
    _create_job_records(
        "worker_use",
        sa.Column("block", sa.Text(), nullable=False),
        sa.Column("rank", sa.BigInteger(), nullable=False),
        sa.Column("step_s", sa.BigInteger(), nullable=False),
        sa.Column("seconds", sa.Double(), nullable=False),
        sa.Column("cpus", sa.Double(), nullable=False),
        sa.Column("memory_bytes", sa.BigInteger(), nullable=False),
        sa.Column("gpu_busy", sa.Double()),
        sa.Column("gpu_memory_bytes", sa.BigInteger()),
        sa.Column("gpu_with_others", sa.Boolean(), nullable=False),
        indexes=[["job_id", "id"], ["job_id", "block", "rank", "id"], ["job_id", "step_s", "at"]],
    )
    _create_job_records(
        "inspections",
        sa.Column("attempt", sa.BigInteger(), nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("unanswered", sa.BigInteger(), nullable=False),
        sa.Column("deadline", sa.Double(), nullable=False),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
        indexes=[["job_id", "id"], ["unanswered"]],
    )
    _create_job_records(
        "inspection_answers",
        sa.Column("inspection", sa.BigInteger(), nullable=False),
        sa.Column("block", sa.Text(), nullable=False),
        sa.Column("rank", sa.BigInteger(), nullable=False),
        sa.Column("last", sa.Boolean(), nullable=False),
        sa.Column("answer", sa.Text(), nullable=False),
        indexes=[["job_id", "inspection", "id"]],
    )


def _create_job_records(table: str, *columns: sa.Column[Any], indexes: list[list[str]]) -> None:
    op.create_table(
        table,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        *columns,
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f(f"fk_{table}_job_id")),
        sa.PrimaryKeyConstraint("id", name=op.f(f"pk_{table}")),
        sqlite_autoincrement=True,
    )
    for indexed in indexes:
        op.create_index(op.f(f"ix_{table}_{'_'.join(indexed)}"), table, indexed)
