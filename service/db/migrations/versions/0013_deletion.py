"""Deleted jobs and searches, the storage that tenants use, and usage and models that outlive their jobs."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_REFER_TO_MODELS = ("model_metrics", "model_shares")


def upgrade() -> None:
    for table in ("jobs", "searches"):
        op.add_column(table, sa.Column("deleted_at", sa.Double()))
        _index_unless_null(table, "deleted_at")
    op.add_column(
        "jobs", sa.Column("start_released", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column("jobs", sa.Column("output_bytes", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("jobs", sa.Column("measure_at", sa.Double(), server_default="0"))
    _index_unless_null("jobs", "measure_at")
    if op.get_bind().dialect.name == "postgresql":
        # Without statistics, it takes `IS NULL` to be rare, and sorts all of a tenant's jobs for each list.
        op.execute("ANALYZE jobs (deleted_at), searches (deleted_at)")

    op.add_column("tenants", sa.Column("storage_quota_gb", sa.Double()))
    op.add_column("tenants", sa.Column("delete_after_days", sa.Double()))
    op.add_column("tenants", sa.Column("frozen_bytes", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("tenants", sa.Column("counted_bytes", sa.BigInteger()))

    op.add_column("uploads", sa.Column("state", sa.Text(), nullable=False, server_default="stored"))
    op.add_column("uploads", sa.Column("unused_since", sa.Double()))
    op.create_index("ix_uploads_unused_since", "uploads", ["unused_since"])

    with op.batch_alter_table("usage") as usage:
        usage.drop_constraint("fk_usage_job_id", type_="foreignkey")
        usage.add_column(sa.Column("job_number", sa.BigInteger()))
        usage.add_column(sa.Column("name", sa.Text()))
        usage.add_column(sa.Column("owner", sa.Text()))
    of_job = "SELECT number, name, owner FROM jobs WHERE jobs.id = usage.job_id"
    op.execute(f"UPDATE usage SET (job_number, name, owner) = ({of_job})")
    _detach_models()


def _index_unless_null(table: str, column: str) -> None:
    is_set = sa.text(f"{column} IS NOT NULL")
    op.create_index(f"ix_{table}_{column}", table, [column], sqlite_where=is_set, postgresql_where=is_set)


def _detach_models() -> None:
    """SQLite drops a constraint by replacing the table, which it refuses while other rows refer to it."""
    set_aside = _REFER_TO_MODELS if op.get_bind().dialect.name == "sqlite" else ()
    for table in set_aside:
        op.execute(f"CREATE TEMPORARY TABLE kept_{table} AS SELECT * FROM {table}")
        op.execute(f"DELETE FROM {table}")
    with op.batch_alter_table("models") as models:
        models.drop_constraint("fk_models_job_id", type_="foreignkey")
        models.create_index("ix_models_job_id", ["job_id"])
    for table in set_aside:
        op.execute(f"INSERT INTO {table} SELECT * FROM kept_{table}")
        op.execute(f"DROP TABLE kept_{table}")
